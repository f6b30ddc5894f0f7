"""Every mode against one process of transformers + peft, with real processes and the real engines."""

import functools
import importlib

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.hardware.profile import DTYPES, GpuProfile
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.layouts import (
    BATCHES,
    SHORT_BATCHES,
    assert_same_run,
    changes,
    layouts,
    merged,
    reference_steps,
    train_steps,
)
from tests.support.ranks import run_ranks

# The Triton functions to watch: for each kernel's name, its module in engine.kernels and the functions' names.
TRITON_FUNCTIONS = {
    "lora": ("lora.matmuls", ["_project", "_output_grads", "_a_grad"]),
    "rope": ("rope", ["_rotate"]),
    "loss": ("loss", ["_log_softmax_at_target"]),
    "norm": ("norm", ["_normalize", "_normalize_backward"]),
    "glu": ("glu", ["_glu", "_glu_backward"]),
    "glu_lora": ("glu_lora", ["_glu_project", "_glu_grads"]),
    "quant": ("quant", ["_decode_nf4"]),
    "staging": ("lora.staging", ["_stage"]),
}


class HookedFunction:
    """Stands in for a Triton function, which is launched as `function[grid](...)`."""

    def __init__(self, function, before_launch):
        self.function = function
        self.before_launch = before_launch

    def __getitem__(self, grid):
        self.before_launch()
        return self.function[grid]


class KernelSpy:
    """Records which Triton kernels run. At each LoRA matmul it checks that the adapters are whole and in fp32."""

    def __init__(self, shapes):
        self.shapes = shapes
        self.follow(None)
        for kernel, (module_name, names) in TRITON_FUNCTIONS.items():
            module = importlib.import_module(f"engine.kernels.{module_name}")
            for name in names:
                hook = functools.partial(self.on_launch, kernel, name)
                setattr(module, name, HookedFunction(getattr(module, name), hook))

    def follow(self, model):
        """Start anew, with this model's adapters."""
        self.model = model
        self.launched = set()
        self.passes = set()

    def on_launch(self, kernel, name):
        self.launched.add(kernel)
        if name in ("_project", "_a_grad"):
            self.passes.add(name)
            for key, parameter in self.model.adapter_parameters().items():
                assert type(parameter.data) is torch.Tensor
                assert parameter.dtype == torch.float32
                assert parameter.shape == self.shapes[key]
                assert parameter.untyped_storage().nbytes() >= 4 * (parameter.storage_offset() + parameter.numel())


def frozen_bytes_held(model):
    """All the storage behind the frozen parameters, whichever engine has wrapped them."""
    tensors = []
    for unit in model.decoder.units():
        tensors += [
            getattr(unit.frozen, "_local_tensor", unit.frozen),
            getattr(unit.frozen, "ds_tensor", torch.empty(0)),
        ]
        if hasattr(unit, "_get_fsdp_state"):
            tensors += unit._get_fsdp_state()._fsdp_param_group.fsdp_params[0].all_gather_outputs
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def kernels_for(quantize, ranks):
    """The interpreter is slow, so on the CPU each mode runs it once: in NF4, which uses every kernel, on two ranks."""
    return "triton" if torch.cuda.is_available() or (quantize, ranks) == ("nf4", 2) else "torch"


def train_and_inspect(base, adapter, layout, output):
    spy = KernelSpy({name: tensor.shape for name, tensor in load_file(adapter / "adapter_model.safetensors").items()})
    results = {}
    for quantize in ("none", "nf4"):
        torch.manual_seed(join().rank)
        model = engine.load(
            base,
            init_adapter=adapter,
            dtype="fp32",
            kernels=kernels_for(quantize, join().size),
            quantize=quantize,
            micro_batch_tokens=7,
            **layout,
        )
        spy.follow(model)
        result = train_steps(model, SHORT_BATCHES)
        result |= {"launched": spy.launched, "passes": spy.passes, "frozen": frozen_bytes_held(model)}
        result |= {"layers": model.mode.layers, "has_head": model.decoder.is_last}
        model.save_adapter(output / quantize)
        results[quantize] = result
    return results


@functools.cache
def one_process(base, adapter, quantize):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize=quantize)
    sizes = {"layer": model.decoder.layers[0].layout.bytes, "embedding": model.decoder.units()[0].layout.bytes}
    return (
        reference_steps(reference.load(base, adapter, quantize), SHORT_BATCHES),
        sizes,
        frozen_bytes_held(model),
    )


