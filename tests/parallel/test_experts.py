"""A mixture with adapters on its experts, in every mode. tests/families has each family's own numbers."""

import functools

import pytest

import engine
from tests.support import reference, tiny
from tests.support.layouts import assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks
from tests.support.runs import ROWS, SETTINGS, adapter_of, metrics_of, stop_after

RECOMPUTE = {"none": "offload", "nf4": 2}  # by `quantize`
LIMIT = 0.5  # of the gradient's norm, so that every step is clipped


def steps_in_each_format(base, adapter, mode):
    keys = {"init_adapter": adapter, "dtype": "fp32", "parallel": mode, "micro_batch_tokens": 20}
    return {
        quantize: train_steps(engine.load(base, quantize=quantize, recompute=recompute, **keys), max_grad_norm=LIMIT)
        for quantize, recompute in RECOMPUTE.items()
    }


@functools.cache
def one_process(base, adapter, quantize):
    return reference_steps(reference.load(base, adapter, quantize), max_grad_norm=LIMIT)


@pytest.mark.parametrize(
    "mode",
    ["zero3", "pipeline", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("ddp", "fsdp", "zero1", "zero2"))],
)
def test_three_steps_equal_one_process(zoo, mode):
    by_rank = run_ranks(2, steps_in_each_format, *zoo("qwen3-moe"), mode)
    for quantize in RECOMPUTE:
        expected = one_process(*zoo("qwen3-moe"), quantize)
        assert any(".experts." in name for name in expected["end"])
        assert_same_run([results[quantize] for results in by_rank], expected)


def test_a_run_stops_and_goes_on_in_other_layouts(zoo, tmp_path):
    config = SETTINGS | {"model": zoo("mixtral")[0], "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    config |= {"lora_target_parameters": tiny.EXPERTS, "epochs": 1}
    engine.train(config | {"output_dir": tmp_path / "unbroken"})
    config["output_dir"] = tmp_path / "run"
    stop_after(config | {"parallel": "fsdp"}, step=2, ranks=2)
    stop_after(config | {"parallel": "pipeline"}, step=3, ranks=2)
    run_ranks(2, engine.train, config | {"parallel": "zero3"})
    expected = adapter_of(tmp_path / "unbroken")
    assert any(".experts." in name for name in expected)
    reference.assert_same(adapter_of(tmp_path / "run"), expected)
    for line, unbroken_line in zip(metrics_of(tmp_path / "run"), metrics_of(tmp_path / "unbroken"), strict=True):
        assert line == pytest.approx(unbroken_line, rel=1e-4)
