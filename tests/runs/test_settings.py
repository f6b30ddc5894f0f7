"""A resumed run has its checkpoint's settings and history, even if the first release saved it."""

import shutil
from pathlib import Path

import pytest

import engine
from engine.cli import merge
from tests.support import reference
from tests.support.runs import adapter_of, checkpoints_in, contents, metrics_of


def test_keys_that_are_left_unset_come_from_the_checkpoint(config, tmp_path, said):
    config |= {"lr_scheduler": "constant", "save_steps": 1}
    engine.train(config | {"max_steps": 3})
    bare = {key: config[key] for key in ("model", "data", "output_dir")}
    engine.train(bare | {"max_steps": 4})
    assert "taken from the checkpoint: lora_r: 4" in said.text
    assert checkpoints_in(config["output_dir"]) == [1, 2, 3, 4]
    engine.train(config | {"max_steps": 4, "output_dir": tmp_path / "unbroken"})
    reference.assert_same(adapter_of(config["output_dir"]), adapter_of(tmp_path / "unbroken"))
    engine.train(bare | {"epochs": 1.25, "save_total_limit": 2})
    assert checkpoints_in(config["output_dir"]) == [3, 4, 5], "the newest two, and the best"


def test_the_disk_that_metrics_take_grows_no_faster_than_the_steps(config, tmp_path):
    run = config["output_dir"]
    config |= {"save_steps": 2, "eval_steps": 99, "max_steps": 12}
    engine.train(config)
    sizes = [len(metrics_of(run / f"checkpoint-{step}")) for step in checkpoints_in(run)]
    assert sizes == [2, 3, 3, 3, 3, 12]
    expected = metrics_of(run)[:8]
    (run / "metrics.jsonl").unlink()
    shutil.copytree(run / "checkpoint-8", tmp_path / "alone")
    for source, first in [(run / "checkpoint-8", 0), (tmp_path / "alone", 5)]:
        out = tmp_path / f"from-{source.name}"
        assert engine.train(config | {"resume": source, "output_dir": out, "max_steps": 9})[-1]["step"] == 9
        assert metrics_of(out)[:-1] == expected[first:]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Runs of the first release, each of one step. Never make them again."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "format-1"))


def test_a_run_on_a_windows_1252_file_goes_on_once_encoding_is_given(stored):
    config = {"model": "base", "data": "cp1252.csv", "output_dir": "cp1252-run", "max_steps": 4}
    with pytest.raises(engine.InputError, match="set encoding"):
        engine.train(config)
    history = engine.train(config | {"encoding": "cp1252"})
    assert [line["learning_rate"] for line in history] == [0.01] * 4


def test_another_tools_defaults_do_not_change_a_stored_run(stored):
    config = {"model_name_or_path": "base", "use_peft": True, "dataset_name": "cp1252.csv", "encoding": "cp1252"}
    assert len(engine.train(config | {"output_dir": "cp1252-run", "max_steps": 2})) == 2


def test_a_run_whose_labels_are_corrected_goes_on_in_a_new_folder(stored, said):
    config = {"model": "base", "data": "mentions.jsonl", "output_dir": "mentions-run", "max_steps": 2}
    before = contents(Path("mentions-run"))
    with pytest.raises(engine.InputError, match="another output_dir, with resume: mentions-run/checkpoint-1"):
        engine.train(config)
    config |= {"output_dir": "next", "resume": "mentions-run"}
    assert len(engine.train(config)) == 2
    assert "continues with this version's corrected labels" in said.text
    assert len(engine.train(config | {"max_steps": 3})) == 3
    assert contents(Path("mentions-run")) == before


def test_a_stored_run_that_was_extended_and_stopped_gives_its_newest_adapter(stored, said):
    shutil.copy("run/checkpoint-3/metrics.jsonl", "run")
    for name in ("run/checkpoint-3/adapter_config.json", "unbroken/adapter_model.safetensors"):
        shutil.copyfile(name, Path("run", Path(name).name))
    merge.run(["run", "merged"])
    assert "its newest adapter is used: checkpoint-3" in said.text


def test_a_stored_run_notices_a_different_base(stored, said):
    merge.run(["mentions-run", "merged"])
    assert "differ" not in said.text
    merge.run(["mentions-run", "again", "--model", "merged"])
    assert "differ from those that mentions-run/checkpoint-1 was trained on" in said.text
