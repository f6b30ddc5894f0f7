"""A run of layers, with the embedding if it starts the model and the head if it ends it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor, nn

from engine.hardware.profile import AttentionBackend
from engine.kernels import Kernels
from engine.model.adapters import Adapters, Named, adapter_shapes
from engine.model.block import Block, Policy
from engine.model.blueprint import Blueprint
from engine.model.checkpoint import Checkpoint
from engine.model.frozen import DenseLayer, Nf4Layer, Scratch, Unit
from engine.model.head import Head, Objective
from engine.model.offload import HostPool
from engine.model.projection import Projection
from engine.model.spec import EMBEDDING, FINAL_NORM, HEAD, Joined, layer_name
from engine.model.table import Table, TrainedRows, embed
from engine.model.tokens import Tokens


class Decoder(nn.Module):
    """Its units come without storage: a parallel mode allocates, shards and fills them."""

    def __init__(
        self, blueprint: Blueprint, layers: range, parts: int, dtype: torch.dtype, device: torch.device,
        kernels: Kernels, attention: AttentionBackend,
    ) -> None:  # fmt: skip
        super().__init__()
        spec = self.spec = blueprint.spec
        self.blueprint, self.dtype, self.kernels, self.checkpoint = (
            blueprint,
            dtype,
            kernels,
            Checkpoint(blueprint.source.folder),
        )
        self.is_first, self.is_last = layers.start == 0, layers.stop == spec.layers
        ends = [EMBEDDING] * self.is_first + [HEAD] * self.is_last
        prefixes = tuple(f"{layer_name(layer)}." for layer in layers)
        modules = [module for module in blueprint.modules if module in ends or module.startswith(prefixes)]
        self.adapters = Adapters(blueprint.lora, Named(adapter_shapes(spec, modules, blueprint.lora.r), parts), device)

        self._table_of = {end: EMBEDDING if spec.tied else end for end in ends}
        tables = list(dict.fromkeys(self._table_of.values()))
        rows = (len(blueprint.vocabulary.trained), spec.hidden)
        self.row_names = Named({blueprint.vocabulary.rows_name(table): rows for table in tables if rows[0]}, parts)
        self.row_values = torch.zeros(self.row_names.size, dtype=dtype, device=device)
        self.row_gradient = torch.zeros(self.row_names.size, dtype=torch.float32, device=device)
        self.tables = nn.ModuleDict({_attribute(table): self._make_table(table) for table in tables})

        scratch, self.pool = Scratch(), HostPool(device)
        self.blocks = nn.ModuleList(self._make_block(layer, scratch, attention) for layer in layers)
        self.head = self._make_head(device) if self.is_last else None

    def forward(self, tokens: Tokens, objective: Objective, hidden: Tensor | None = None) -> Tensor:
        """Return the hidden state, or at the model's end a scalar to call backward on."""
        if hidden is None:
            hidden = embed(self._table(EMBEDDING), self.adapters, tokens.ids)
        for block in self.blocks:
            hidden = block(hidden, tokens)
        return self.head.score(hidden, tokens, objective) if self.head else hidden

    def units(self) -> list[Unit]:
        return [unit for unit in self.modules() if isinstance(unit, Unit) and unit.layout.bytes]

    def set_policies(self, policies: Sequence[Policy]) -> None:
        for block, policy in zip(self.blocks, policies, strict=True):
            cast(Block, block).policy = policy

    def first_rows(self) -> Tensor:
        """The trained embedding rows before any step, flat, in fp32 on the host."""
        flat = torch.zeros(self.row_names.size, dtype=torch.float32, device="cpu")
        views, vocabulary, stored = self.row_names.views(flat), self.blueprint.vocabulary, self.blueprint.stored
        for module in set(self._table_of.values()) if vocabulary.trained else ():
            values = views[vocabulary.rows_name(module)]
            values.copy_(vocabulary.first_values(self.checkpoint.read(self._table(module).key), vocabulary.trained))
            if stored and (saved := stored.read_rows(module)) is not None:
                start = stored.trained_rows().start - vocabulary.trained.start
                values[start : start + len(saved)] = saved
        return flat

    def _table(self, end: str) -> Table:
        table = self.tables[_attribute(self._table_of.get(end, end))]
        assert isinstance(table, Table)
        return table

    def _make_table(self, module: str) -> Table:
        vocabulary, key = self.blueprint.vocabulary, f"{module}.weight"
        if self.spec.tied:
            key = self.checkpoint.tied_key(key, f"{HEAD}.weight")
        self.checkpoint.check({key: (vocabulary.stored, self.spec.hidden)})
        trained = None
        if vocabulary.trained:
            views = (self.row_names.views(flat) for flat in (self.row_values, self.row_gradient))
            trained = TrainedRows(*(named[vocabulary.rows_name(module)] for named in views))
        return Table(key, self.spec, vocabulary, self.dtype, self.checkpoint, trained)

    def _make_block(self, layer: int, scratch: Scratch, attention: AttentionBackend) -> Block:
        blueprint, products = self.blueprint, self.spec.products
        # Each projection of the model has its own dropout stream, whichever rank runs it. Stream 0 is the head's.
        counts = [len(joined.outputs) for joined in products.values()]
        streams = accumulate(counts, initial=1 + layer * sum(counts))
        projections = {
            name: Projection(f"{layer_name(layer)}.", joined, self.adapters, self.kernels, stream)
            for (name, joined), stream in zip(products.items(), streams, strict=False)
        }
        margins = {name: projection.margin for name, projection in projections.items()}
        common = (self.spec, layer, margins, self.dtype, self.checkpoint)
        provider = (
            Nf4Layer(*common, self.kernels, scratch, blueprint.already_quantized)
            if blueprint.nf4
            else DenseLayer(*common)
        )
        needs_input_grad = layer > 0 or bool(blueprint.vocabulary.trained) or EMBEDDING in self.adapters
        return Block(self.spec, provider, projections, self.kernels, attention, self.pool, needs_input_grad)

    def _make_head(self, device: torch.device) -> Head:
        spec, key = self.spec, f"{FINAL_NORM}.weight"
        self.checkpoint.check({key: (spec.hidden,)})
        norm = self.checkpoint.read(key).to(device, self.dtype, copy=True)
        projection = Projection("", Joined(spec.hidden, {HEAD: spec.vocab}, False), self.adapters, self.kernels, 0)
        return Head(self._table(HEAD), norm, spec.norm_eps, projection, self.kernels)


def _attribute(module: str) -> str:
    return module.split(".")[-1]
