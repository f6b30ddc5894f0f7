"""`lorafleet eval`."""

import json
import shutil

import pytest

import engine
from engine.cli import evaluate as command
from engine.config.result_settings import EvalSettings
from engine.export.evaluate import evaluate
from tests.support import reference, tiny
from tests.support.ranks import run_ranks
from tests.support.rows import chat
from tests.support.tickets import FORMATS, TICKETS, prompt_of

# The last label is not the one that was learned, by its case alone.
TEST_ROWS = [TICKETS[0] | {"label": " Paris\n"}, TICKETS[1], TICKETS[2] | {"label": "Ten"}]
REWARDS = """
import os

def length(completions, label, **others):
    print("noise")
    os.system("echo more noise")
    return [None if want == "Ten" else len(text) for text, want in zip(completions, label)]

def says_paris(prompts, completions):
    assert prompts[0][-1]["role"] == "user"
    return [messages[0]["content"] == "Paris" for messages in completions]
"""


@pytest.fixture
def scores(capfd, tmp_path):
    def run(folder, rows=None, *flags):
        data = ["--data", tiny.write_jsonl(tmp_path / "test.jsonl", rows)] if rows else []
        capfd.readouterr()
        command.run(list(map(str, [folder, "--json", "--dtype", "fp32", *data, *flags])))
        return json.loads(capfd.readouterr().out)

    return run


def loss_of(model, rows):
    examples = engine.read_examples(rows, tiny.make_tokenizer(), **FORMATS)
    total = sum(reference.logprobs(model, example).sum().item() for example in examples)
    return pytest.approx(-total / sum(example.target_count for example in examples), rel=1e-4)


def test_the_scores_are_those_of_transformers_with_and_without_the_adapter(short_base, ticket_run, scores):
    base = {"loss": loss_of(tiny.load_model(short_base), TEST_ROWS), "exact_match": 0}
    adapter = {"loss": loss_of(reference.load(short_base, ticket_run), TEST_ROWS), "exact_match": pytest.approx(2 / 3)}
    assert scores(ticket_run, TEST_ROWS) == {"base": base, "adapter": adapter}
    flags = [word for key, value in FORMATS.items() for word in (f"--{key.removesuffix('_prompt')}", value)]
    assert scores(short_base, TEST_ROWS, *flags) == {"base": base}


def test_the_table(ticket_run, capsys):
    command.run([str(ticket_run), "--data", str(ticket_run.parent / "tickets.jsonl")])
    header, loss, exact_match = map(str.split, capsys.readouterr().out.splitlines())
    assert (header, loss[0], exact_match) == (["base", "adapter"], "loss", ["exact", "match", "0.0%", "100.0%"])


def test_only_last_answers_that_have_a_prompt_are_compared(ticket_run, scores, said):
    question = prompt_of(TICKETS[0])
    rows = [
        {"messages": chat(question, "<think>hm</think> Paris")},
        {"prompt": chat(question), "chosen": "Paris", "rejected": "ten"},
        {"messages": chat(question, "Paris", question, "never said")},
        {"messages": chat(question, "Paris", "and then?")},
        {"text": "one two"},
        {"instruction": "x" * 200, "output": "Paris"},
    ]
    assert scores(ticket_run, rows, "--max_length", 150)["adapter"]["exact_match"] == pytest.approx(2 / 3)
    assert "3 of 6 rows are not answered" in said.text
    of_text = scores(ticket_run, [{"text": "one two"}], "--prompt_format", "", "--answer_format", "")["adapter"]
    assert of_text["exact_match"] is None
    assert of_text["loss"] > 0


def test_rewards_get_the_rows_columns_and_leave_stdout_to_the_result(ticket_run, tmp_path, scores):
    file = tmp_path / "rewards.py"
    file.write_text(REWARDS)
    short = ["--max_new_tokens", 6]
    adapter = scores(ticket_run, TEST_ROWS, *short, "--reward", f"{file}:length", "--reward", "exact_match")["adapter"]
    assert adapter["rewards"] == {f"{file}:length": (5 + 11) / 2, "exact_match": pytest.approx(2 / 3)}
    assert adapter["reward"] == (6 + 12 + 0) / 3
    rows = [{"prompt": chat(prompt_of(ticket))} for ticket in TICKETS[:2]]
    adapter = scores(ticket_run, rows, *short, "--reward", f"{file}:says_paris")["adapter"]
    assert adapter == {"loss": None, "exact_match": None, "reward": 0.5}


@pytest.mark.parametrize("key", ["val_size", "eval_data"])
def test_without_data_it_takes_the_held_out_rows(short_base, tmp_path, scores, key):
    rows = [{"title": "one " * count, "reply": "two " * (count % 3 + 1)} for count in range(1, 9)]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows[:6])
    held_out = {"val_size": 2, "eval_data": tiny.write_jsonl(tmp_path / "held-out.jsonl", rows[6:])}[key]
    run = tmp_path / "run"
    config = {"model": short_base, "data": data, "output_dir": run, "columns": "instruction=title,output=reply"}
    history = engine.train(config | {key: held_out, "learning_rate": 1e-2, "train_on_inputs": True, "dtype": "fp32"})
    (tmp_path / "count.py").write_text("def rows(prompts, **others): return [len(prompts)] * len(prompts)")
    adapter = scores(run, None, "--reward", f"{tmp_path}/count.py:rows", "--max_new_tokens", 1)["adapter"]
    assert (adapter["loss"], adapter["reward"]) == (pytest.approx(history[-1]["eval_loss"], rel=1e-5), 2)
    if key == "eval_data":
        assert scores(run / "checkpoint-1", rows[6:])["adapter"]["loss"] == pytest.approx(adapter["loss"], rel=1e-5)
    else:
        tiny.write_jsonl(data, rows[2:])
        with pytest.raises(engine.InputError, match=r"no longer gives the tokens.*Pass --data"):
            scores(run)


def test_an_adapter_that_was_copied_alone_still_reads_the_same_file(ticket_run, tmp_path, scores):
    copy = shutil.copytree(ticket_run, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoint-*", "*.yaml"))
    assert scores(copy, TICKETS)["adapter"]["exact_match"] == 1


@pytest.mark.parametrize("parallel", ["fsdp", "pipeline"])
def test_two_ranks_give_the_same_scores(ticket_run, tmp_path, parallel):
    data = tiny.write_jsonl(tmp_path / "test.jsonl", TEST_ROWS)
    settings = EvalSettings(data=data, dtype="fp32", reward="exact_match", max_new_tokens=6)
    alone = evaluate(str(ticket_run), settings)
    for together in run_ranks(2, evaluate, str(ticket_run), settings.model_copy(update={"parallel": parallel})):
        assert together == {side: pytest.approx(values, rel=1e-5) for side, values in alone.items()}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (None, [], "The run has no validation set"),
        (None, ["--max_rows", 1], "says how to read --data"),
        ([{"subject": "a", "body": "b"}], [], r"row 1: answer_format has \{label\}"),
        ([{"title": "a", "body": "b", "label": "c"}], [], r"row 1: prompt_format has \{subject\}"),
        (TICKETS, ["--reward", "exact"], "Write FILE.py:FUNCTION, or exact_match"),
    ],
)
def test_refusals(ticket_run, scores, rows, flags, message):
    with pytest.raises(engine.InputError, match=message):
        scores(ticket_run, rows, *flags)
