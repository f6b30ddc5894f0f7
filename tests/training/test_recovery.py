"""Memory that runs out although the plan said it would not, and ranks that die."""

import os
import re
import signal
import time

import pytest
import torch

import engine
from engine.errors import TrainingError
from engine.layers.layer import Layer
from engine.parallel.ranks import join
from engine.training.model import Model
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import metrics_of

DRIVER_ERROR = RuntimeError("CUDA driver error: out of memory")


def failing_backward(calls, error=None):
    """A `run_backward` that does its work, and on these calls then runs out of memory. It records its policies."""
    run_backward = Layer.run_backward

    def failing(layer, *arguments):
        result = run_backward(layer, *arguments)
        batch = arguments[-1]
        failing.policies.append(batch.policies[layer.number])
        if len(failing.policies) in calls:
            raise error or torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
        return result

    failing.policies = []
    return failing


def steps_with_a_failure(base, adapter, mode):
    if join().rank == 1:
        Layer.run_backward = failing_backward({2, 7})
    model = engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode)
    return train_steps(model) | {"leaner": model.recovery.current != model.plan.ranks[join().rank]}


@pytest.mark.parametrize("mode", ["ddp", "zero2"])
def test_one_rank_redoes_its_part_and_the_run_is_the_same(base, adapter, mode):
    results = run_ranks(2, steps_with_a_failure, base, adapter, mode)
    assert [result["leaner"] for result in results] == [False, True]
    assert_same_run(results, reference_steps(reference.load(base, adapter)))


@pytest.mark.parametrize("keys", [{}, {"dtype": "fp16"}, {"recompute": "offload", "max_length": 16}], ids=str)
def test_a_retry_keeps_earlier_calls_gradients_and_the_dropout_masks(base, adapter, monkeypatch, caplog, keys):
    def accumulate():
        settings = {"dtype": "fp32", "lora": engine.Lora(dropout=0.2), "add_tokens": ["<new>"]} | keys
        model = engine.load(base, init_adapter=adapter, **settings)
        losses = [model.forward_backward(batch).item() for batch in BATCHES[:2]]
        return losses, reference.engine_gradients(model) | {"rows": model.adapters.row_gradient}

    expected = accumulate()
    monkeypatch.setattr(Layer, "run_backward", failing_backward({5}, DRIVER_ERROR))
    losses, gradients = accumulate()
    assert caplog.text.count("ran out of memory") == 1
    assert losses == pytest.approx(expected[0], rel=1e-6)
    reference.assert_same(gradients, expected[1])


def test_a_retry_ends_when_the_settings_allow_nothing_leaner(base, monkeypatch):
    monkeypatch.setattr(Layer, "run_backward", failing := failing_backward(range(100)))
    with pytest.raises(TrainingError, match=r"\(CUDA out of memory. Tried to allocate 2.00 GiB\).* recompute: auto"):
        engine.load(base, recompute="none").forward_backward(BATCHES[0])
    assert set(failing.policies) == {"keep"}
    failing.policies.clear()
    with pytest.raises(TrainingError, match="quantize: nf4"):
        engine.load(base).forward_backward(BATCHES[0])
    assert (failing.policies[0], failing.policies[-1] != "keep") == ("keep", True)


def test_other_errors_are_not_retried(base, monkeypatch):
    monkeypatch.setattr(Layer, "run_backward", failing_backward({1}, RuntimeError("an illegal memory access")))
    with pytest.raises(RuntimeError, match="illegal"):
        engine.load(base).forward_backward(BATCHES[0])


