"""The report's answers and worst rows are those of the starting model and of the result, and never cost the run."""

import html
import re
import signal
import time

import pytest
import torch
from transformers import AutoTokenizer

import engine
from engine.text import printable
from engine.training.model import Model
from tests.support import reference, tiny
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import adapter_of

ROWS = tiny.make_rows([3, 9, 4, 6, 2, 8, 5, 7], longest_prompt=9)
HELD_OUT = ROWS[-3:]


@pytest.fixture
def config(short_base, short_adapter, tmp_path):
    config = {"model": short_base, "init_adapter": short_adapter, "dtype": "fp32", "output_dir": tmp_path / "run"}
    config |= {"data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "val_size": 3, "shuffle": False}
    return config | {"report_rows": 3, "max_steps": 1}


def page_of(config):
    return (config["output_dir"] / "report.html").read_text().partition("<script")[0]


def shown_under(label, page):
    found = re.findall(f"(?s)<dt>{label}</dt><dd><pre[^>]*><span>(.*?)</span>", page)
    return [html.unescape(text).removesuffix(" [...]") for text in found]


def greedy_answers(model, tokenizer):
    answers = []
    for row in HELD_OUT:
        prompt = torch.tensor(row.input_ids[row.labels == -100], dtype=torch.long, device=model.device)
        ids = model.generate(prompt[None], max_new_tokens=32, do_sample=False, eos_token_id=tokenizer.eos_token_id)
        new_ids = [id_ for id_ in ids[0, len(prompt) :].tolist() if id_ != tokenizer.eos_token_id]
        answers.append(printable(tokenizer.decode(new_ids, clean_up_tokenization_spaces=False)))
    return answers


def test_before_is_the_starting_adapter_and_after_is_the_best_step(config):
    config |= {"keep_best": True, "learning_rate": 3e-2, "lr_scheduler": "constant"}
    engine.train(config | {"report_rows": 0})
    history = run_ranks(2, engine.train, config | {"max_steps": 4, "parallel": "pipeline"})[0]
    assert min(history, key=lambda line: line["eval_loss"])["step"] < 4
    page = page_of(config)
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    start = reference.load(config["model"], config["init_adapter"])
    result = reference.load(config["model"], config["output_dir"])
    assert shown_under("Before training", page) == greedy_answers(start, tokenizer)
    assert shown_under("After training", page) == greedy_answers(result, tokenizer)
    losses = {line: reference.loss(result, [row]).item() for line, row in enumerate(HELD_OUT, start=6)}
    worst = [(int(line), float(loss)) for loss, line in re.findall(r"Loss ([\d.]+)\. rows.jsonl, \w+ (\d)", page)]
    assert worst == [(line, pytest.approx(losses[line], abs=1e-3)) for line in sorted(losses, key=losses.get)[::-1]]


@pytest.mark.parametrize(
    ("row", "expected", "worst_parts"),
    [
        ({"prompt": "say", "chosen": " one two", "rejected": " a word"}, " one two", 2),
        ({"text": "a word " * 8 + "one two"}, "one two", 1),
    ],
)
def test_pairs_and_plain_text(config, row, expected, worst_parts):
    engine.train(config | {"data": [row] * 4, "val_size": 1})
    page = page_of(config)
    (shown,) = shown_under("In the row", page)
    assert shown.endswith(expected)
    assert page.count(" scored</h3>") == worst_parts


def fail(*_, **__):
    raise RuntimeError("no sampling today")


def test_a_failure_to_sample_costs_only_the_answers(config, monkeypatch, said):
    with monkeypatch.context() as patch:
        patch.setattr(Model, "generate", fail)
        engine.train(config)
    assert "answers could not be worked out (no sampling today)" in said.text
    assert "Saved the adapter" in said.messages[-1]
    assert "Worst validation rows" in page_of(config)
    saved = adapter_of(config["output_dir"])
    assert len(engine.train(config)) == 1
    assert len(shown_under("After training", page_of(config))) == 3
    reference.assert_same(adapter_of(config["output_dir"]), saved, 0)
    monkeypatch.setattr("engine.training.loop.train.load_model", lambda *_, **__: pytest.fail("loaded the weights"))
    engine.train(config)


def stop_while_sampling(config):
    def stop_and_hang(*_, **__):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    Model.generate = stop_and_hang
    engine.train(config)


def test_a_signal_while_sampling_stops_at_once_with_the_adapter_saved(config):
    statuses, printed = run_to_failure(2, stop_while_sampling, config)
    assert statuses == [75, 75]
    assert "The adapter is saved" in printed
    run = config["output_dir"]
    reference.assert_same(adapter_of(run), adapter_of(run / "checkpoint-1"), 0)
    assert "Step 1 of 1, finished" in page_of(config)
