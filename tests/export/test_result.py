"""merge and generate take the right adapter and the right base, and leave nothing behind."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.cli import generate, merge
from engine.cli.main import main
from engine.export import merge as merging
from tests.support import tiny
from tests.support.ranks import CONTEXT
from tests.support.runs import stop_after


def merged(folder, out, *flags):
    merge.run([str(folder), str(out), *map(str, flags)])
    return load_file(out / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]


def change_one_value(base):
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][100, 30] += 0.01
    save_file(weights, base / "model.safetensors")


def test_other_weights_are_refused_or_named(short_base, tmp_path, said):
    base = shutil.copytree(short_base, tmp_path / "base")
    engine.load(base).save_adapter(tmp_path / "run")
    merged(tmp_path / "run", tmp_path / "moved", "--model", short_base)
    assert "differ" not in said.text
    change_one_value(base)
    with pytest.raises(engine.InputError, match=r"differ from those that .* was trained on"):
        merged(tmp_path / "run", tmp_path / "out")
    with pytest.raises(engine.InputError, match="differ from those"):
        merged(tmp_path / "run", tmp_path / "out", "--revision", "main")
    assert "--revision has no effect" in said.text
    merged(tmp_path / "run", tmp_path / "out", "--model", base)
    assert "so the result is not the model that was trained" in said.text
    engine.load(base, init_adapter=tmp_path / "run")
    assert "init_adapter was trained on different weights" in said.text


def test_a_run_that_was_extended_and_stopped_gives_its_newest_adapter(short_base, tmp_path, said):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    run = tmp_path / "run"
    config = {"model": short_base, "data": data, "output_dir": run, "save_steps": 1, "dtype": "fp32"}
    engine.train(config | {"max_steps": 2})
    finished = merged(run, tmp_path / "finished")
    assert "has not finished" not in said.text
    stop_after(config | {"max_steps": 9}, 3)
    newest = merged(run, tmp_path / "newest")
    assert "its newest adapter is used: checkpoint-3" in said.text
    assert torch.equal(newest, merged(run / "checkpoint-3", tmp_path / "third"))
    assert not torch.equal(newest, finished)
    for step in (2, 3):
        shutil.rmtree(run / f"checkpoint-{step}")
    assert torch.equal(merged(run, tmp_path / "top"), finished), "an older checkpoint does not win"


def test_an_adapter_that_a_program_has_saved_wins_over_its_later_checkpoint(short_base, tmp_path):
    model = engine.load(short_base, dtype="fp32")
    optimizer = engine.Optimizer(model, 0.01)
    for _ in range(2):
        model.forward_backward(tiny.make_rows())
        optimizer.step()
        engine.save_checkpoint(tmp_path / "run", model, optimizer)
    engine.load_checkpoint(tmp_path / "run/checkpoint-1", model, optimizer)
    model.save_adapter(tmp_path / "run")
    best = merged(tmp_path / "run/checkpoint-1", tmp_path / "best")
    assert torch.equal(merged(tmp_path / "run", tmp_path / "top"), best)


def test_generate_ignores_an_adapter_that_lies_beside_the_base(short_base, short_adapter, tmp_path, capsys):
    base = shutil.copytree(short_base, tmp_path / "base")
    tiny.write_adapter(base, tmp_path / "asked", target_modules=["q_proj"])

    def answer():
        generate.run([str(tmp_path / "asked"), "--prompt", "one two", "--max_new_tokens", "12"])
        return capsys.readouterr().out

    expected = answer()
    shutil.copytree(short_adapter, base, dirs_exist_ok=True)
    assert answer() == expected


def signalled_while_merging(number, adapter, out):
    merging.write_settings = lambda *_: os.kill(os.getpid(), number)
    main(["merge", str(adapter), str(out)])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_merge_leaves_no_hidden_copy(short_adapter, tmp_path, number):
    process = CONTEXT.Process(target=signalled_while_merging, args=(number, short_adapter, tmp_path / "out"))
    process.start()
    process.join()
    assert process.exitcode
    assert number == signal.SIGKILL or not os.listdir(tmp_path)
    merged(short_adapter, tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


def test_merge_into_the_current_folder(short_adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    merge.run([str(short_adapter), "."])
    assert "config.json" in os.listdir()
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_a_sweeps_own_folder_is_no_run(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    with pytest.raises(engine.InputError, match="is a sweep"):
        merge.run([str(tmp_path), str(tmp_path / "merged")])
