"""FP8 changes the numbers, so the bar is PEFT with the same rounding: ours may err twice as much as that."""

from collections import ChainMap

import pytest
import torch

import engine
from engine.hardware.profile import GpuProfile
from engine.layers.linear import Linear
from tests.support import reference, tiny
from tests.support.other_gpu import load_as, train_as
from tests.support.quantized_bases import trained_in_fp8
from tests.support.ranks import run_ranks
from tests.support.reference import DEVICE, engine_gradients, error
from tests.support.zoo import FUSED

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not GpuProfile.detect(DEVICE).fp8, reason="needs FP8")
# Whether a value rounds up or down is chance, and in one batch a few of them can double a small tensor's error.
BATCHES = [tiny.make_rows([30, 50, 70], seed) for seed in range(4)]
# On the CPU, the PyTorch references stand in for the GPU.
GPU = None if DEVICE.type == "cuda" else GpuProfile.named("h100")
KERNELS = "auto" if DEVICE.type == "cuda" else "torch"


def round_activations(module, inputs):
    (x,) = inputs
    return x + (reference.decoded(x.detach().flatten(0, 1), "fp8").view_as(x) - x.detach())


def round_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda dy: reference.decoded(dy.flatten(0, 1), "fp8").view_as(dy))


def matrices_in_fp8(model):
    return {name for name, storage in model.decoder.layers[0].store.formats.items() if storage.name == "fp8"}


def gradients(base, adapter, settings):
    model = load_as(GPU, base, init_adapter=adapter, quantize="fp8", dtype="bf16", kernels=KERNELS, **settings)
    assert matrices_in_fp8(model)
    found = []
    for rows in BATCHES:
        model.trainable.clear_gradient()
        model.forward_backward(rows)
        found.append(engine_gradients(model))
    return found


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        *((name, 1, {"recompute": 1}) for name in ("llama", "qwen2", "gemma3", "gemma4", "phi3")),
        *(
            pytest.param("llama", 2, {"parallel": mode}, marks=pytest.mark.gpu)
            for mode in ("fsdp", "zero3", "pipeline")
        ),
    ],
    ids=str,
)
def test_gradients(zoo, name, ranks, settings, tmp_path):
    base, adapter = zoo(name)
    assert_gradients_are_accurate(base, trained_in_fp8(adapter, tmp_path / "fp8"), ranks, settings)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ({"intermediate_size": 256}, BATCHES[0]),
        # So many tokens take Hopper's own matmul.
        pytest.param(
            {"hidden_size": 2048, "intermediate_size": 8448}, tiny.make_rows([400] * 4), marks=pytest.mark.gpu
        ),
    ],
    ids=["small", "large"],
)
def test_rounding_inside_the_glu_is_as_accurate(shape, rows, tmp_path, monkeypatch):
    """The two do not agree closely, since a tiny value that one flushes makes later ones round the other way."""
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=2, initializer_range=0.02, **shape)
    adapter = trained_in_fp8(tiny.write_adapter(base, tmp_path / "adapter"), tmp_path / "fp8")
    rounded_gradients = []
    input_gradient = Linear.input_gradient

    def counting(linear, dy, *others):
        rounded_gradients.append(not torch.is_tensor(dy))
        return input_gradient(linear, dy, *others)

    def run(**settings):
        model = load_as(GPU, base, init_adapter=adapter, dtype="bf16", kernels=KERNELS, recompute=1, **settings)
        rounded_gradients.clear()
        model.forward_backward(rows)
        return engine_gradients(model), sum(rounded_gradients)

    monkeypatch.setattr(Linear, "input_gradient", counting)
    inside, count = run()
    assert count >= 2
    monkeypatch.setattr("engine.layers.mlp.PEAK_BLOCK", 1 << 20)
    apart, count = run()
    assert count == 0
    exact = reference.gradients(reference.load(base, adapter, "fp8", rounded=torch.bfloat16), rows)[1]
    errors = [sum(error(ours[key], exact[key]) for key in exact) for ours in (inside, apart)]
    assert errors[0] <= 1.05 * errors[1]


