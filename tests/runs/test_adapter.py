"""A custom loop's saves are whole or absent, and delete nothing that was meant to stay."""

import os
import shutil

import pytest
import torch

import engine
from tests.support import tiny
from tests.support.runs import checkpoints_in, contents


def step(model, optimizer):
    model.forward_backward(tiny.make_rows())
    optimizer.step()


def test_a_models_folder_and_a_checkpoint_are_refused(short_base, tmp_path):
    base = shutil.copytree(short_base, tmp_path / "base")
    model = engine.load(base, add_tokens=["<new>"])
    engine.save_checkpoint(tmp_path / "run", model, engine.Optimizer(model))
    before = contents(tmp_path)
    for folder, message in [(base, "holds a model"), (tmp_path / "run/checkpoint-0", "is a checkpoint")]:
        with pytest.raises(engine.InputError, match=message):
            model.save_adapter(folder)
    assert contents(tmp_path) == before


def test_an_adapter_is_replaced_whole_or_not_at_all(short_base, tmp_path, monkeypatch):
    engine.load(short_base, add_tokens=["<new>"]).save_adapter(tmp_path / "old")
    for name in ("notes.txt", "added_tokens.json"):
        (tmp_path / "old" / name).write_text("{}")
    before = contents(tmp_path)
    model = engine.load(short_base, lora=engine.Lora(r=2))
    model.tokenizer.chat_template = None

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("engine.weights.files.save_file", full_disk)
        with pytest.raises(engine.InputError, match="No space left"):
            model.save_adapter(tmp_path / "old")
    assert contents(tmp_path) == before
    model.save_adapter(tmp_path / "old")
    model.save_adapter(tmp_path / "new")
    assert set(os.listdir(tmp_path / "old")) == {*os.listdir(tmp_path / "new"), "notes.txt"}


def test_a_second_checkpoint_at_one_step_is_saved_or_refused(short_base, tmp_path):
    model = engine.load(short_base)
    optimizer = engine.Optimizer(model)
    step(model, optimizer)
    for note in ("first", "second"):
        engine.save_checkpoint(tmp_path, model, optimizer, extra={"note": note})
    assert engine.load_checkpoint(tmp_path, model, optimizer) == {"note": "second"}
    step(model, torch.optim.SGD(model.adapter_parameters().values(), lr=0.1))
    with pytest.raises(engine.InputError, match="holds this step already, with other values"):
        engine.save_checkpoint(tmp_path, model, optimizer)


def test_only_an_explicit_limit_deletes_what_earlier_calls_kept(short_base, tmp_path):
    model = engine.load(short_base)
    optimizer = engine.Optimizer(model)
    for keys in [{"keep": None}] * 3 + [{}] * 3:
        step(model, optimizer)
        engine.save_checkpoint(tmp_path, model, optimizer, **keys)
    assert checkpoints_in(tmp_path) == [1, 2, 3, 5, 6]
    engine.save_checkpoint(tmp_path, model, optimizer, keep=1)
    assert checkpoints_in(tmp_path) == [6]