def expected_kernels(quantize, has_head):
    # The activation runs fused with its adapters, as glu_lora.
    kernels = {"lora", "rope", "loss", "norm", "glu_lora", "quant", "staging"}
    if quantize == "none":
        kernels -= {"quant"}
    if not has_head:
        kernels -= {"loss"}
    return kernels


def stage_bytes(result, sizes):
    """The frozen weights of a pipeline's stage. The LM head is as large as the embedding."""
    total = len(result["layers"]) * sizes["layer"]
    if result["layers"].start == 0:
        total += sizes["embedding"]
    if result["has_head"]:
        total += sizes["embedding"]
    return total


@layouts()
def test_three_steps_equal_one_process(base, adapter, short_base, short_adapter, tmp_path, ranks, layout):
    if ranks == 2 and not torch.cuda.is_available():
        base = short_base
        adapter = short_adapter
    by_rank = run_ranks(ranks, train_and_inspect, base, adapter, layout, tmp_path)
    mode = layout["parallel"]
    for quantize in ("none", "nf4"):
        results = [each[quantize] for each in by_rank]
        expected, sizes, whole = one_process(base, adapter, quantize)
        assert_same_run(results, expected)
        saved = load_file(tmp_path / quantize / "adapter_model.safetensors")
        assert merged([saved, *(result["weights"][-1] for result in results)]).keys() == saved.keys()
        for result in results:
            if kernels_for(quantize, ranks) == "triton":
                assert result["launched"] == expected_kernels(quantize, result["has_head"])
                assert result["passes"] == {"_project", "_a_grad"}
            if mode == "pipeline":
                assert result["frozen"] <= stage_bytes(result, sizes) * 1.02
                assert len(result["layers"]) < 3
            else:
                shards = ranks if mode in ("fsdp", "zero3") else 1
                assert result["frozen"] == pytest.approx(whole / shards, rel=0.02)


LONG_BATCHES = [tiny.make_rows([190, 200, 185, 20], seed) for seed in range(2)]


def run_with_held_weights(base, adapter, layout):
    keys = {"dtype": "fp32", "quantize": "nf4", "micro_batch_tokens": 210, "recompute": "none"}
    model = engine.load(base, init_adapter=adapter, **keys, **layout)
    held = []
    for layer in model.decoder.layers:
        layer.register_forward_pre_hook(lambda layer, _: held.append(bool(layer.store.held)))
    return train_steps(model, LONG_BATCHES, max_grad_norm=0.1) | {"held": any(held)}


@pytest.mark.parametrize(
    "mode", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow), pytest.param("pipeline", marks=pytest.mark.slow)]
)
def test_weights_that_stay_decoded_between_passes_give_the_same_run(base, adapter, mode):
    results = run_ranks(2, run_with_held_weights, base, adapter, {"parallel": mode})
    assert any(result["held"] for result in results)
    assert_same_run(results, reference_steps(reference.load(base, adapter, "nf4"), LONG_BATCHES, max_grad_norm=0.1))


def run_in_16_bits(base, adapter, layout, dtypes):
    results = {}
    for dtype in dtypes:
        for quantize in ("none", "nf4"):
            model = engine.load(
                base, init_adapter=adapter, dtype=dtype, quantize=quantize, micro_batch_tokens=40, **layout
            )
            results[dtype, quantize] = train_steps(model)
    return results


@functools.cache
def alone_in_16_bits(base, adapter, dtypes):
    return run_in_16_bits(base, adapter, {}, dtypes)


@pytest.mark.gpu
@layouts()
def test_16_bits_err_at_most_twice_as_much_as_one_process(base, adapter, ranks, layout):
    dtypes = ("fp16", "bf16") if GpuProfile.detect(reference.DEVICE).bf16 else ("fp16",)
    by_rank = run_ranks(ranks, run_in_16_bits, base, adapter, layout, dtypes)
    for (dtype, quantize), alone in alone_in_16_bits(base, adapter, dtypes).items():
        exact = reference_steps(reference.load(base, adapter, quantize, rounded=DTYPES[dtype]), BATCHES)

        def update(end, exact=exact):
            return torch.cat([change.flatten() for change in changes(end, exact["start"]).values()])

        together = merged(each[dtype, quantize]["weights"][-1] for each in by_rank)
        error_together = reference.error(update(together), update(exact["end"]))
        error_alone = reference.error(update(alone["weights"][-1]), update(exact["end"]))
        assert error_together <= 2 * error_alone < 0.2
        assert by_rank[0][dtype, quantize]["losses"] == pytest.approx(exact["losses"], rel=0.01)
