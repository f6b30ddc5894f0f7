"""The tensors of a merged model. Each is made only when it is asked for, and in fp32 only a few rows at a time."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.adapters.lora import a_name, b_name
from engine.errors import InputError
from engine.export.result import Result
from engine.export.rounding import round_stochastically
from engine.kernels.fp8 import Fp8, decode_fp8
from engine.kernels.quant import Int8, Nf4, TorchQuant
from engine.weights.spec import LinearSpec
from engine.weights.store import ENCODERS, encoding_for

_VALUES_AT_A_TIME = 1 << 18


class Entry(NamedTuple):
    key: str
    values: int
    make: Callable[[], Tensor]


class MergedWeights:
    def __init__(self, result: Result, dtype: torch.dtype, convert_all: bool) -> None:
        """Without `convert_all`, tensors that the adapter leaves alone keep their own type."""
        definition = self.definition = result.definition
        assert definition.stored
        self.spec, self.adapter, self.checkpoint = definition.spec, definition.stored, result.open_weights()
        self.dtype, self.convert_all, self.trained_dtype = dtype, convert_all, result.dtype or dtype
        # An adapter on either of two tied tables makes them differ.
        self.tied = self.spec.tied and not set(self.spec.embeddings) & set(definition.modules)

    def entries(self) -> Iterator[Entry]:
        """Under the base's own keys, which other programs expect."""
        spec, checkpoint, keys = self.spec, self.checkpoint, self.checkpoint.renaming.keys
        tables, changed = [f"{table}.weight" for table in spec.embeddings], dict(self._changed_matrices())
        for table, name in zip(spec.embeddings[: 2 - self.tied], tables, strict=False):
            yield Entry(keys.get(name, name), spec.vocab * spec.hidden, functools.partial(self._table, table))
        yield from changed.values()
        # A matrix that is put together from several keys cannot be taken apart again, so it keeps its module's name.
        converted = checkpoint.renaming.converted
        used = {key for name in changed for key, _ in converted.get(name, ())}
        for name, parts in converted.items():
            if name not in changed and parts[0][0] in used:
                values = sum(math.prod(checkpoint.files[key].shapes[key]) for key, _ in parts)
                yield Entry(name, values, functools.partial(self._unchanged, checkpoint.read, name))
        used |= {key for name, key in keys.items() if name in tables or _weight_of(name) in changed}
        for key, file in checkpoint.files.items():
            if key not in used:
                yield Entry(key, math.prod(file.shapes[key]), functools.partial(self._unchanged, file.read, key))

    def _changed_matrices(self) -> Iterator[tuple[str, Entry]]:
        adapted = set(self.definition.modules)
        for layer, products in enumerate(self.spec.linears):
            for joined in products.values():
                for part, rows in joined.outputs.items():
                    module = f"{self.spec.layer_name(layer)}.{part}"
                    name = joined.parameter(module)
                    if module in adapted or self._encoding(name, joined) != "none":
                        make = functools.partial(self._matrix, module, joined, rows)
                        yield name, Entry(self.checkpoint.renaming.keys.get(name, name), rows * joined.inputs, make)

    def _encoding(self, name: str, joined: LinearSpec) -> str:
        if self.definition.already_quantized:
            return self.checkpoint.encoding(name)
        return encoding_for(self.definition.quantize, joined)

    def _unchanged(self, read: Callable[[str], Tensor], name: str) -> Tensor:
        tensor = read(name)
        return self._rounded(tensor, name) if self.convert_all and tensor.is_floating_point() else tensor

    def _matrix(self, module: str, joined: LinearSpec, rows: int) -> Tensor:
        name = joined.parameter(module)
        if (encoding := self._encoding(name, joined)) == "none":
            return joined.as_stored(self._updated(module, joined.as_matrix(self.checkpoint.read(name))))
        # The adapter has learned to correct the decoded weights, so those are its base.
        weight: Nf4 | Int8 | Fp8
        if self.definition.already_quantized:
            weight = self.checkpoint.read_quantized(name)
        else:
            # On a GPU if there is one, as in training: bitsandbytes' CPU code need not round alike.
            matrix = self.checkpoint.read(name).to("cuda" if torch.cuda.is_available() else "cpu", self.trained_dtype)
            encoded = ENCODERS[encoding](joined.as_matrix(matrix))
            parts: list[Any] = [part if part is None else part.cpu() for part in encoded]
            weight = type(encoded)(*parts)
        if isinstance(weight, Fp8):
            return self._updated(module, decode_fp8(weight))
        TorchQuant().decode(weight, decoded := torch.empty(rows, joined.inputs, dtype=self.trained_dtype))
        return joined.as_stored(self._updated(module, decoded))

    def _table(self, module: str) -> Tensor:
        trained = self.definition.vocabulary.trained
        owner = self.spec.embedding if self.spec.tied else module
        base = self.definition.table_reader(self.checkpoint, owner)()
        out = torch.zeros(self.spec.vocab, self.spec.hidden, dtype=self.dtype)
        self._updated(module, base, out[: len(base)])
        if not trained:
            return out
        stored = self.definition.stored
        assert stored
        # Read in place if possible, since they may be the whole matrix.
        values = stored.read_rows(owner) if stored.trained_rows() == trained else None
        if values is None:
            values = self.definition.first_rows(owner, base)
        step = max(_VALUES_AT_A_TIME // self.spec.hidden, 1)
        generator = _generator(owner)
        for ids, exact in zip(torch.tensor(trained).split(step), values.split(step), strict=True):
            out[ids] = self._rounded(exact.float(), module, generator)
        return out

    def _updated(self, module: str, base: Tensor, out: Tensor | None = None) -> Tensor:
        out = torch.empty(base.shape, dtype=self.dtype) if out is None else out
        step = max(_VALUES_AT_A_TIME // base.shape[1], 1)
        runs = zip(base.split(step), out.split(step), strict=True)
        is_embedding = module == self.spec.embedding
        if a_name(module, is_embedding) not in self.adapter:
            for rows, its_out in runs:
                its_out.copy_(self._rounded(rows, module))
            return out
        a, b = (self.adapter.read(name(module, is_embedding)).float() for name in (a_name, b_name))
        left, right = (a.T, b.T) if is_embedding else (b, a)
        generator = _generator(module)
        for (rows, its_out), its_left in zip(runs, left.split(step), strict=True):
            its_out.copy_(self._rounded(rows + its_left @ right * self.definition.lora.scale, module, generator))
        return out

    def _rounded(self, exact: Tensor, name: str, generator: torch.Generator | None = None) -> Tensor:
        rounded = round_stochastically(exact, self.dtype, generator) if generator else exact.to(self.dtype)
        if self.dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            raise InputError(f"--dtype: {name} has values that are too large for fp16. Use bf16 or fp32.")
        return rounded


def _generator(module: str) -> torch.Generator:
    """So that the same merge gives the same bytes."""
    return torch.Generator().manual_seed(zlib.crc32(module.encode()))


def _weight_of(name: str) -> str:
    """A quantized weight comes with further keys."""
    return re.sub(r"\.(SCB|weight_format|weight\..+)$", ".weight", name)
