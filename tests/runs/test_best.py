"""The score before step 1, the best step, and stopping early."""

import json
import math
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml

import engine
from engine.errors import TrainingError
from engine.objectives.sft import Sft
from engine.runs import adapter, checkpoints
from engine.training.checkpointing import snapshot
from engine.training.loop.trainer import Trainer
from tests.support import reference, tiny
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import ROWS, adapter_of, checkpoints_in, contents, metrics_of, stop_after

# Held-out losses by step, from step 0. Step 2 is the best until step 7.
LOSSES = [9, 5, 3, 4, 3, math.nan, 6, 2, 7]
PATIENT = {"keep_best": True, "early_stopping_patience": 3}


@pytest.fixture
def config(config):
    return config | {"eval_steps": 1, "lr_scheduler": "constant", "warmup_steps": 0}


def scripted(losses):
    return lambda _objective, model, _rows: {"loss": losses[model.trainable.batches_seen]}


@pytest.fixture
def script(monkeypatch):
    return lambda losses: monkeypatch.setattr(Sft, "evaluate", scripted(losses))


def result_step(folder):
    """The checkpoint that the adapter at the top is a copy of."""
    weights = "adapter_model.safetensors"
    top = (folder / weights).read_bytes()
    (step,) = (step for step in checkpoints_in(folder) if (folder / f"checkpoint-{step}" / weights).read_bytes() == top)
    return step


def held_out_loss(config, folder, rows):
    return reference.loss(reference.load(config["model"], folder, vocab=tiny.VOCAB + 1), rows).item()


