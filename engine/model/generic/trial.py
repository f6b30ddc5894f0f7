"""Running one of transformers' models without its LM head, and a trial run that shows whether it can train that way."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, first_line, memory_shortage
from engine.layers.cache.passes import Past
from engine.model.definition import ModelDefinition
from engine.model.generic.spec import unsupported
from engine.weights.spec import ModelSpec
from engine.weights.store import Storage

# What the model gets as logits in the trial run. The first value shows their scale, and the last their soft cap.
_PROBE = (2.0**-10, -1.0, 8.0, 64.0, 2.0**20)
# Two rows that differ only in their last token.
_TRIAL_IDS = ((0, 1), (0, 2))
_TRIAL_VOCAB = 3
# Recurrent layers take another path for rows that fill a chunk.
_LONGER_ROW = 128
# In a causal model their first hidden states differ only by rounding: by less than this share of what the last ones do.
_LARGEST_LEAK = 0.02
# A model takes its cache under the name that it returns it by. That differs between versions and architectures.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_CACHE_TRIAL_IDS = ((2, 0, 1, 2, 2, 0), (1, 2, 2, 0, 1, 2))
# By how much a hidden state may differ with the cache, as a share of its size.
_CACHE_ROUNDING_IN_FP32 = 1e-3
_CACHE_ROUNDING_IN_16_BITS = 0.1


def up_to_head(
    model: Any, spec: ModelSpec, ids: Tensor, logits: Tensor | None = None, past: Past | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the LM head's input, and what the model makes of `logits` when it gets them as the head's output.

    With `past`, the rows continue from it, and it takes them in.
    """
    head = model.get_submodule(spec.head)
    head_output = ids.new_zeros(1, 1, len(head.weight), dtype=torch.float32) if logits is None else logits.clone()
    head_inputs = []

    def record_input(hidden: Tensor) -> Tensor:
        head_inputs.append(hidden)
        return head_output

    head.forward = record_input
    options: dict[str, Any] = {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}
    # Architectures disagree on whether a mask covers the cached tokens, and these rows need none.
    options |= past.cache if past and past.cache else {"attention_mask": torch.ones_like(ids)}
    output = model(input_ids=ids, use_cache=past is not None, return_dict=True, **options)
    if past and (cache := {name: values for name, values in output.items() if name in _CACHE_NAMES}):
        past.cache = cache
        past.length += ids.shape[1]
    return head_inputs.pop(), output.logits


@torch.no_grad()
def try_out(
    model: Any, definition: ModelDefinition, storage: Storage, device: torch.device
) -> tuple[float, float | None]:
    """Refuse a model that would train wrongly, and return the scale and the soft cap of its logits.

    It runs on random matrices, so before the real ones are read.
    """
    spec = definition.spec
    name = definition.source.name
    _use_random_weights(model, spec, storage, device)
    probe = torch.zeros(1, 1, definition.vocabulary.stored, dtype=torch.float32, device=device)
    probe[0, 0, : len(_PROBE)] = torch.tensor(_PROBE)
    targets = [module for module in definition.modules if module not in spec.embeddings]
    try:
        with _recording_calls(model, targets) as called:
            hidden, logits = up_to_head(model, spec, torch.tensor(_TRIAL_IDS, device=device), probe)
        longer_row = torch.arange(min(_LONGER_ROW, definition.max_length), device=device) % _TRIAL_VOCAB
        up_to_head(model, spec, longer_row[None], probe)
    except Exception as error:  # each architecture raises its own classes
        if memory_shortage(error):
            raise
        reason = f"its forward fails here ({type(error).__name__}: {first_line(error)})"
        if storage.dtype != torch.float32 and "dtype" in str(error):
            raise InputError(f"model {name} does not run in 16 bits: {reason}. Set dtype: fp32.") from None
        raise unsupported(name, reason) from None

    # In fp16, NaN may also be an overflow, which is dealt with once the real weights are loaded.
    has_read_placeholder = hidden.isnan().any() and storage.dtype != torch.float16
    if hidden.shape != (2, 2, spec.hidden) or has_read_placeholder:
        raise unsupported(name, "it does not use its embedding and its head as plain modules")
    first_difference, last_difference = (hidden[0] - hidden[1]).float().norm(dim=1)
    if first_difference > _LARGEST_LEAK * last_difference:
        raise unsupported(name, "its tokens see those after them")
    _check_all_called(spec, targets, called)
    return _find_scale_and_cap(name, probe.flatten(), logits.flatten().float())


@torch.no_grad()
def has_working_cache(model: Any, spec: ModelSpec, device: torch.device) -> bool:
    """Whether rows that continue from the model's own cache get what whole rows do. It must follow `try_out`."""
    ids = torch.tensor(_CACHE_TRIAL_IDS, device=device)
    past = Past()
    try:
        up_to_head(model, spec, ids[:, :-2], past=past)
        up_to_head(model, spec, ids[:, past.length : -1], past=past)
        cached = up_to_head(model, spec, ids[:, past.length :], past=past)[0][:, -1]
    except Exception as error:  # each architecture raises its own classes
        if memory_shortage(error):
            raise
        return False
    whole = up_to_head(model, spec, ids)[0][:, -1]
    share = _CACHE_ROUNDING_IN_FP32 if whole.dtype == torch.float32 else _CACHE_ROUNDING_IN_16_BITS
    return bool((cached - whole).float().norm() <= share * whole.float().norm())


def _use_random_weights(model: Any, spec: ModelSpec, storage: Storage, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    for matrix in storage.scratch.buffers.values():
        matrix.normal_(0, matrix.shape[1] ** -0.5, generator=generator)
    embedding = torch.randn(_TRIAL_VOCAB, spec.hidden, generator=generator, dtype=storage.dtype, device=device)
    model.get_submodule(spec.embedding).forward = lambda ids: embedding[ids]


@contextmanager
def _recording_calls(model: nn.Module, modules: Sequence[str]) -> Iterator[set[str]]:
    """Gives a set, which collects those of these modules that are called with an input that an adapter can read."""
    called: set[str] = set()

    def record(module: str, _: nn.Module, inputs: Any, output: Any) -> None:
        if inputs:
            called.add(module)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(model.get_submodule(module).register_forward_hook(functools.partial(record, module)))
        yield called


def _check_all_called(spec: ModelSpec, targets: Sequence[str], called: set[str]) -> None:
    for module in targets:
        # An expert that is a module of its own may just not have been picked by the router.
        if module not in called and not re.search(r"experts?\W", module):
            example = re.sub(rf"^{re.escape(spec.stack)}\.\d+\.", "", min(called, default=spec.head))
            raise InputError(
                f"lora_target_modules: the model never calls {module}, so an adapter there would not train. "
                f"Name only modules that it calls, such as {example}."
            )


def _find_scale_and_cap(name: str, probe: Tensor, logits: Tensor) -> tuple[float, float | None]:
    """`logits` is what the model has made of `probe`."""
    if logits.shape == probe.shape:
        scale = (logits[0] / probe[0]).item()
        cap = logits[len(_PROBE) - 1].item()
        if torch.allclose(logits, probe * scale):
            return scale, None
        if torch.allclose(logits, cap * torch.tanh(probe * scale / cap)):
            return scale, cap
    raise unsupported(name, "it does more to its logits than scale and cap them")
