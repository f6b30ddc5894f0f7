"""Added tokens, trained embedding rows, and adapters on the embedding and the LM head, alone and in every mode."""

import shutil
from itertools import chain

import peft
import pytest
import torch
from safetensors.torch import load_file

import engine
from tests.support import reference, tiny
from tests.support.layouts import assert_same_run, layouts, reference_steps, train_steps
from tests.support.ranks import run_ranks

NEW = ["<a>", "<b>", "<c>"]
SIZE = tiny.VOCAB + len(NEW)
NEW_IDS = range(tiny.VOCAB, SIZE)
WEIGHTS = "adapter_model.safetensors"
# Whether the embedding and the LM head are tied, and what of them trains: new rows, all rows, or adapters ("targets").
CASES = [(tied, kind) for tied in (False, True) for kind in ("new", "all", "targets")]


def make_batches(kind):
    batches = [tiny.make_rows(targets, seed) for seed, targets in enumerate([(4, 9, 6), (7, 5), (8,)])]
    if kind != "targets":
        for row in chain.from_iterable(batches):
            row.input_ids[-4:-1] = NEW_IDS
            row.labels[-4:-1] = NEW_IDS
    return batches


def train_each_case(bases, starts, layout, folder):
    results = {}
    for tied, kind in CASES:
        settings = {} if kind == "targets" else {"add_tokens": NEW, "train_embeddings": kind}
        model = engine.load(bases[tied], init_adapter=starts[tied, kind], dtype="fp32", **settings, **layout)
        model.save_adapter(folder / f"{tied}-{kind}-start")
        results[tied, kind] = train_steps(model, make_batches(kind)) | {"fp32_rows": len(model.trainable.rows)}
        model.save_adapter(folder / f"{tied}-{kind}-end")
    return results


@pytest.fixture(scope="module")
def models(base, tied_base, tmp_path_factory):
    bases = {False: base, True: tied_base}
    starts = {}
    for tied, kind in CASES:
        targets = ["v_proj", "down_proj"]
        if kind == "targets":
            targets += ["embed_tokens", "lm_head"]
        starts[tied, kind] = tiny.write_adapter(bases[tied], tmp_path_factory.mktemp("start"), target_modules=targets)
    return bases, starts


def assert_each_case_equals_peft(results, bases, folder, split):
    for tied, kind in CASES:
        vocab = None if kind == "targets" else SIZE
        expected = reference_steps(
            reference.load(bases[tied], folder / f"{tied}-{kind}-start", vocab=vocab), make_batches(kind)
        )
        end = reference.parameters(reference.load(bases[tied], folder / f"{tied}-{kind}-end", vocab=vocab))
        matrices = 1 if tied else 2
        # Three layers have an A and a B for each of two modules. So have the embedding and the LM head as targets.
        assert len(end) == 12 + (4 if kind == "targets" else matrices)
        assert_same_run([result[tied, kind] for result in results], expected, end)
        if kind == "all" and split:
            whole = SIZE * 64 * matrices
            assert all(result[tied, kind]["fp32_rows"] < whole / len(results) + 256 for result in results)


def test_alone(models, tmp_path):
    bases, starts = models
    assert_each_case_equals_peft([train_each_case(bases, starts, {}, tmp_path)], bases, tmp_path, split=False)


@layouts(counts=[3])
def test_in_every_mode(models, tmp_path, ranks, layout):
    bases, starts = models
    results = run_ranks(ranks, train_each_case, bases, starts, layout, tmp_path)
    assert_each_case_equals_peft(results, bases, tmp_path, split=layout["parallel"] not in ("ddp", "pipeline"))


def train_in_fp16(base, layout, folder):
    model = engine.load(base, add_tokens=NEW, dtype="fp16", **layout)
    train_steps(model, make_batches("new"), optimizer="adamw", embedding_learning_rate=1e-3)
    model.save_adapter(folder)
    return model.logprobs(make_batches("new")[0])


@pytest.mark.parametrize("mode", ["fsdp", "zero3", "pipeline"])
def test_tied_new_rows_move_in_fp16_and_the_folder_stands_alone(tied_base, tmp_path, mode):
    live = run_ranks(2, train_in_fp16, tied_base, {"parallel": mode}, tmp_path / "run")[0]
    folder = shutil.move(tmp_path / "run", tmp_path / "moved")
    rows = make_batches("new")[0]

    (new_rows,) = (value for key, value in load_file(folder / WEIGHTS).items() if "lora" not in key)
    mean = load_file(tied_base / "model.safetensors")["model.embed_tokens.weight"].mean(0)
    # Three Adam steps move a value by at most about three times the rate.
    assert all(1e-3 < (row - mean).abs().max() < 3.1e-3 for row in new_rows)

    stock = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    again = engine.load(tied_base, init_adapter=folder, dtype="fp32")
    assert again.tokenizer.convert_tokens_to_ids(NEW) == list(NEW_IDS)
    for row, theirs, ours in zip(rows, live, again.logprobs(rows), strict=True):
        assert reference.error(ours, reference.logprobs(stock, row)) < 1e-5
        assert reference.error(theirs, ours) < 5e-3


@pytest.mark.parametrize("kind", ["new", "all"])
@pytest.mark.parametrize("spare_rows", [0, 2, 8])
def test_new_rows_start_at_the_mean(tmp_path, kind, spare_rows):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=1, vocab_size=tiny.VOCAB + spare_rows)
    (tmp_path / "tokens.txt").write_bytes("<a>\r\n<b>\r\n\r\n<c>\r\n".encode("utf-8-sig"))
    engine.load(base, add_tokens=tmp_path / "tokens.txt", train_embeddings=kind).save_adapter(tmp_path / "out")
    stored = load_file(base / "model.safetensors")
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32).merge_and_unload()
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        old = stored[key][: tiny.VOCAB]
        grown = stock.state_dict()[key]
        assert len(grown) == max(SIZE, tiny.VOCAB + spare_rows)
        assert torch.equal(grown[: tiny.VOCAB], old)
        assert torch.allclose(grown[tiny.VOCAB : SIZE], old.mean(0), atol=1e-7)


@pytest.mark.parametrize("setting", [NEW, "<a>,<b>,<c>", "[<a>, <b>, <c>]", "['<a>','<b>','<c>']"])
def test_ways_to_list_tokens(base, setting):
    assert engine.load(base, add_tokens=setting).tokenizer.convert_ids_to_tokens(NEW_IDS) == NEW


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"lora": engine.Lora(target_modules=["lm_haed"])},
            "no module 'lm_haed' that takes an adapter. Did you mean 'lm_head'",
        ),
        ({"add_tokens": NEW, "train_embeddings": "none"}, "Use new or all"),
        ({"train_embeddings": "new"}, "adds no token"),
        ({"add_tokens": "tokens.txt"}, "tokens.txt: no such file"),
        ({"add_tokens": NEW, "lora": engine.Lora(target_modules="q_proj,lm_head")}, "out of the targets"),
    ],
)
def test_refusals(base, settings, message):
    with pytest.raises(engine.InputError, match=message):
        engine.load(base, **settings)
