"""A base's experts with the values that they had in training, under the keys that its files have for them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.quant import TorchQuant
from engine.weights.base import BaseWeights
from engine.weights.formats import DENSE
from engine.weights.stack import StackStore


class StackPart(NamedTuple):
    """What one key holds of a stack. It may be the whole."""

    key: str
    shape: tuple[int, ...]
    experts: range
    rows: slice  # of each expert's matrix, as it is stored


class FrozenExperts:
    def __init__(self, base: BaseWeights, already_quantized: bool) -> None:
        self._base = base
        self._already_quantized = already_quantized
        # Its scales depend on the whole stack, whose parts are asked for one after the other.
        self._quantized = functools.lru_cache(1)(self._quantize)

    def parts(self, store: StackStore) -> Iterator[StackPart]:
        experts, rows, columns = store.spec.stored_shape
        expert_keys = self._base.renaming.expert_keys(store.name)
        if expert_keys is None:
            key = self._base.renaming.keys.get(store.name, store.name)
            yield StackPart(key, store.spec.stored_shape, range(experts), slice(0, rows))
            return
        for expert, keys in enumerate(expert_keys):
            step = rows // len(keys)
            for start, key in zip(range(0, rows, step), keys, strict=True):
                yield StackPart(key, (step, columns), range(expert, expert + 1), slice(start, start + step))

    def matrices(self, store: StackStore, part: StackPart) -> Iterator[Tensor]:
        """The part's rows of each of its experts. What was quantized is decoded to the type of the training."""
        base = self._base
        if store.format is DENSE:
            stored = base.read_keys([part.key])[part.key] if part.key in base.files else base.read(store.name)
            yield from stored.reshape(len(part.experts), *part.shape[-2:])
        elif self._already_quantized:
            yield from base.quantized.decode_each(part.key, store.dtype)
        else:
            rows = store.spec.stored_shape[1]
            for expert in part.experts:
                decoded = torch.empty(part.shape[-2:], dtype=store.dtype)
                store.format.decode(self._quantized(store), decoded, TorchQuant(), expert * rows + part.rows.start)
                yield decoded

    def _quantize(self, store: StackStore) -> dict[str, Tensor]:
        # On a GPU if there is one, as in training: bitsandbytes' CPU code need not round alike.
        device = "cuda" if torch.cuda.is_available() else "cpu"
        stored = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in store.fields.items()}
        store.read(self._base, stored)
        return {name: tensor.cpu() for name, tensor in stored.items()}
