"""The tensors of a merged model. Each is made only when it is asked for, and in fp32 only a few rows at a time."""

import copy
import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.adapters.lora import a_name, b_name
from engine.errors import InputError
from engine.export.frozen_experts import FrozenExperts, KeyReader, StackPart
from engine.export.result import TrainedAdapter
from engine.export.rounding import round_stochastically
from engine.kernels.quant import TorchQuant
from engine.model.layer_context import format_of
from engine.weights.formats import DENSE
from engine.weights.spec import LinearSpec
from engine.weights.stack import StackStore
from engine.weights.table import table_rows

_VALUES_AT_A_TIME = 1 << 18


class LazyTensor(NamedTuple):
    key: str
    numel: int
    make: Callable[[], Tensor]


class _Update(NamedTuple):
    """It is `left @ right`, times the adapter's scale."""

    left: Tensor
    right: Tensor


class MergedWeights:
    def __init__(
        self, result: TrainedAdapter, dtype: torch.dtype, convert_all: bool, unmerged: Collection[str] = ()
    ) -> None:
        """Without `convert_all`, tensors that the adapter leaves alone keep their own dtype.

        The adapters of the modules in `unmerged` are left out.
        """
        self.definition = result.definition
        self.spec = result.definition.spec
        self.adapter = result.adapter
        self.base = result.open_weights()
        self.dtype = dtype
        self.convert_all = convert_all
        self.targets = set(self.definition.modules) - set(unmerged)
        self.training_dtype = result.dtype or dtype
        # An adapter on the embedding or on the LM head makes the two differ.
        self.tied = self.spec.tied and not set(self.spec.embeddings) & set(self.definition.modules)
        self._format = format_of(self.definition, self.base)
        self._reader = KeyReader(self.base)
        self._experts = FrozenExperts(self.base, self._reader)
        self._adapter_of_stack = functools.lru_cache(1)(self.read_adapter)

    def tensors(self) -> Iterator[LazyTensor]:
        """Under the base's own keys, which other programs expect."""
        spec = self.spec
        modules = [spec.embedding] if self.tied else spec.embeddings
        for module in modules:
            make = functools.partial(self._merge_embedding, module)
            yield LazyTensor(self._key(f"{module}.weight"), spec.vocab * spec.hidden, make)
        changed = dict(self._layer_matrices())
        if spec.table_grows:
            name = spec.table_weight
            changed[name] = LazyTensor(self._key(name), spec.vocab * self.base.shape(name)[1], self._grown_table)
        yield from changed.values()
        stores = map(self._stack_store, spec.all_stacks)
        stacks = [store for store in stores if store.name in self.targets or store.format is not DENSE]
        for store in stacks:
            for part in self._experts.parts(store):
                yield LazyTensor(part.key, math.prod(part.shape), functools.partial(self._merge_experts, store, part))
        embeddings = [f"{module}.weight" for module in spec.embeddings]
        yield from self._unchanged_tensors(replaced={*changed, *embeddings, *(store.name for store in stacks)})

    def config(self) -> Any:
        """transformers' config of the merged model."""
        config = copy.deepcopy(self.definition.config)
        config.get_text_config().vocab_size = self.definition.vocabulary.size
        if self.spec.table_grows:
            config.get_text_config().vocab_size_per_layer_input = self.definition.vocabulary.size
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
            part.dtype = self.dtype
            part.tie_word_embeddings = self.tied
        return config

    def _stack_store(self, name: str) -> StackStore:
        """As it was in training."""
        stack = self.spec.all_stacks[name]
        storage_format = self._format(name, stack)
        return StackStore(name, stack, self.training_dtype, storage_format, self.definition.already_quantized)

    def read_adapter(self, target: str) -> tuple[Tensor, Tensor]:
        """Its A and B, in fp32."""
        is_embedding = target == self.spec.embedding
        a = self.adapter.read(a_name(target, is_embedding))
        b = self.adapter.read(b_name(target, is_embedding))
        return a.float(), b.float()

    def _layer_matrices(self) -> Iterator[tuple[str, LazyTensor]]:
        """Those that have an adapter or were quantized in training, with their parameters' names."""
        for layer, linears in enumerate(self.spec.linears):
            for linear in linears.values():
                if linear.experts and self.definition.already_quantized:
                    continue  # they have no adapter, and are decoded key by key
                for name_in_layer, rows in linear.outputs.items():
                    module = self.spec.prefix(layer, linear) + name_in_layer
                    name = linear.parameter(module)
                    if module in self.targets or self._format(name, linear) is not DENSE:
                        make = functools.partial(self._merge_matrix, module, linear, rows)
                        yield name, LazyTensor(self._key(name), rows * linear.inputs, make)

    def _unchanged_tensors(self, replaced: set[str]) -> Iterator[LazyTensor]:
        """All that the base has beside the parameters named in `replaced`.

        A checkpoint may have quantized some, such as a vision tower's, and the merged model has no quantization.
        """
        base = self.base
        used_keys = {key for name in replaced for key in base.renaming.keys_of(name)}
        # Converting keys to parameters cannot be undone. So once a key is used, all its parameters are written.
        for name, sources in base.renaming.converted.items():
            if name not in replaced and sources[0].key in used_keys:
                numel = sum(map(math.prod, base.shapes_of_keys(base.renaming.keys_of(name))))
                yield LazyTensor(name, numel, functools.partial(self._copy, base.read, name))
        keys = [key for key in self._reader.keys if key not in used_keys]
        read_key = functools.partial(self._reader.read, decoded_dtype=self.dtype)
        for key, shape in zip(keys, base.shapes_of_keys(keys), strict=True):
            yield LazyTensor(key, math.prod(shape), functools.partial(self._copy, read_key, key))

    def _key(self, name: str) -> str:
        """The base's key for a parameter. One that has no key of its own there keeps its name."""
        return self.base.renaming.keys.get(name, name)

    def _copy(self, read: Callable[[str], Tensor], name: str) -> Tensor:
        tensor = read(name)
        return self._round(tensor, name) if self.convert_all and tensor.is_floating_point() else tensor

    def _merge_experts(self, store: StackStore, part: StackPart) -> Tensor:
        out = torch.empty(part.shape, dtype=self.dtype)
        generator = _seeded_generator(part.key)
        matrices = zip(self._experts.matrices(store, part), out.view(-1, *part.shape[-2:]), strict=True)
        for expert, (frozen, out_matrix) in zip(part.experts, matrices, strict=True):
            self._add(frozen, self._update_of_expert(store, expert, part.rows), out_matrix, store.name, generator)
        return out

    def _update_of_expert(self, store: StackStore, expert: int, rows: slice) -> _Update | None:
        if store.name not in self.targets:
            return None
        all_a, all_b = self._adapter_of_stack(store.name)
        rank = self.definition.lora.rank_of(store.name)
        a = all_a[expert * rank : (expert + 1) * rank]
        b = all_b[:, expert :: store.spec.experts].contiguous()
        return _Update(a.T[rows], b.T) if store.spec.transposed else _Update(b[rows], a)

    def _merge_matrix(self, module: str, linear: LinearSpec, rows: int) -> Tensor:
        return linear.as_stored(self._add_update(module, self._matrix_as_in_training(module, linear, rows)))

    def _matrix_as_in_training(self, module: str, linear: LinearSpec, rows: int) -> Tensor:
        """A quantized matrix is decoded, since the decoded weights are what the adapter has learned to correct."""
        name = linear.parameter(module)
        storage_format = self._format(name, linear)
        if storage_format is DENSE:
            return linear.as_matrix(self.base.read(name))
        if self.definition.already_quantized:
            return self._reader.read(self._key(name), self.training_dtype)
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
        self._add(frozen, self._update_of(module), out, module, _seeded_generator(module))
        return out

    def _update_of(self, module: str) -> _Update | None:
        if module not in self.targets:
            return None
        a, b = self.read_adapter(module)
        # The update is BA, and its transpose for an embedding, whose weight has a row for each input.
        return _Update(a.T, b.T) if module == self.spec.embedding else _Update(b, a)

    def _add(
        self, frozen: Tensor, update: _Update | None, out: Tensor, target: str, generator: torch.Generator
    ) -> None:
        step = _rows_at_a_time(frozen)
        chunks = zip(frozen.split(step), out.split(step), strict=True)
        if update is None:
            for rows, out_rows in chunks:
                out_rows.copy_(self._round(rows, target))
            return
        scale = self.definition.lora.scale_of(target)
        for (rows, out_rows), left_rows in zip(chunks, update.left.split(step), strict=True):
            out_rows.copy_(self._round(rows + left_rows @ update.right * scale, target, generator))

    def _round(self, exact: Tensor, name: str, generator: torch.Generator | None = None) -> Tensor:
        """Stochastically with a `generator`, and otherwise to the nearest value."""
        rounded = round_stochastically(exact, self.dtype, generator) if generator else exact.to(self.dtype)
        if self.dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            raise InputError(f"{name} has values that are too large for fp16. Ask for bf16 instead.")
        return rounded


def _rows_at_a_time(matrix: Tensor) -> int:
    return max(_VALUES_AT_A_TIME // matrix.shape[1], 1)


def _seeded_generator(module: str) -> torch.Generator:
    """The seed is fixed, so that the same merge gives the same bytes."""
    return torch.Generator().manual_seed(zlib.crc32(module.encode()))
