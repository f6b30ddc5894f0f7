"""transformers' model for `generate`, on a base that transformers cannot load as it was trained.

transformers does not quantize stacked experts. It decodes FP8 and MXFP4 checkpoints whole, or runs them with kernels
from the Hub. So its modules are filled here, and the experts stay quantized: each is decoded when a token needs it.
"""

import re
from typing import Any

import accelerate
import torch
import transformers
from accelerate.utils import get_balanced_memory
from torch import Tensor, nn

from engine.errors import InputError
from engine.export.frozen_experts import read_stack
from engine.export.merged_weights import MergedWeights
from engine.export.result import TrainedAdapter
from engine.kernels.quant import TorchQuant
from engine.model.definition import ModelDefinition
from engine.model.generic.layer import set_tensor
from engine.weights.prequantized.config import ONLY_IN_CHECKPOINTS
from engine.weights.renaming import Renaming
from engine.weights.skeleton import build_skeleton
from engine.weights.stack import StackStore

# The rest is for the activations, the cache of keys and values, and quantizing a stack.
_SHARE_OF_A_GPU = 0.85


def needs_own_loading(definition: ModelDefinition) -> bool:
    return definition.quantize in ONLY_IN_CHECKPOINTS or (definition.quantize != "none" and definition.spec.has_experts)


def load_with_adapter(result: TrainedAdapter, dtype: torch.dtype) -> Any:
    """Adapters on the embedding, the LM head and the routers are merged, and the others run beside their weights."""
    spec = result.definition.spec
    in_layers = spec.modules().keys() - spec.embeddings
    linear_modules = [module for module in result.definition.modules if module in in_layers]
    weights = MergedWeights(result, dtype, convert_all=False, unmerged=linear_modules)
    model = build_skeleton(weights.config(), dtype)
    # It indexes a stack with one expert's number at a time.
    model.set_experts_implementation("eager")
    model.generation_config = transformers.GenerationConfig.from_dict(result.generation_config())

    for module in linear_modules:
        _add_adapter(model.get_submodule(module), module, weights)
    stacks = {name: _DecodedStack(weights.stack_store(name), weights) for name in spec.all_stacks}
    for name, stack in stacks.items():
        owner, _, leaf = name.rpartition(".")
        delattr(model.get_submodule(owner), leaf)
        model.get_submodule(owner).add_module(leaf, stack)

    device_map = _device_map(model)
    for name, stack in stacks.items():
        for field, tensor in read_stack(stack.store, weights.base).items():
            setattr(stack, field, tensor.to(_device_of(name, device_map)))
    _read_other_tensors(model, weights, device_map)
    # With this main device, layers that are on the host run there, and are not copied to a GPU for each token.
    return accelerate.dispatch_model(model, device_map, main_device="cpu", skip_keys=model._skip_keys_device_placement)


class _Update(nn.Module):
    """An adapter's A and B."""

    a: Tensor
    b: Tensor

    def __init__(self, target: str, weights: MergedWeights) -> None:
        super().__init__()
        self.scale = weights.definition.lora.scale_of(target)
        a, b = weights.read_adapter(target)
        self.register_buffer("a", a, persistent=False)
        self.register_buffer("b", b, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.a.T @ self.b.T * self.scale

    def of_expert(self, expert: int, experts: int) -> Tensor:
        return self.b[:, expert::experts] @ self.a.chunk(experts)[expert] * self.scale


class _DecodedStack(nn.Module):
    """It takes the place of a parameter that stacks experts."""

    def __init__(self, store: StackStore, weights: MergedWeights) -> None:
        super().__init__()
        self.store = store
        self.dtype = weights.dtype
        self.update = _Update(store.name, weights) if store.name in weights.definition.modules else None
        for field, (shape, dtype) in store.fields.items():
            self.register_buffer(field, torch.empty(shape, dtype=dtype, device="meta"), persistent=False)

    def __getitem__(self, index: Tensor | int) -> Tensor:
        spec = self.store.spec
        expert = int(index)
        matrix = self.store.matrix_of(dict(self.named_buffers(recurse=False)), TorchQuant(), expert)
        if self.update:
            matrix = matrix + self.update.of_expert(expert, spec.experts)
        return (matrix.T if spec.transposed else matrix).to(self.dtype)


def _add_adapter(module: nn.Module, name: str, weights: MergedWeights) -> None:
    module.add_module("update", _Update(name, weights))
    module.register_forward_hook(_with_update)


def _with_update(module: Any, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    return (y + module.update(inputs[0])).to(y.dtype)


def _device_map(model: Any) -> dict[str, Any]:
    """The device of each module. Whole layers go to the GPUs, and those that do not fit stay on the host."""
    gpus = range(torch.cuda.device_count())
    if not gpus:
        return {"": "cpu"}
    memory: dict[Any, Any] = {gpu: int(_SHARE_OF_A_GPU * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
    memory["cpu"] = 1 << 60  # so that nothing is left to the disk
    options = {"no_split_module_classes": list(model._no_split_modules or ())}
    return accelerate.infer_auto_device_map(model, get_balanced_memory(model, memory, **options), **options)


def _device_of(name: str, device_map: dict[str, Any]) -> Any:
    return next(device for module, device in device_map.items() if not module or f"{name}.".startswith(f"{module}."))


def _read_other_tensors(model: Any, weights: MergedWeights, device_map: dict[str, Any]) -> None:
    tensors = {tensor.key: tensor for tensor in weights.tensors()}
    renaming = Renaming(model, tensors)
    in_fp32 = list(model._keep_in_fp32_modules_strict or ())
    if weights.dtype == torch.float16:
        in_fp32 += model._keep_in_fp32_modules or ()
    for name, empty in model.state_dict().items():
        values = None
        if name in renaming.keys:
            values = tensors[renaming.keys[name]].make()
        elif name in renaming:
            values = renaming.convert(name, lambda key: tensors[key].make())
        if values is None:
            continue  # it may be tied to another, or be a buffer that is computed
        stays_fp32 = empty.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32)
        dtype = torch.float32 if stays_fp32 else empty.dtype
        set_tensor(model, name, values.to(_device_of(name, device_map), dtype, copy=True))
    model.tie_weights()
    if missing := next((name for name, tensor in model.state_dict().items() if tensor.is_meta), None):
        raise InputError(f"{weights.base.folder}: the weights lack {missing}. Copy or download the whole model again.")