def test_the_score_before_step_1_is_the_starting_models_and_changes_no_number(base, adapter, tmp_path, said):
    rows = tiny.make_rows([3, 9, 27, 4, 6, 2])
    config = {"model": base, "init_adapter": adapter, "data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows[:4])}
    config |= {"max_steps": 2, "lora_dropout": 0.1, "dtype": "fp32"}
    held_out = tiny.write_jsonl(tmp_path / "held-out.jsonl", rows[4:])
    history = engine.train(config | {"eval_data": held_out, "output_dir": tmp_path / "scored"})
    expected = reference.loss(reference.load(base, adapter), rows[4:]).item()
    assert history[0]["initial_eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert f"Before training: eval loss {history[0]['initial_eval_loss']:.4f}" in said.text
    plain = engine.train(config | {"output_dir": tmp_path / "plain"})
    assert [(line["step"], line["loss"]) for line in history] == [(line["step"], line["loss"]) for line in plain]
    reference.assert_same(adapter_of(tmp_path / "scored"), adapter_of(tmp_path / "plain"), 0)


def test_dpo_has_a_score_before_step_1(short_base, short_adapter, tmp_path):
    pairs = [{"prompt": "say " * n, "chosen": " one two", "rejected": " a word" * n} for n in range(1, 5)]
    config = {"model": short_base, "init_adapter": short_adapter, "data": pairs, "val_size": 2, "dtype": "fp32"}
    (line,) = engine.train(config | {"output_dir": tmp_path / "start"})
    assert line["initial_eval_loss"] == pytest.approx(math.log(2), rel=1e-7)
    (line,) = engine.train(config | {"output_dir": tmp_path / "base", "dpo_reference": "base", "learning_rate": 0})
    assert line["initial_eval_reward_margin"] == pytest.approx(line["eval_reward_margin"])
    assert abs(line["initial_eval_reward_margin"]) > 1e-3


@pytest.mark.parametrize(
    ("keys", "kept"),
    [({}, [2, 6]), ({"save_steps": 1, "save_total_limit": 1}, [2, 6]), ({"save_steps": 4}, [2, 4, 6])],
)
def test_the_best_checkpoint_stays_and_the_last_line_names_it(config, script, said, keys, kept):
    script(LOSSES)
    run = config["output_dir"]
    engine.train(config | keys | {"max_steps": 6})
    assert (checkpoints_in(run), result_step(run)) == (kept, 6)
    assert f"not the best: step 2 scored 3.0000, and is in {run}/checkpoint-2." in said.messages[-1]


def test_keep_best_can_be_switched_on_and_off_after_the_run(config, script, said):
    script(LOSSES)
    run = config["output_dir"]
    history = engine.train(config | {"max_steps": 4})
    assert "not the best" not in said.messages[-1], "step 4 ties with step 2"
    assert engine.train(config | {"max_steps": 4, "keep_best": True}) == history
    assert (result_step(run), adapter.newest(run)) == (2, run)
    assert "is from step 2" in said.messages[-1]
    card = (run / "README.md").read_text()
    assert "| Steps | 2, the best of 4 |" in card
    assert f"| Last loss | {history[1]['loss']:.4f} |" in card
    engine.train(config | {"max_steps": 4, "keep_best": False})
    assert result_step(run) == 4


def test_an_early_stop_holds_until_the_patience_is_raised(config, script, said, monkeypatch):
    script(LOSSES)
    run = config["output_dir"]
    engine.train(config | PATIENT)
    assert (checkpoints_in(run), result_step(run)) == ([2, 5], 2), "a tie and a NaN are no gain"
    assert "Stopped early at step 5 of 8" in said.text
    assert "broken" not in said.text
    before = contents(run)
    with monkeypatch.context() as patch:
        patch.setattr("engine.training.loop.train.load_model", lambda *_, **__: pytest.fail("loaded the weights"))
        assert len(engine.train(config | PATIENT)) == 5
        assert contents(run) == before
        assert len(engine.train(config | {"epochs": 5})) == 5
    assert len(engine.train(config | {"early_stopping_patience": 4})) == 6
    assert len(engine.train(config | {"early_stopping_patience": 0})) == 8
    assert (checkpoints_in(run), result_step(run)) == ([6, 7, 8], 7)


def test_a_run_that_only_gets_worse_says_so(config, script, said):
    script([1, 3, 2, 4])
    engine.train(config | {"keep_best": True, "max_steps": 3})
    assert result_step(config["output_dir"]) == 2
    assert "No evaluated step is better than the model that the run started with." in said.messages[-1]


def test_with_no_finite_score_the_result_is_the_last_step(config, script, said):
    script([1] + [math.nan] * 8)
    assert len(engine.train(config | PATIENT)) == 3
    assert result_step(config["output_dir"]) == 3
    assert "probably broken" in said.messages[-1]
    assert "NaN" not in (config["output_dir"] / "checkpoint-3/checkpoint.json").read_text()


def test_a_run_that_overfits_ends_alike_through_stops_on_other_layouts(config, tmp_path, said):
    # The held-out rows are random too, so all that can be learned about them is which tokens occur.
    config |= PATIENT | {"learning_rate": 3e-3, "epochs": 10, "shuffle": False, "save_total_limit": 1}
    run = config["output_dir"]
    history = engine.train(config | {"output_dir": tmp_path / "unbroken"})
    best = min(history, key=lambda line: line["eval_loss"])
    assert len(history) == best["step"] + 3 < 40
    stop_after(config | {"parallel": "fsdp"}, best["step"] + 1, 2)
    assert adapter.newest(run) == run / f"checkpoint-{best['step']}"
    assert "its best adapter so far is used" in said.text
    resumed = run_ranks(2, engine.train, config | {"parallel": "pipeline"})[0]
    assert len(resumed) == len(history)
    assert resumed[0]["initial_eval_loss"] == pytest.approx(history[0]["initial_eval_loss"], rel=1e-5)
    reference.assert_same(adapter_of(run), adapter_of(tmp_path / "unbroken"), 1e-4)
    assert held_out_loss(config, run, ROWS[-2:]) == pytest.approx(best["eval_loss"], rel=1e-5)


def stop_at(config, step, moment):
    def stop_and_hang(model):
        if model.trainable.batches_seen == step:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)

    evaluate = scripted(LOSSES)

    def stop_and_evaluate(objective, model, rows):
        if moment == "in the evaluation":
            stop_and_hang(model)
        return evaluate(objective, model, rows)

    # The loop asks this between recording the score and starting the save.
    def stop_before_the_save(trainer):
        stop_and_hang(trainer._model)

    Sft.evaluate = stop_and_evaluate
    Trainer._ends_without_update = stop_before_the_save
    engine.train(config)


@pytest.mark.parametrize(("step", "moment"), [(2, "in the evaluation"), (2, "after it"), (5, "in the evaluation")])
def test_a_signal_around_an_evaluation_changes_nothing(config, script, monkeypatch, step, moment):
    config |= PATIENT | {"save_total_limit": 1}
    run = config["output_dir"]
    assert run_to_failure(1, stop_at, config, step, moment)[0] == [75]
    script(LOSSES)
    engine.train(config)
    assert (checkpoints_in(run), result_step(run)) == ([2, 5], 2)
    monkeypatch.setattr("engine.training.loop.train.load_model", lambda *_, **__: pytest.fail("loaded the weights"))
    engine.train(config)
    assert [line["eval_loss"] for line in metrics_of(run)] == [5, 3, 4, 3, None]


def test_the_old_best_stays_if_the_new_one_cannot_be_written(config, script, monkeypatch):
    script(LOSSES)
    save_tensors = snapshot.save_tensors

    def fail_late(tensors, path):
        if path.parent.name.endswith("checkpoint-7"):
            time.sleep(0.5)  # until the next step has asked for older checkpoints to go
            raise OSError(28, "No space left on device")
        save_tensors(tensors, path)

    monkeypatch.setattr(snapshot, "save_tensors", fail_late)
    with pytest.raises(TrainingError, match="checkpoint-7 cannot be written"):
        engine.train(config | {"save_steps": 1, "save_total_limit": 1})
    assert checkpoints_in(config["output_dir"]) == [2, 6]


def test_going_on_in_another_folder_takes_the_best_along(config, script, tmp_path):
    script(LOSSES)
    engine.train(config | {"max_steps": 3, "keep_best": True})
    branch = tmp_path / "branch"
    engine.train(config | {"max_steps": 6, "resume": config["output_dir"], "output_dir": branch})
    assert (checkpoints_in(branch), result_step(branch)) == ([2, 6], 2)
    reference.assert_same(adapter_of(branch), adapter_of(config["output_dir"]), 0)


def test_the_result_outlives_its_checkpoint_and_a_lost_best_is_named(config, script, said):
    script(LOSSES)
    run = config["output_dir"]
    engine.train(config | {"max_steps": 3, "keep_best": True})
    best = adapter_of(run)
    shutil.rmtree(run / "checkpoint-2")
    engine.train(config | {"max_steps": 3})
    reference.assert_same(adapter_of(run), best, 0)
    assert adapter.newest(run) == run
    (run / "adapter_model.safetensors").unlink()
    engine.train(config | {"max_steps": 6})
    assert result_step(run) == 6
    assert f"{run}/checkpoint-2 is missing or damaged" in said.messages[-1]


def test_other_held_out_rows_are_scored_anew(config, tmp_path, said):
    run = config["output_dir"]
    config |= {"val_size": None, "keep_best": True, "max_steps": 8, "learning_rate": 1e-2}
    first_rows = tiny.make_rows([20, 21], seed=5)
    history = engine.train(config | {"eval_data": tiny.write_jsonl(tmp_path / "first.jsonl", first_rows)})
    assert result_step(run) < 8
    # These rows are mostly trained on, so on them the last step is the best.
    rows = [*ROWS, first_rows[0]]
    assert engine.train(config | {"eval_data": tiny.write_jsonl(tmp_path / "second.jsonl", rows)}) == history
    assert result_step(run) == 8
    scores = checkpoints.verify(run / "checkpoint-8").record["scores"]
    assert scores["best"]["loss"] == pytest.approx(held_out_loss(config, run, rows), rel=1e-5)
    assert scores["before"]["loss"] != history[0]["initial_eval_loss"]


def test_a_checkpoint_without_scores_gets_them(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "format-1")
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config |= {key: folder / config[key] for key in ("model", "data", "output_dir")}
    history = engine.train(config | {"keep_best": True, "save_total_limit": 1})
    best = min((line for line in history if "eval_loss" in line and line["step"] >= 3), key=lambda x: x["eval_loss"])
    assert result_step(folder / "run") == best["step"]
    scores = json.loads((folder / "run/checkpoint-6/checkpoint.json").read_text())["scores"]
    fresh = engine.train(config | {"output_dir": tmp_path / "fresh"})
    assert scores["before"]["loss"] == pytest.approx(fresh[0]["initial_eval_loss"], rel=1e-6)


@pytest.mark.parametrize("keys", [{"keep_best": True}, {"early_stopping_patience": 50}])
def test_the_keys_need_held_out_rows_and_bring_their_own_eval_steps(config, script, keys):
    with pytest.raises(engine.InputError, match=f"{next(iter(keys))} needs a validation set"):
        engine.train(config | keys | {"val_size": 0})
    script([1] * 23)
    config |= keys | {"eval_steps": None}
    history = engine.train(config | {"max_steps": 21})
    assert [line["step"] for line in history if "eval_loss" in line] == [*range(2, 21, 2), 21]
