"""The layers that one rank runs, with the embedding if they start the model and the LM head if they end it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from engine.adapters.buffer import AdapterKind, Adapters, FlatLayout
from engine.adapters.lora import adapter_shapes
from engine.hardware.profile import GpuProfile
from engine.layers.batch import DeviceBatch
from engine.layers.cost import HasRoom
from engine.layers.embedding import EmbeddingWeight, embed
from engine.layers.head import Head
from engine.layers.layer import DecoderLayer
from engine.layers.rotary import Angles
from engine.model.definition import ModelDefinition
from engine.model.layer_context import layer_context
from engine.model.offload import HostPool
from engine.weights.base import BaseWeights
from engine.weights.store import check_layer
from engine.weights.table import read_table
from engine.weights.unit import FrozenUnit


def kind_of(definition: ModelDefinition) -> AdapterKind:
    return AdapterKind(definition.lora, frozenset(definition.modules))


class DecoderPlacement(NamedTuple):
    """Which part of the model a rank runs, and on what."""

    layers: range
    ranks: int  # that may split a flat buffer between them
    device: torch.device
    gpu: GpuProfile
    kernel_setting: str
    dtype: torch.dtype
    trains: bool = True
    kinds: tuple[AdapterKind, ...] = ()  # of a sweep's adapters


class Decoder(nn.Module):
    """Its units come without storage: a parallel mode allocates and shards them, and fills them with `read_weights`.

    It holds nothing that trains. Each micro-batch brings adapters that `make_adapters` has made.
    """

    head: Head | None  # if it ends the model

    def __init__(self, definition: ModelDefinition, placement: DecoderPlacement, skeleton: Any) -> None:
        super().__init__()
        spec = definition.spec
        self.definition = definition
        self.spec = spec
        self.device = placement.device
        self.dtype = placement.dtype
        self.is_first = placement.layers.start == 0
        self.is_last = placement.layers.stop == spec.layers
        self.base = BaseWeights(definition.source.folder, skeleton)
        context = layer_context(definition, placement.gpu, placement.kernel_setting, self.dtype, self.base)
        self.context = replace(context, kinds=placement.kinds)
        self.pool = HostPool(self.device)
        self.sampling_passes = 0
        self._placement = placement
        self._readers: dict[FrozenUnit, Callable[[Tensor], None]] = {}

        ends = spec.embeddings_of(self.is_first, self.is_last)
        self._own_modules = {*ends, *(module for layer in placement.layers for module in spec.targets_in(layer))}
        self._embedding_owners = list(dict.fromkeys(map(spec.owner_of, ends)))
        self.row_names = FlatLayout(self._trained_row_shapes(), placement.ranks)
        self.embeddings = nn.ModuleList(map(self._make_embedding_weight, self._embedding_owners))

        self.layers = cast(Sequence[DecoderLayer], nn.ModuleList(map(self._make_layer, placement.layers)))

    @abstractmethod
    def forward(self, batch: DeviceBatch, hidden: Tensor | None = None) -> Tensor:
        """Returns what the next stage takes as `hidden`, or at the model's end a scalar to call backward on.

        That is the residual stream, with any shared tensors that later stages read beside it.
        If the micro-batch has no loss, the model's end returns the scored tokens' logits.
        """

    def make_adapters(self, definition: ModelDefinition) -> Adapters:
        """This rank's part of a run's adapters, all zero. They must be of a kind that the layers are built for."""
        placement = self._placement
        modules = [module for module in definition.modules if module in self._own_modules]
        names = FlatLayout(adapter_shapes(self.spec, modules, definition.lora), placement.ranks)
        kind = placement.kinds.index(kind_of(definition)) if placement.kinds else 0
        return Adapters(definition.lora, names, self.device, placement.trains, kind, self.row_names, self.dtype)

    def angles(self, positions: Tensor, lengths: Sequence[int]) -> Mapping[str, Angles]:
        """What a micro-batch has to bring for RoPE."""
        return {}

    def use_graphs(self, most_tokens: int, has_room: HasRoom | None = None) -> None:
        """Replay micro-batches of up to this many tokens from CUDA graphs, and forget any earlier graphs.

        Those that share prefixes take more memory, and are replayed only if `has_room` allows their shape.
        """

    @property
    def graph_replays(self) -> int:
        return 0

    def passes_run(self) -> int:
        """A number that rises as long as the layers run."""
        return sum(layer.store.fetches for layer in self.layers) + self.graph_replays + self.sampling_passes

    def units(self) -> list[FrozenUnit]:
        return [unit for unit in self._readers if unit.layout.bytes]

    def read_weights(self, unit: FrozenUnit, buffer: Tensor) -> None:
        """Fill a buffer of the unit's layout from the weight files. `read_table` has to follow."""
        self._readers[unit](buffer)

    def read_table(self, shards: Sequence[Tensor], index: int = 0) -> None:
        """Fill in the layers' columns of the table, if the model has one. `shards` has the `index`th of each unit."""
        if self.spec.table:
            shard_of = dict(zip(self.units(), shards, strict=True))
            parts = [layer.store.table_part(shard_of[layer], index) for layer in self.layers]
            read_table(self.base, self.spec.table_weight, self.spec.table, self.spec.vocab, parts)

    def drop_held_weights(self) -> None:
        for layer in self.layers:
            layer.store.drop_held()

    @contextmanager
    def without_weights(self) -> Iterator[None]:
        """Inside, `forward` runs on zeros and needs no other rank. It takes the memory that it otherwise does."""
        for unit in self._readers:
            unit.use_zeros(self.device)
        try:
            yield
        finally:
            for unit in self._readers:
                unit.use_zeros(None)
            self.drop_held_weights()

    def first_rows(self) -> Tensor:
        """The trained embedding rows before any step, flat, in fp32 on the host."""
        flat = torch.zeros(self.row_names.size, dtype=torch.float32, device="cpu")
        vocabulary = self.definition.vocabulary
        if vocabulary.trained:
            views = self.row_names.views(flat)
            for module in self._embedding_owners:
                stored = self.definition.embedding_reader(self.base, module)()
                views[vocabulary.rows_name(module)].copy_(self.definition.first_rows(module, stored))
        return flat

    def embedding_weight(self, module: str) -> EmbeddingWeight:
        weight = self.embeddings[self._embedding_owners.index(self.spec.owner_of(module))]
        assert isinstance(weight, EmbeddingWeight)
        return weight

    def embed(self, batch: DeviceBatch) -> Tensor:
        return embed(batch, self.embedding_weight(self.spec.embedding), self.spec, self.context.stream_dtype)

    def _trained_row_shapes(self) -> dict[str, tuple[int, int]]:
        vocabulary = self.definition.vocabulary
        if not vocabulary.trained:
            return {}
        shape = (len(vocabulary.trained), self.spec.hidden)
        return {vocabulary.rows_name(module): shape for module in self._embedding_owners}

    def _make_embedding_weight(self, module: str) -> EmbeddingWeight:
        weight = EmbeddingWeight(module, self.spec, self.definition.vocabulary, self.dtype, self.device)
        read_stored = self.definition.embedding_reader(self.base, module)
        self._readers[weight] = lambda buffer: weight.write(read_stored(), buffer)
        return weight

    def _make_layer(self, number: int) -> DecoderLayer:
        check_layer(self.base, self.spec, number)
        is_adapted = any(self.spec.embedding in own.adapted for own in self.context.of_each_kind)
        embedding_trains = is_adapted or bool(self.definition.vocabulary.trained)
        layer = self.spec.build_layer(number, self.context, needs_dx=number > 0 or embedding_trains)
        self._readers[layer] = functools.partial(layer.store.read, self.base)
        return layer
