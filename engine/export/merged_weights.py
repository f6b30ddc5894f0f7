"""The tensors of a merged model. Each is made only when it is asked for, and in fp32 only a few rows at a time."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.adapters.lora import a_name, b_name
from engine.errors import InputError
from engine.export.result import TrainedAdapter
from engine.export.rounding import round_stochastically
from engine.kernels.quant import TorchQuant
from engine.weights.formats import DENSE, StorageFormat, format_in_files, format_when_quantizing, tensors_of
from engine.weights.spec import LinearSpec
from engine.weights.table import table_rows

_VALUES_AT_A_TIME = 1 << 18


class LazyTensor(NamedTuple):
    key: str
    numel: int
    make: Callable[[], Tensor]


class MergedWeights:
    def __init__(self, result: TrainedAdapter, dtype: torch.dtype, convert_all: bool) -> None:
        """Without `convert_all`, tensors that the adapter leaves alone keep their own dtype."""
        self.definition = result.definition
        self.spec = result.definition.spec
        self.adapter = result.adapter
        self.base = result.open_weights()
        self.dtype = dtype
        self.convert_all = convert_all
        self.training_dtype = result.dtype or dtype
        # An adapter on the embedding or on the LM head makes the two differ.
        self.tied = self.spec.tied and not set(self.spec.embeddings) & set(self.definition.modules)

    def tensors(self) -> Iterator[LazyTensor]:
        """Under the base's own keys, which other programs expect."""
        spec = self.spec
        modules = [spec.embedding] if self.tied else spec.embeddings
        for module in modules:
            make = functools.partial(self._merge_embedding, module)
            yield LazyTensor(self._key(f"{module}.weight"), spec.vocab * spec.hidden, make)
        changed = dict(self._layer_matrices())
        changed |= {name: tensor for name, tensor in self._other_quantized_matrices() if name not in changed}
        if spec.table_grows:
            name = spec.table_weight
            changed[name] = LazyTensor(self._key(name), spec.vocab * self.base.shape(name)[1], self._grown_table)
        yield from changed.values()
        yield from self._unchanged_tensors(replaced={*changed, *(f"{module}.weight" for module in spec.embeddings)})

    def _layer_matrices(self) -> Iterator[tuple[str, LazyTensor]]:
        """Those that have an adapter or were quantized in training, with their parameters' names."""
        adapted = set(self.definition.modules)
        for layer, linears in enumerate(self.spec.linears):
            for linear in linears.values():
                for name_in_layer, rows in linear.outputs.items():
                    module = self.spec.prefix(layer, linear) + name_in_layer
                    name = linear.parameter(module)
                    if module in adapted or self._format(name, linear) is not DENSE:
                        make = functools.partial(self._merge_matrix, module, linear, rows)
                        yield name, LazyTensor(self._key(name), rows * linear.inputs, make)

    def _other_quantized_matrices(self) -> Iterator[tuple[str, LazyTensor]]:
        """A checkpoint may have quantized more, such as a vision tower, and the merged model has no quantization."""
        for name, key in self.base.renaming.keys.items():
            if name.endswith(".weight") and self.base.encoding(name) != "none":
                yield name, LazyTensor(key, math.prod(self.base.shape(name)), functools.partial(self._decode, name))

    def _unchanged_tensors(self, replaced: set[str]) -> Iterator[LazyTensor]:
        """All that the base has beside the parameters named in `replaced`."""
        renaming = self.base.renaming
        used_keys = {source.key for name in replaced for source in renaming.converted.get(name, ())}
        # Converting keys to parameters cannot be undone. So once a key is used, all its parameters are written.
        for name, sources in renaming.converted.items():
            if name not in replaced and sources[0].key in used_keys:
                numel = sum(math.prod(self.base.files[source.key].shapes[source.key]) for source in sources)
                yield LazyTensor(name, numel, functools.partial(self._copy, self.base.read, name))
        used_keys |= {key for name, key in renaming.keys.items() if _without_quantization_suffix(name) in replaced}
        for key, file in self.base.files.items():
            if key not in used_keys:
                yield LazyTensor(key, math.prod(file.shapes[key]), functools.partial(self._copy, file.read, key))

    def _key(self, name: str) -> str:
        """The base's key for a parameter. One that has no key of its own there keeps its name."""
        return self.base.renaming.keys.get(name, name)

    def _format(self, name: str, linear: LinearSpec) -> StorageFormat:
        if self.definition.already_quantized:
            return format_in_files(self.base, name, linear)
        return format_when_quantizing(self.definition.quantize, name, linear)

    def _copy(self, read: Callable[[str], Tensor], name: str) -> Tensor:
        tensor = read(name)
        return self._round(tensor, name) if self.convert_all and tensor.is_floating_point() else tensor

    def _decode(self, name: str) -> Tensor:
        decoded = torch.empty(self.base.shape(name), dtype=self.dtype)
        TorchQuant().decode(self.base.read_quantized(name), decoded)
        return decoded

    def _merge_matrix(self, module: str, linear: LinearSpec, rows: int) -> Tensor:
        return linear.as_stored(self._add_update(module, self._matrix_as_in_training(module, linear, rows)))

    def _matrix_as_in_training(self, module: str, linear: LinearSpec, rows: int) -> Tensor:
        """A quantized matrix is decoded, since the decoded weights are what the adapter has learned to correct."""
        name = linear.parameter(module)
        storage_format = self._format(name, linear)
        if storage_format is DENSE:
            return linear.as_matrix(self.base.read(name))
        if self.definition.already_quantized:
            stored = tensors_of(self.base.read_quantized(name))
        else:
            # On a GPU if there is one, as in training: bitsandbytes' CPU code need not round alike.
            matrix = self.base.read(name).to("cuda" if torch.cuda.is_available() else "cpu", self.training_dtype)
            stored = {part: values.cpu() for part, values in storage_format.encode(linear.as_matrix(matrix)).items()}
        # Training has rounded them to its own type, unless its matmuls read the stored values themselves.
        dtype = self.training_dtype if storage_format.needs_decoding else torch.float32
        decoded = torch.empty(rows, linear.inputs, dtype=dtype)
        storage_format.decode(stored, decoded, TorchQuant())
        return decoded

    def _merge_embedding(self, module: str) -> Tensor:
        """The embedding or the LM head, with its adapter or its trained rows."""
        owner = self.spec.embedding if self.spec.tied else module
        frozen = self.definition.embedding_reader(self.base, owner)()
        out = torch.zeros(self.spec.vocab, self.spec.hidden, dtype=self.dtype)
        self._add_update(module, frozen, out[: len(frozen)])
        trained = self.definition.vocabulary.trained
        if not trained:
            return out
        # They may be the whole matrix, so they are read in place if the file has exactly these rows.
        values = self.adapter.read_rows(owner) if self.adapter.trained_rows() == trained else None
        if values is None:
            values = self.definition.first_rows(owner, frozen)
        step = _rows_at_a_time(out)
        generator = _seeded_generator(owner)
        for ids, rows in zip(torch.tensor(trained).split(step), values.split(step), strict=True):
            out[ids] = self._round(rows.float(), module, generator)
        return out

    def _grown_table(self) -> Tensor:
        """With the rows that the added tokens had in training."""
        name = self.spec.table_weight
        out = torch.empty(self.spec.vocab, self.base.shape(name)[1], dtype=self.dtype)
        for start, rows in table_rows(self.base, name, self.spec.vocab):
            out[start : start + len(rows)] = self._round(rows, name)
        return out

    def _add_update(self, module: str, frozen: Tensor, out: Tensor | None = None) -> Tensor:
        """`frozen` plus the update of the module's adapter, if it has one, in the merged model's dtype."""
        if out is None:
            out = torch.empty(frozen.shape, dtype=self.dtype)
        step = _rows_at_a_time(frozen)
        chunks = zip(frozen.split(step), out.split(step), strict=True)
        is_embedding = module == self.spec.embedding
        if a_name(module, is_embedding) not in self.adapter:
            for rows, out_rows in chunks:
                out_rows.copy_(self._round(rows, module))
            return out
        a = self.adapter.read(a_name(module, is_embedding)).float()
        b = self.adapter.read(b_name(module, is_embedding)).float()
        # The update is BA, and its transpose for an embedding, whose weight has a row for each input.
        left = a.T if is_embedding else b
        right = b.T if is_embedding else a
        generator = _seeded_generator(module)
        for (rows, out_rows), left_rows in zip(chunks, left.split(step), strict=True):
            update = left_rows @ right * self.definition.lora.scale_of(module)
            out_rows.copy_(self._round(rows + update, module, generator))
        return out

    def _round(self, exact: Tensor, name: str, generator: torch.Generator | None = None) -> Tensor:
        """Stochastically with a `generator`, and otherwise to the nearest value."""
        rounded = round_stochastically(exact, self.dtype, generator) if generator else exact.to(self.dtype)
        if self.dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            raise InputError(f"--dtype: {name} has values that are too large for fp16. Use bf16 or fp32.")
        return rounded


def _rows_at_a_time(matrix: Tensor) -> int:
    return max(_VALUES_AT_A_TIME // matrix.shape[1], 1)


def _seeded_generator(module: str) -> torch.Generator:
    """The seed is fixed, so that the same merge gives the same bytes."""
    return torch.Generator().manual_seed(zlib.crc32(module.encode()))


def _without_quantization_suffix(name: str) -> str:
    """bitsandbytes stores a quantized weight's scales and settings under further keys. This gives the weight's."""
    return re.sub(r"\.(SCB|weight_format|weight\..+)$", ".weight", name)
