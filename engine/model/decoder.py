"""A run of layers, with the embedding if it starts the model and the head if it ends it: what both paths share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engine.adapters.buffer import Adapters, FlatLayout
from engine.adapters.lora import adapter_shapes
from engine.kernels import Kernels
from engine.layers.batch import DeviceBatch
from engine.layers.embedding import Table, TrainedRows, embed
from engine.layers.head import Objective
from engine.layers.layer import Policy
from engine.layers.linear import Projection
from engine.layers.rotary import Rotary
from engine.model.definition import ModelDefinition
from engine.model.graphs import Graphs
from engine.model.offload import HostPool
from engine.weights.base import BaseWeights
from engine.weights.spec import LinearSpec
from engine.weights.store import Decoding, Scratch
from engine.weights.unit import FrozenUnit


class Decoder(nn.Module):
    """Its units come without storage: a parallel mode allocates, shards and fills them."""

    blocks: nn.ModuleList
    rotary: Rotary | None = None
    graphs: Graphs | None = None

    def __init__(
        self,
        definition: ModelDefinition,
        skeleton: Any,
        layers: range,
        parts: int,
        dtype: torch.dtype,
        device: torch.device,
        kernels: Kernels,
    ) -> None:
        super().__init__()
        spec = self.spec = definition.spec
        self.definition, self.dtype, self.kernels, self.pool = definition, dtype, kernels, HostPool(device)
        self.checkpoint = BaseWeights(definition.source.folder, skeleton)
        self.decoding = Decoding(definition.quantize, definition.already_quantized, kernels, Scratch(dtype, device))
        self.is_first, self.is_last = layers.start == 0, layers.stop == spec.layers
        ends = [spec.embedding] * self.is_first + [spec.head] * self.is_last
        own = {*ends, *(module for layer in layers for module in spec.projections(layer))}
        shapes = adapter_shapes(spec, [module for module in definition.modules if module in own], definition.lora.r)
        self.adapters = Adapters(definition.lora, FlatLayout(shapes, parts), device)

        self._owners = list(dict.fromkeys(spec.embedding if spec.tied else end for end in ends))
        rows = (len(definition.vocabulary.trained), spec.hidden)
        self.row_names = FlatLayout(
            {definition.vocabulary.rows_name(name): rows for name in self._owners if rows[0]}, parts
        )
        self.row_values = torch.zeros(self.row_names.size, dtype=dtype, device=device)
        self.row_gradient = torch.zeros(self.row_names.size, dtype=torch.float32, device=device)
        self.tables = nn.ModuleList(map(self._make_table, self._owners))

    @abstractmethod
    def forward(self, tokens: DeviceBatch, objective: Objective, hidden: Tensor | None = None) -> Tensor:
        """Return the hidden state, or at the model's end a scalar to call backward on."""

    def units(self) -> list[FrozenUnit]:
        return [unit for unit in self.modules() if isinstance(unit, FrozenUnit) and unit.layout.bytes]

    @contextmanager
    def without_weights(self) -> Iterator[None]:
        """Inside, `forward` runs on zeros and needs no other rank. It takes the memory that it otherwise does."""
        units = [unit for unit in self.modules() if isinstance(unit, FrozenUnit)]
        for unit in units:
            unit.stand_in_device = self.adapters.flat.device
        try:
            yield
        finally:
            for unit in units:
                unit.stand_in_device = None
            blocks: list[Any] = list(self.blocks)
            for block in blocks:
                block.provider.held.clear()

    def set_policies(self, policies: Sequence[Policy]) -> None:
        blocks: list[Any] = list(self.blocks)
        for block, policy in zip(blocks, policies, strict=True):
            block.policy = policy
            block.provider.held.clear()

    def use_graphs(self, most_tokens: int) -> None:
        """Replay micro-batches of up to this many tokens from CUDA graphs, and forget any earlier ones."""

    def passes_run(self) -> int:
        blocks: list[Any] = list(self.blocks)
        return sum(block.provider.fetches for block in blocks) + (self.graphs.replays if self.graphs else 0)

    def first_rows(self) -> Tensor:
        """The trained embedding rows before any step, flat, in fp32 on the host."""
        flat = torch.zeros(self.row_names.size, dtype=torch.float32, device="cpu")
        views, vocabulary = self.row_names.views(flat), self.definition.vocabulary
        for module in self._owners if vocabulary.trained else ():
            base = self._table(module).read_stored()
            views[vocabulary.rows_name(module)].copy_(self.definition.first_rows(module, base))
        return flat

    def _embed(self, ids: Tensor) -> Tensor:
        return embed(self.spec, self._table(self.spec.embedding), self.adapters, ids)

    def _table(self, module: str) -> Table:
        table = self.tables[0 if self.spec.tied else self._owners.index(module)]
        assert isinstance(table, Table)
        return table

    def _make_table(self, module: str) -> Table:
        vocabulary = self.definition.vocabulary
        read_stored = self.definition.table_reader(self.checkpoint, module)
        trained = None
        if vocabulary.trained:
            views = (self.row_names.views(flat) for flat in (self.row_values, self.row_gradient))
            trained = TrainedRows(*(named[vocabulary.rows_name(module)] for named in views))
        return Table(read_stored, self.spec, vocabulary, self.dtype, trained)

    def _head_projection(self) -> Projection:
        """Each projection of the model has its own dropout stream, whichever rank runs it. Stream 0 is the head's."""
        joined = LinearSpec(self.spec.hidden, {self.spec.head: self.spec.vocab})
        return Projection("", joined, self.adapters, self.kernels, self.dtype, stream=0)
