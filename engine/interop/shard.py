"""FSDP for a PEFT model that the user built: frozen matrices are sharded, and whatever trains stays whole."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from engine.errors import InputError
from engine.model.generic.spec import find_stack
from engine.parallel.ranks import join

M = TypeVar("M", bound=nn.Module)


def shard(model: M) -> M:
    """In place, onto this rank's device. Adapters start as rank 0's, and each backward averages their gradients."""
    ranks = join()
    stack = _checked_stack(model)
    in_layers = {
        p for name, p in stack.named_parameters() if p.ndim > 1 and not p.requires_grad and "lora_" not in name
    }
    # The embedding and the LM head stay whole too: PEFT saves them if they have an adapter or have grown.
    whole = [parameter for parameter in model.parameters() if parameter not in in_layers]
    if ranks.size > 1:
        mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        # Their owner is the root, as PEFT and trainers call the modules above it without their hooks.
        root = next(module for module in model.modules() if any(child is stack for child in module.children()))
        for module in (*stack, root):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=set(whole))
    for tensor in (*(whole if ranks.size > 1 else model.parameters()), *model.buffers()):
        tensor.data = tensor.data.to(ranks.device)
    if ranks.size > 1:
        trained = [parameter for parameter in whole if parameter.requires_grad]
        average = _GradientAverager(trained)
        for parameter in trained:
            dist.broadcast(parameter.data, 0)
            parameter.register_post_accumulate_grad_hook(average.when_backward_ends)
    return model


def _checked_stack(model: Any) -> nn.ModuleList:
    if not hasattr(model, "peft_config") or (stack := find_stack(model)) is None:
        raise InputError(
            "engine.shard: this is not a PEFT model with a stack of layers. Pass the result of peft.get_peft_model."
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise InputError("engine.shard: the model is sharded already. Call it once, and without accelerate's FSDP.")
    if getattr(model, "is_quantized", False):
        raise InputError(
            'engine.shard: the base model is quantized. Load it in 16 bits, or use engine.load(quantize="nf4", '
            'parallel="fsdp").'
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("engine.shard: some weights are on the meta device. Load the model without a device_map.")
    return stack


class _GradientAverager:
    """Averaging what is averaged already changes nothing, so gradients may accumulate over several backwards."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self.is_due = False

    def when_backward_ends(self, _: torch.Tensor) -> None:
        self.is_due = True
        torch.autograd.Variable._execution_engine.queue_callback(self._run)

    def _run(self) -> None:
        if not self.is_due:
            return
        self.is_due = False
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        flat = torch.cat([gradient.flatten().float() for gradient in gradients])
        dist.all_reduce(flat.div_(dist.get_world_size()))
        for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
