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


class KeyReader:
    """Experts that are stored one by one are read many at a time, since opening their file takes long."""

    def __init__(self, base: BaseWeights) -> None:
        self._base = base
        stacks = [name for name in base.renaming.converted if base.renaming.expert_keys(name)]
        self._batch_of = {key: batch for name in stacks for batch in base.batches_of_keys(name) for key in batch}
        self._waiting: dict[str, Tensor] = {}

    @property
    def keys(self) -> list[str]:
        """All, in the order that is fastest to read."""
        return [*(key for key in self._base.keys if key not in self._batch_of), *self._batch_of]

    def read(self, key: str, decoded_dtype: torch.dtype) -> Tensor:
        if key not in self._waiting:
            self._waiting = self._base.read_keys(self._batch_of.get(key, [key]), decoded_dtype)
        return self._waiting.pop(key)


class FrozenExperts:
    def __init__(self, base: BaseWeights, reader: KeyReader) -> None:
        self._base = base
        self._reader = reader
        # Its scales depend on the whole stack, whose parts are asked for one after the other.
        self._quantized = functools.lru_cache(1)(functools.partial(read_stack, base=base))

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
        is_one_of_many = len(part.shape) == 2
        if is_one_of_many and (store.format is DENSE or store.is_copied):
            yield self._reader.read(part.key, store.dtype)
        elif store.format is DENSE:
            yield from self._base.read(store.name)
        else:
            for expert in part.experts:
                matrix = store.matrix_of(self._quantized(store), TorchQuant(), expert)
                yield (matrix.T if store.spec.transposed else matrix)[part.rows]


def read_stack(store: StackStore, base: BaseWeights) -> dict[str, Tensor]:
    """The tensors that held it in training, on the host."""
    # It is quantized on a GPU if there is one, as in training: bitsandbytes' CPU code need not round alike.
    is_quantized_now = store.format is not DENSE and not store.is_copied
    device = "cuda" if is_quantized_now and torch.cuda.is_available() else "cpu"
    stored = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in store.fields.items()}
    store.read(base, stored)
    return {name: tensor.cpu() for name, tensor in stored.items()}
