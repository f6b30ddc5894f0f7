"""Nothing in an output_dir is lost: to another run, a crash, a full disk or damage."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.config.read import read_config
from engine.errors import TrainingError
from engine.runs import checkpoints, folder
from engine.training.checkpointing import autosave, snapshot
from engine.training.loop import train
from tests.support import reference, tiny
from tests.support.ranks import run_to_failure
from tests.support.runs import ROWS, adapter_of, checkpoints_in, contents, metrics_of

ONLY_PERIODIC_SAVES = {"eval_steps": None}  # an evaluation with a gain would save too


@pytest.fixture
def no_loading(monkeypatch):
    return lambda: monkeypatch.setattr(train, "load_model", lambda *_, **__: pytest.fail("loaded the weights"))


def test_a_different_run_is_refused_by_name(config, tmp_path, no_loading):
    engine.train(config | {"max_steps": 2})
    before = contents(config["output_dir"])
    retrained = shutil.copytree(config["model"], tmp_path / "retrained")
    weights = load_file(retrained / "model.safetensors")
    key = "model.layers.1.self_attn.v_proj.weight"
    save_file(weights | {key: weights[key] + 1e-3}, retrained / "model.safetensors")
    no_loading()
    for keys, message in [
        ({"data": tiny.write_jsonl(tmp_path / "other.jsonl", ROWS[::-1])}, "data: its tokens differ"),
        ({"max_length": 20}, "data: its tokens differ"),
        ({"model": retrained}, "model: its weights differ"),
        ({"model": tiny.write_model(tmp_path / "eps", rms_norm_eps=0.1)}, "model: its config.json differs"),
        ({"quantize": "nf4"}, "quantize: it was none, and is now nf4"),
        ({"lora_r": 8}, "lora_r: it was 4, and is now 8"),
        ({"lora_target_modules": "q_proj"}, "lora_target_modules: "),
        ({"add_tokens": ["<other>"]}, "add_tokens: "),
        ({"global_batch_size": 2}, "global_batch_size: it was 4"),
        ({"optimizer": "sgd"}, "optimizer: it was adamw"),
        ({"learning_rate": 1e-4}, r"learning_rate: it was 0.001.*another output_dir, with resume: \S+checkpoint-2"),
        ({"max_steps": 1}, "already past the 1 steps"),
        ({"resume": False}, "resume: false, but .* holds checkpoint-2"),
        ({"resume": tmp_path / "absent"}, "is no checkpoint"),
    ]:
        with pytest.raises(engine.InputError, match=message):
            engine.train(config | keys)
    assert contents(config["output_dir"]) == before


def test_going_on_from_another_folder(config, tmp_path):
    engine.train(config | {"max_steps": 3, "save_steps": 1})
    before = contents(config["output_dir"])
    second = str(config["output_dir"] / "checkpoint-2")
    with pytest.raises(engine.InputError, match=r"would overwrite \S+checkpoint-3"):
        engine.train(config | {"resume": second})
    branch = config | {"resume": second, "output_dir": tmp_path / "branch", "learning_rate": 1e-5}
    first = engine.train(branch | {"max_steps": 4})
    assert metrics_of(tmp_path / "branch")[:2] == metrics_of(config["output_dir"])[:2]
    assert first[2]["learning_rate"] == 1e-5
    assert engine.train(branch | {"max_steps": 5})[:4] == first, "the same command again goes on from its own"
    assert contents(config["output_dir"]) == before


@pytest.mark.parametrize(
    ("flags", "value"), [(["--resume"], "auto"), (["--resume", "False"], "false"), (["--resume", "a"], "a")]
)
def test_resume_as_people_write_it(flags, value):
    assert read_config(None, ["--model", "m", "--data", "d", *flags]).resume == value


def test_another_trainers_checkpoints_are_left_alone(config, adapter):
    shutil.copytree(adapter, config["output_dir"] / "checkpoint-500")
    before = contents(config["output_dir"])
    with pytest.raises(engine.InputError, match=r"checkpoint-500 is not a complete lorafleet checkpoint.*init_adapter"):
        engine.train(config)
    assert contents(config["output_dir"]) == before


def test_the_records_of_a_run_that_saved_nothing_are_moved_aside(config):
    config["output_dir"].mkdir()
    (config["output_dir"] / "metrics.jsonl").write_text("earlier\n")
    engine.train(config | {"max_steps": 1})
    assert (config["output_dir"] / "earlier/metrics.jsonl").read_text() == "earlier\n"


def test_two_runs_cannot_write_one_folder(config, monkeypatch, no_loading):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)
    no_loading()
    with (
        folder.locked(config["output_dir"]),
        pytest.raises(engine.InputError, match=f"another run .process {os.getpid()}"),
    ):
        engine.train(config)


@pytest.mark.parametrize(
    ("keys", "seconds", "kept"),
    [
        ({}, 600, [8]),
        ({}, 0, [7, 8]),
        ({"save_steps": 3}, 0, [3, 6, 8]),
        ({"save_steps": 3, "save_total_limit": 1}, 0, [8]),
    ],
)
def test_which_checkpoints_stay(config, keys, seconds, kept, monkeypatch):
    monkeypatch.setattr("engine.training.checkpointing.autosave.SECONDS_BETWEEN_SAVES", seconds)
    engine.train(config | keys | ONLY_PERIODIC_SAVES)
    assert checkpoints_in(config["output_dir"]) == kept
    assert len({path.stat().st_mode for path in contents(config["output_dir"])}) == 1, (
        "all files have the same permissions"
    )


def killed_while_saving(config, step):
    def save_and_die(tensors, path, **options):
        save_file(tensors, path, **options)
        if path.parent.name.endswith(f"checkpoint-{step}"):
            os.kill(os.getpid(), signal.SIGKILL)

    snapshot.save_tensors = save_and_die
    engine.train(config)


def test_killed_midway_through_a_save_keeping_one(config, tmp_path, said):
    config |= {"save_steps": 2, "save_total_limit": 1} | ONLY_PERIODIC_SAVES
    assert run_to_failure(1, killed_while_saving, config, 6)[0] == [-signal.SIGKILL]
    assert checkpoints_in(config["output_dir"]) == [4]
    engine.train(config)
    assert "The save of checkpoint-6 did not finish." in said.text
    assert f"Resuming from {config['output_dir']}/checkpoint-4." in said.text
    engine.train(config | {"output_dir": tmp_path / "unbroken"})
    assert [line["step"] for line in metrics_of(config["output_dir"])] == list(range(1, 9))
    reference.assert_same(adapter_of(config["output_dir"]), adapter_of(tmp_path / "unbroken"))
    assert sorted(os.listdir(config["output_dir"])) == sorted(os.listdir(tmp_path / "unbroken"))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[int(at * len(content))] ^= 1
    path.write_bytes(content)


def test_a_flipped_byte_is_named_and_the_run_goes_on_from_the_one_before(config, said):
    config |= ONLY_PERIODIC_SAVES
    engine.train(config | {"save_steps": 4})
    expected = adapter_of(config["output_dir"])
    newest = config["output_dir"] / "checkpoint-8"
    for path in newest.iterdir():
        for at in (0, 0.31, 0.5, 0.97):
            flip(path, at)
            with pytest.raises(checkpoints.Damaged, match=path.name):
                checkpoints.verify(newest)
            flip(path, at)
    flip(newest / "optimizer.safetensors", 0.9)
    engine.train(config)
    assert "checkpoint-8 is damaged: optimizer.safetensors does not match its checksum" in said.text
    assert (config["output_dir"] / "damaged-checkpoint-8").is_dir()
    reference.assert_same(adapter_of(config["output_dir"]), expected)
    for step in (4, 8):
        (config["output_dir"] / f"checkpoint-{step}/adapter_model.safetensors").write_bytes(b"")
    with pytest.raises(engine.InputError, match=r"adapter_model.safetensors does not match.*no earlier one is"):
        engine.train(config)


def test_a_later_format_is_not_taken_for_damage(config):
    engine.train(config | {"max_steps": 1})
    record = checkpoints.verify(config["output_dir"] / "checkpoint-1").record | {"format": 2}
    (config["output_dir"] / "checkpoint-1/checkpoint.json").write_text(
        json.dumps(record | {"sha256": checkpoints.digest(record)})
    )
    with pytest.raises(engine.InputError, match=r"has format 2.*Upgrade"):
        engine.train(config)


def test_too_little_space_is_found_before_training(config, monkeypatch, no_loading):
    done = config["output_dir"].with_name("done")
    engine.train(config | {"output_dir": done, "save_steps": 1})
    assert 2 * (done / "report.html").stat().st_size < autosave._REPORT_BYTES
    (done / "report.html").unlink()
    used = sum(map(len, contents(done).values()))
    usage = shutil.disk_usage(done)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.95 * used) + autosave._REPORT_BYTES))
    engine.train(config | {"output_dir": done.with_name("fewer"), "save_steps": 1, "save_total_limit": 2})
    no_loading()
    with pytest.raises(engine.InputError, match="GiB free, but the checkpoints and the adapter need"):
        engine.train(config | {"save_steps": 1})
    assert not config["output_dir"].exists()


def with_files_of_at_most(size, config):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    engine.train(config)


def test_a_disk_that_fills_ends_the_run_and_damages_nothing(config):
    config |= {"save_steps": 2, "save_total_limit": 1}
    engine.train(config | {"max_steps": 2})
    size = (config["output_dir"] / "checkpoint-2/optimizer.safetensors").stat().st_size
    statuses, printed = run_to_failure(2, with_files_of_at_most, size - 1, config)
    assert statuses == [1, 1]
    assert printed.count("lorafleet: ") == printed.count("checkpoint-4 cannot be written") == 1, printed
    assert "Traceback" not in printed
    assert [path.name for path in config["output_dir"].glob("*checkpoint-*")] == ["checkpoint-2"]
    assert [line["step"] for line in engine.train(config)] == list(range(1, 9))


def test_after_nan_the_last_good_checkpoint_stays(config, monkeypatch, tmp_path):
    step = engine.Optimizer.step

    def diverge(optimizer):
        norm = step(optimizer)
        if optimizer.steps == 3:
            optimizer._model.adapters.flat.data.mul_(1e30)  # finite, so it is saved
        return norm

    config |= {"save_steps": 1, "save_total_limit": 1}
    with monkeypatch.context() as patch:
        patch.setattr(engine.Optimizer, "step", diverge)
        with pytest.raises(TrainingError, match=r"Step 6: .* NaN"):
            engine.train(config)
    assert [line["loss"] for line in metrics_of(config["output_dir"])][3:] == [None] * 3
    assert checkpoints_in(config["output_dir"]) == [2, 3]
    assert not (config["output_dir"] / "adapter_model.safetensors").exists()
    history = engine.train(config | {"resume": config["output_dir"] / "checkpoint-2", "output_dir": tmp_path / "next"})
    assert torch.tensor([line["loss"] for line in history]).isfinite().all()