@pytest.mark.parametrize("limit", [40, 50])
def test_small_matrices_stay_in_16_bits(base, adapter, limit, tmp_path):
    """Gate and up have a size of 54, down 48, and q, k and v together 42. A run keeps the limit that it began with."""
    limited = trained_in_fp8(adapter, tmp_path / "fp8", fp8_min_size=str(limit))
    model = load_as(GPU, base, init_adapter=limited, dtype="bf16", kernels=KERNELS)
    expected = {"gate", "up"} | ({"q", "k", "v", "down"} if limit == 40 else set())
    assert {name.split(".")[1].removesuffix("_proj") for name in matrices_in_fp8(model)} == expected
    assert_gradients_are_accurate(base, limited, 1, {})
    model.save_adapter(tmp_path / "saved")
    again = load_as(GPU, base, init_adapter=tmp_path / "saved", dtype="bf16", kernels=KERNELS)
    assert matrices_in_fp8(again) == matrices_in_fp8(model)


def test_a_small_model_is_not_rounded_at_all(base, adapter, said):
    models = [
        load_as(GPU, base, init_adapter=adapter, quantize=quantize, dtype="bf16", kernels=KERNELS)
        for quantize in ("fp8", "none")
    ]
    assert torch.equal(*(torch.cat(model.logprobs(BATCHES[0])) for model in models))
    assert "too small to gain from FP8" in said.text


def test_a_run_goes_on_with_the_limit_that_it_began_with(base, tmp_path, monkeypatch):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", BATCHES[0])
    config = {"model": base, "data": data, "quantize": "fp8", "dtype": "bf16", "kernels": KERNELS}
    config |= {"lr_scheduler": "constant", "max_steps": 2}
    with monkeypatch.context() as earlier:
        earlier.setattr("engine.weights.format_choice.FP8_MIN_SIZE", 0)
        whole = train_as(GPU, config | {"output_dir": tmp_path / "whole"})
        train_as(GPU, config | {"output_dir": tmp_path / "stopped", "max_steps": 1})
    resumed = train_as(GPU, config | {"output_dir": tmp_path / "stopped"})
    anew = train_as(GPU, config | {"output_dir": tmp_path / "anew"})
    assert resumed[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=1e-5)
    assert anew[-1]["loss"] != pytest.approx(whole[-1]["loss"], rel=1e-4)


def test_deltanets_gradients(tmp_path):
    # FP8 needs rows in multiples of 16, and each value head adds two.
    base = tiny.write_model(tmp_path / "base", **FUSED["qwen3.5"] | {"linear_num_value_heads": 8})
    adapter = trained_in_fp8(tiny.write_adapter(base, tmp_path / "adapter"), tmp_path / "fp8")
    assert_gradients_are_accurate(base, adapter, 1, {"recompute": 1})


def assert_gradients_are_accurate(base, adapter, ranks, settings):
    found = run_ranks(ranks, gradients, base, adapter, settings) if ranks > 1 else [gradients(base, adapter, settings)]
    ours = [ChainMap(*of_ranks) for of_ranks in zip(*found, strict=True)]
    plain = reference.load(base, adapter, "fp8", rounded=torch.bfloat16)
    exact = [reference.gradients(plain, rows)[1] for rows in BATCHES]
    for path, module in plain.named_modules():
        if path.endswith("base_layer"):
            module.register_forward_pre_hook(round_activations)
            module.register_forward_hook(round_gradient)
    theirs = [reference.gradients(plain, rows)[1] for rows in BATCHES]

    def summed_error(results, key):
        return sum(error(got[key], wanted[key]) for got, wanted in zip(results, exact, strict=True))

    for key in exact[0]:
        assert summed_error(ours, key) <= 2 * summed_error(theirs, key), key


def test_the_plan_has_the_weights_in_8_bits(base, monkeypatch):
    monkeypatch.setattr("engine.weights.format_choice.FP8_MIN_SIZE", 0)
    model, dense = (
        load_as(GPU, base, quantize=quantize, dtype="bf16", kernels=KERNELS) for quantize in ("fp8", "none")
    )
    held = sum(unit.frozen.nbytes for unit in model.decoder.units())
    assert held <= model.plan.ranks[0].memory.weights < min(1.05 * held, 0.6 * dense.plan.ranks[0].memory.weights)


def test_it_is_refused_on_older_gpus_and_on_the_generic_path(base, zoo):
    with pytest.raises(engine.InputError, match=r"8\.9 or newer, which rtx3090 lacks"):
        load_as(GpuProfile.named("rtx3090"), base, quantize="fp8")
    with pytest.raises(engine.InputError, match="fp8 needs the fused layers"):
        load_as(GpuProfile.named("rtx4090"), zoo("gpt2")[0], quantize="fp8")
