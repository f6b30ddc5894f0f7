import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.errors import TrainingError
from engine.weights.base import BaseWeights
from tests.support import reference, tiny
from tests.support.layouts import LEARNING_RATE, changes, reference_steps

ROWS = tiny.make_rows([1, 3, 9, 27, 4, 6, 2, 8, 30, 1, 5, 12])


@pytest.fixture
def config(base, adapter, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return {"model": base, "init_adapter": adapter, "data": data, "output_dir": tmp_path / "run", "dtype": "fp32"}


def read_metrics(config):
    return [json.loads(line) for line in (config["output_dir"] / "metrics.jsonl").read_text().splitlines()]


def test_a_whole_run_equals_the_reference(config, base, adapter):
    settings = {"optimizer": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler": "constant", "shuffle": False}
    history = engine.train(config | settings | {"global_batch_size": 3, "val_size": 5, "epochs": 2, "eval_steps": 4})
    batches = [ROWS[:3], ROWS[3:6], ROWS[6:7]] * 2
    peft_model = reference.load(base, adapter)
    expected = reference_steps(peft_model, batches)
    metrics = read_metrics(config)
    assert metrics == history
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["loss"] for line in metrics] == pytest.approx(expected["losses"], rel=1e-5)
    assert [line["grad_norm"] for line in metrics] == pytest.approx(expected["norms"], rel=1e-4)
    assert [line["tokens"] for line in metrics] == [sum(map(len, batch)) for batch in batches]
    assert all(line["learning_rate"] == LEARNING_RATE for line in metrics)
    assert all(line["tokens_per_second"] > 0 and line["peak_memory_gib"] > 0 for line in metrics)
    assert [line["step"] for line in metrics if "eval_loss" in line] == [4, 6]
    assert metrics[-1]["eval_loss"] == pytest.approx(reference.loss(peft_model, ROWS[7:]).item(), rel=1e-5)
    saved = load_file(config["output_dir"] / "adapter_model.safetensors")
    reference.assert_same(changes(saved, expected["start"]), changes(expected["end"], expected["start"]))


def test_the_resolved_config_repeats_the_run(config, tmp_path):
    first = engine.train(config | {"max_steps": 4, "global_batch_size": 5, "lora_dropout": 0.1, "val_size": 0.25})
    shutil.move(config["output_dir"], tmp_path / "first")
    second = engine.train(tmp_path / "first/lorafleet.yaml")
    assert [line["loss"] for line in second] == pytest.approx([line["loss"] for line in first], rel=1e-5)
    assert [line["learning_rate"] for line in second] == pytest.approx([2e-4, 1.5e-4, 1e-4, 0.5e-4])


def test_a_fraction_of_an_epoch(config):
    assert len(engine.train(config | {"global_batch_size": 1, "val_size": 2, "epochs": 1.1})) == 11


def test_truncated_rows_give_the_right_loss(config, base, adapter):
    (line,) = engine.train(config | {"max_length": 5})
    kept = [engine.Example(row.input_ids[:5], row.labels[:5]) for row in ROWS if (row.labels[:5] != -100).any()]
    assert 0 < len(kept) < len(ROWS)
    assert line["loss"] == pytest.approx(reference.loss(reference.load(base, adapter), kept).item(), rel=1e-5)


def test_a_nan_loss_stops_the_run_and_is_not_logged_as_a_number(config, base, tmp_path):
    broken = shutil.copytree(base, tmp_path / "broken")
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.full((64,), torch.nan)}, broken / "model.safetensors")
    with pytest.raises(TrainingError, match="Step 3"):
        engine.train(config | {"model": broken, "max_steps": 10})
    assert [line["loss"] for line in read_metrics(config)] == [None] * 3
    assert not (config["output_dir"] / "adapter_model.safetensors").exists()


def test_a_last_loss_that_is_nan_is_reported_and_costs_no_checkpoint(config, monkeypatch, said):
    step = engine.Optimizer.step

    def diverge(optimizer):
        norm = step(optimizer)
        if optimizer.steps == 2:
            optimizer._model.adapters.flat.data.mul_(1e30)
        return norm

    monkeypatch.setattr(engine.Optimizer, "step", diverge)
    engine.train(config | {"max_steps": 3, "save_steps": 1, "save_total_limit": 1})
    assert "The last step's loss is NaN or infinite" in said.text
    assert "Saved the adapter" not in said.text
    assert (config["output_dir"] / "checkpoint-1").exists()


@pytest.mark.parametrize("keys", [{"max_steps": 1, "warmup_steps": 5}, {"max_steps": 2, "learning_rate": 0}])
def test_a_run_that_has_learned_nothing_says_so(config, keys, said):
    engine.train(config | keys)
    assert "has learned nothing" in said.text
    assert "Saved the adapter" not in said.text


def test_bad_input_is_refused_before_weights_load(config, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(BaseWeights, "__init__", lambda *_: pytest.fail("opened the weights"))
    beyond = tiny.write_jsonl(tmp_path / "beyond.jsonl", [*ROWS[:2], engine.Example([1, 2, 5000])])
    for settings, message in [
        ({"data": beyond}, "beyond.jsonl, row 3: token id 5000 is beyond"),
        ({"eval_data": beyond}, "beyond.jsonl, row 3"),
        ({"data": tmp_path / "absent.json"}, "absent.json: no such file"),
        ({"data": tmp_path}, "beyond.jsonl, row 3"),
        ({"val_size": 12}, "leaves none to train on"),
        ({"val_size": 1, "eval_data": config["data"]}, "both set"),
        ({"output_dir": adapter}, "already holds an adapter"),
        ({"output_dir": config["model"]}, "already holds a model"),
        ({"output_dir": config["data"] / "run"}, "cannot be written"),
        ({"model": "./no/such/folder"}, "no such folder"),
        ({"model": adapter}, "give it as init_adapter"),
    ]:
        with pytest.raises(engine.InputError, match=message):
            engine.train(config | settings)


@pytest.mark.gpu
def test_evaluation_needs_no_more_memory_than_training(base):
    rows = tiny.make_rows([300, 40, 500, 7, 90])
    model = engine.load(base, micro_batch_tokens=512, recompute="all")
    peaks = []
    for action in (model.forward_backward, model.logprobs):
        torch.cuda.reset_peak_memory_stats()
        action(rows)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0]
