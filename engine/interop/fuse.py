"""Our kernels inside a PEFT model that the user built. Only the forward of its own modules is replaced."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from engine.config.schema import check_value
from engine.errors import InputError
from engine.families.family import NormClass
from engine.families.registry import FAMILIES
from engine.hardware.profile import DTYPES, GpuProfile
from engine.kernels import Kernels, functions, select_kernels
from engine.kernels.dropout import Dropout
from engine.kernels.selftest.results import CannotTest, failed_kernels

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

_LORA_CLASSES = ("Linear", "Linear4bit", "Linear8bitLt")
_NORM_CLASSES = {norm.name: norm for family in FAMILIES.values() for norm in family.norm_classes}
_MLP_CLASSES = {name for family in FAMILIES.values() for name in family.mlp_classes}
# transformers' classes for the activations that the GLU kernel has, and whether each is GELU.
_IS_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "NewGELUActivation": True}


def fuse(model: M, kernels: str = "auto") -> M:
    """Run LoRA, norms, gated MLPs and the loss on our kernels, in place. Parameters and their names stay."""
    setting = check_value("kernels", kernels)
    modules: list[Any] = list(model.modules())
    layers: list[Any] = [
        each for each in modules if isinstance(each, LoraLayer) and type(each).__name__ in _LORA_CLASSES
    ]
    plain = [(layer, name) for layer in layers for name in layer.lora_A if _is_plain(layer, name)]
    if not plain:
        raise InputError(
            "engine.fuse: the model has no plain LoRA adapter on a linear layer. "
            "Pass the result of peft.get_peft_model with a LoraConfig, without use_dora or lora_bias."
        )
    for layer, name in plain:
        _replace_forward(layer, _lora, setting)
        _replace_forward(layer.lora_A[name], _lora_a, setting)
        _replace_forward(layer.lora_B[name], _lora_b, setting)
        layer.lora_A[name].is_fused = True
    for module in modules:
        kind = type(module)
        if not kind.__module__.startswith("transformers."):
            continue
        if kind.__name__ in _NORM_CLASSES:
            _replace_forward(module, functools.partial(_norm, _NORM_CLASSES[kind.__name__]), setting)
        elif kind.__name__ in _MLP_CLASSES and type(getattr(module, "act_fn", None)).__name__ in _IS_GELU:
            _replace_forward(module, _mlp, setting)
        elif kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) and module.loss_function is ForCausalLMLoss:
            module.loss_function = functools.partial(_loss, setting)
    return model


def _is_plain(layer: Any, name: str) -> bool:
    return name not in layer.lora_variant and layer.lora_B[name].bias is None


def _replace_forward(module: Any, forward: Callable[..., Tensor], setting: str) -> None:
    # accelerate's hook for a model that is spread over GPUs calls `_old_forward`.
    attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    setattr(module, attribute, functools.partial(forward, module, setting))


@functools.cache
def _kernels_for(setting: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Chosen at the first call, since a trainer may move the model after it is fused."""
    if dtype not in DTYPES.values() or device.type not in ("cpu", "cuda"):
        raise InputError(f"engine.fuse: the model runs in {dtype} on {device}. Use 16 or 32 bits, on CUDA or the CPU.")
    gpu = GpuProfile.detect(device)
    if gpu.capability and setting == "auto":
        with suppress(CannotTest):
            if failed := failed_kernels(gpu.triton_kernels & {"lora", "norm", "glu", "loss"}, gpu, device, dtype):
                log.warning("The self-test of %s failed. They fall back to PyTorch.", ", ".join(failed))
                gpu = replace(gpu, triton_kernels=gpu.triton_kernels - set(failed))
    return select_kernels(setting, gpu, dtype)


def _lora(layer: Any, setting: str, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """A and B are reached through their own modules' calls, the only time that FSDP and ZeRO-3 have them whole."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    all_fused = all(hasattr(layer.lora_A[name], "is_fused") for name in names)
    if arguments or options or layer.disable_adapters or layer.merged or not all_fused or not x.numel():
        return type(layer).forward(layer, x, *arguments, **options)
    y = layer.base_layer(x)
    if torch.is_autocast_enabled(x.device.type):
        y = y.to(torch.get_autocast_dtype(x.device.type))
    for name in names:
        dropout = layer.lora_dropout[name]
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        y = layer.lora_B[name](layer.lora_A[name](x.to(y.dtype), scale=layer.scaling[name], rate=rate), onto=y)
    return y


def _lora_a(module: Any, setting: str, x: Tensor, scale: float | None = None, rate: float = 0.0) -> Tensor:
    if scale is None:
        return type(module).forward(module, x)
    # The keys come from torch's generator, which activation checkpointing replays.
    keys = torch.randint(2**31 - 1, (x.shape[:-1].numel(),), dtype=torch.int32, device=x.device) if rate else None
    with torch.cuda.device_of(x):
        dropout = None if keys is None else Dropout(rate, keys, 0)
        return functions.project(x, module.weight, scale, dropout, _kernels_for(setting, x.device, x.dtype))


def _lora_b(module: Any, setting: str, xa: Tensor, onto: Tensor | None = None) -> Tensor:
    if onto is None:
        return type(module).forward(module, xa)
    return functions.add_update(xa.to(onto.dtype), module.weight, onto, _kernels_for(setting, xa.device, onto.dtype))


def _norm(kind: NormClass, module: Any, setting: str, x: Tensor) -> Tensor:
    if not hasattr(module, "weight") or module.weight.requires_grad or not x.numel():
        return type(module).forward(module, x)
    weight = module.weight.float() + 1 if kind.adds_one else module.weight
    # Its name differs between classes, and between versions of transformers.
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    dtype = x.dtype if kind.keeps_input_dtype else torch.promote_types(x.dtype, module.weight.dtype)
    with torch.cuda.device_of(x):
        return functions.rms_norm(x, weight, eps, dtype, _kernels_for(setting, x.device, x.dtype))


def _mlp(module: Any, setting: str, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    gelu = _IS_GELU[type(module.act_fn).__name__]
    with torch.cuda.device_of(gate):
        hidden = functions.glu(gate, up.to(gate), gelu, _kernels_for(setting, gate.device, gate.dtype))
    return module.down_proj(hidden)


def _loss(
    setting: str,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Replaces transformers' `ForCausalLMLoss`, and takes the same arguments."""
    targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    targets = targets.to(logits.device).flatten()
    is_trained = targets != ignore_index
    targets = targets.where(is_trained, 0)
    torch._assert_async(((targets >= 0) & (targets < vocab_size)).all(), "a label is beyond the vocabulary")
    with torch.cuda.device_of(logits):
        logprobs = functions.target_logprobs(logits, targets, _kernels_for(setting, logits.device, logits.dtype))
    count = is_trained.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(logits.device)
    return -logprobs.where(is_trained, 0).sum() / count