def test_the_memory_check_meets_the_worst_row_first_and_changes_no_number(base, adapter, tmp_path, monkeypatch, caplog):
    rows = tiny.make_rows([3, 5, 2, 4, 60, 7])
    config = {"model": base, "init_adapter": adapter, "data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    config |= {"global_batch_size": 1, "shuffle": False, "lora_dropout": 0.1, "add_tokens": ["<new>"], "dtype": "fp32"}

    def numbers(name):
        return [
            line[key]
            for line in engine.train(config | {"output_dir": tmp_path / name})
            for key in ("loss", "grad_norm")
        ]

    with monkeypatch.context() as patch:
        patch.setattr(Model, "check_memory", lambda _: None)
        expected = numbers("unchecked")
    assert numbers("checked") == pytest.approx(expected, rel=1e-5)

    run_forward = Layer.run_forward
    seen = []

    def cannot_keep_long_rows(layer, x, batch, keep):
        seen.append(len(x))
        if keep and len(x) > 60:
            raise DRIVER_ERROR
        return run_forward(layer, x, batch, keep)

    monkeypatch.setattr(Layer, "run_forward", cannot_keep_long_rows)
    caplog.set_level("INFO")
    assert numbers("leaner") == pytest.approx(expected, rel=1e-5)
    assert seen[0] == len(rows[4])
    assert 0 < caplog.text.rindex("ran out of memory") < caplog.text.index("Memory check passed")


def out_of_memory_on_rank_1(base, mode):
    if join().rank == 1:
        Layer.run_backward = failing_backward({1})
    train_steps(engine.load(base, parallel=mode))


@pytest.mark.parametrize("mode", ["fsdp", "zero3", "pipeline"])
def test_where_a_mode_cannot_retry_all_ranks_exit_and_name_a_setting(base, mode):
    statuses, output = run_to_failure(3, out_of_memory_on_rank_1, base, mode)
    assert statuses == [1, 1, 1]
    assert output.count("lorafleet: ") == 1, output
    assert f"{mode} cannot redo a step" in output
    assert "gpu_memory: " in output
    assert "Traceback" not in output


def train_with_a_failing_check(config):
    """Rank 1 has no room to keep a layer's activations."""
    run_forward = Layer.run_forward

    def cannot_keep(layer, x, batch, keep):
        if keep and join().rank == 1:
            raise DRIVER_ERROR
        return run_forward(layer, x, batch, keep)

    Layer.run_forward = cannot_keep
    engine.train(config)


@pytest.mark.parametrize("mode", ["fsdp", "zero3", "pipeline"])
def test_if_the_memory_check_fails_all_ranks_plan_again(base, adapter, tmp_path, mode):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row for batch in BATCHES[:2] for row in batch])
    config = {"model": base, "init_adapter": adapter, "data": data, "dtype": "fp32", "global_batch_size": 4}
    expected = engine.train(config | {"output_dir": tmp_path / "alone"})
    config |= {"output_dir": tmp_path / "run", "parallel": mode}
    statuses, printed = run_to_failure(2, train_with_a_failing_check, config)
    assert statuses == [0, 0], printed
    assert "Rank 1 ran out of memory. All ranks switch" in printed
    for line, its_expected in zip(metrics_of(tmp_path / "run"), expected, strict=True):
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [its_expected["loss"], its_expected["grad_norm"]], 1e-4
        )
    config |= {"output_dir": tmp_path / "fixed", "recompute": "none"}
    statuses, printed = run_to_failure(2, train_with_a_failing_check, config)
    assert statuses == [1, 1]
    assert re.search("Rank 1 .* ran out of memory .* allow no plan that needs less.* recompute: auto", printed)


def killed_on_rank_1():
    join().wait()
    if join().rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)  # as NCCL waits for a rank that is gone


def test_a_killed_rank_ends_the_others():
    statuses, output = run_to_failure(3, killed_on_rank_1)
    assert statuses == [1, -signal.SIGKILL, 1]
    assert output.count("is gone") == output.count("Rank 1 is gone") == 1, output


def really_out_of_memory(base, adapter, rows):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", max_length=512, gpu_memory=1.75)
    planned = model.recovery.current
    # The user's own program takes memory that the plan counted on.
    model.hog = torch.empty(planned.placement.gpu.memory - (200 << 20), dtype=torch.uint8, device="cuda")
    model.forward_backward(rows)
    assert model.recovery.current != planned
    return reference.engine_gradients(model)


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out(tmp_path):
    base = tiny.write_model(tmp_path / "base", hidden_size=256, intermediate_size=1024, initializer_range=0.03)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    rows = tiny.make_rows([500] * 16)
    (gradients,) = run_ranks(1, really_out_of_memory, base, adapter, rows)
    reference.assert_same(gradients, reference.gradients(reference.load(base, adapter), rows)[1])
