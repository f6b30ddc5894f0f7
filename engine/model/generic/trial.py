"""Running one of transformers' models without its head, and a trial run that shows whether that trains it rightly."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, first_line, memory_shortage
from engine.model.definition import ModelDefinition
from engine.model.generic.spec import unsupported
from engine.weights.spec import ModelSpec
from engine.weights.store import Scratch

_PROBE = (2.0**-10, -1.0, 8.0, 64.0, 2.0**20)


def up_to_head(model: Any, spec: ModelSpec, ids: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The head's input, and what the model makes of `logits`, which it gets in place of the head's output."""
    head, seen = model.get_submodule(spec.head), []
    stand_in = ids.new_zeros(1, 1, len(head.weight), dtype=torch.float32) if logits is None else logits.clone()

    def take(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return stand_in

    head.forward = take
    routers = {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True, **routers)
    return seen.pop(), output.logits


@torch.no_grad()
def try_out(model: Any, definition: ModelDefinition, scratch: Scratch) -> tuple[float, float | None]:
    """On random matrices, so before the real ones are read. Returns the scale and the cap of the logits."""
    spec, name, device, called = definition.spec, definition.source.name, scratch.device, set[str]()
    generator = torch.Generator(device).manual_seed(0)
    for matrix in scratch.buffers.values():
        matrix.normal_(0, matrix.shape[1] ** -0.5, generator=generator)
    table = torch.randn(3, spec.hidden, generator=generator, dtype=scratch.dtype, device=device)
    model.get_submodule(spec.embedding).forward = lambda ids: table[ids]
    probe = torch.zeros(1, 1, definition.vocabulary.stored, dtype=torch.float32, device=device)
    probe[0, 0, : len(_PROBE)] = torch.tensor(_PROBE)
    inner = [module for module in definition.modules if module not in spec.embeddings]
    hooks = [model.get_submodule(each).register_forward_hook(functools.partial(_note, called, each)) for each in inner]
    try:
        hidden, logits = up_to_head(model, spec, torch.tensor([[0, 1], [0, 2]], device=device), probe)
    except Exception as error:  # each architecture raises what it likes
        if memory_shortage(error):
            raise
        raise unsupported(name, f"its forward fails here ({type(error).__name__}: {first_line(error)})") from None
    for hook in hooks:
        hook.remove()
    # In fp16, NaN may also be an overflow, which is dealt with once the weights are there.
    if hidden.shape != (2, 2, spec.hidden) or (hidden.isnan().any() and scratch.dtype != torch.float16):
        raise unsupported(name, "it does not use its embedding and its head as plain modules")
    first, second = (hidden[0] - hidden[1]).float().norm(dim=1)
    if first > 0.02 * second:
        raise unsupported(name, "its tokens see those after them")
    # An expert that is a module of its own may just not have been picked.
    if idle := [module for module in inner if module not in called and not re.search(r"experts?\W", module)]:
        raise InputError(
            f"lora_target_modules: the model never calls {idle[0]}, so an adapter there would not train. "
            f"Name only modules that it calls, such as {_within_layer(spec, min(called, default=spec.head))}."
        )
    return _fit_logits(name, probe.flatten(), logits.flatten().float())


def _fit_logits(name: str, probe: Tensor, found: Tensor) -> tuple[float, float | None]:
    if found.shape == probe.shape:
        scale, cap = (found[0] / probe[0]).item(), found[len(_PROBE) - 1].item()
        if torch.allclose(found, probe * scale):
            return scale, None
        if torch.allclose(found, cap * torch.tanh(probe * scale / cap)):
            return scale, cap
    raise unsupported(name, "it does more to its logits than scale and cap them")


def _within_layer(spec: ModelSpec, module: str) -> str:
    return re.sub(rf"^{re.escape(spec.stack)}\.\d+\.", "", module)


def _note(called: set[str], module: str, _: nn.Module, inputs: Any, output: Any) -> None:
    if inputs:
        called.add(module)
