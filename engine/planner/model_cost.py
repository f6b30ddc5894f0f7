"""The costs that a model's layers declare, added up for one kind of GPU."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from engine.adapters.lora import count_values
from engine.kernels.attention.prefixes import PREFIX_INDEX_BYTES
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, LayerCost
from engine.layers.embedding import embed_kept_bytes, embedding_layout
from engine.layers.head import head_bytes
from engine.layers.layer import DecoderLayer
from engine.model.definition import ModelDefinition
from engine.model.micro_batch import INDEX_BYTES_PER_TOKEN
from engine.weights.unit import BufferLayout

_CACHED_SHAPES = 256

T = TypeVar("T")


class ByLayer:
    """A size for each of the model's layers."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._totals = list(accumulate(sizes, initial=0))

    def __getitem__(self, layer: int) -> int:
        return self._sizes[layer]

    def total(self, layers: range) -> int:
        return self._totals[layers.stop] - self._totals[layers.start]

    def largest(self, layers: range) -> int:
        return max(self._sizes[layers.start : layers.stop])


class PassCost(NamedTuple):
    """Of one micro-batch, with the rest of its group. The layers' terms are those of LayerCost."""

    hidden: int  # the residual stream
    batch: int  # ids, positions and angles
    embedding: int
    head: int
    layers: list[LayerCost]
    kept: ByLayer
    always_kept: ByLayer
    held_weights: ByLayer
    shared: ByLayer  # the shared tensors that pass from before each layer to it or beyond; one more for the model's end


class Kind(NamedTuple):
    """Those among some layers that cost the same."""

    last: int  # the number of the last one
    layers: int


class ModelCost:
    def __init__(self, definition: ModelDefinition, context: LayerContext) -> None:
        self.definition = definition
        self.context = context
        spec = definition.spec
        # Most layers are alike, so only the first of each kind is built.
        keys = [self._key_of(number) for number in range(spec.layers)]
        self._first_alike = [keys.index(key) for key in keys]
        self._layers = {number: spec.build_layer(number, context) for number in dict.fromkeys(self._first_alike)}
        self._shared_widths = [sum(spec.shared_before(number).values()) for number in range(spec.layers + 1)]
        # Bounded, as a run asks for every micro-batch's shape.
        self.of_pass = functools.lru_cache(_CACHED_SHAPES)(self._add_up)
        self.kinds_in = functools.cache(self._kinds_in)
        self.scratch = functools.cache(self._scratch)

        self.layer_weights = ByLayer(self._of_each_layer(lambda layer: layer.store.layout.bytes))
        # For each kind of adapter.
        self.adapter_values = [
            ByLayer(self._of_each_layer(functools.partial(self._adapter_values, own))) for own in context.of_each_kind
        ]
        self.loading = ByLayer(self._of_each_layer(lambda layer: layer.store.loading_bytes))
        self.embedding = embedding_layout(definition.vocabulary, spec.hidden, context.dtype).bytes

    def boundary_bytes(self, layer: int, tokens: int) -> int:
        """What a pipeline stage that starts at this layer receives. Nothing crosses the model's two ends."""
        spec = self.definition.spec
        if layer in (0, spec.layers):
            return 0
        return tokens * spec.boundary_width(layer) * self.context.stream_dtype.itemsize

    def cache_bytes(self, layers: range, shape: CacheShape, prefill: BatchShape) -> int:
        """Of the sampler's cache for these layers, with its table and what a pass holds because of it."""
        cost = CacheCost()
        for kind in self.kinds_in(layers):
            cost = cost.plus(self._layers[self._first_alike[kind.last]].cache_cost(shape, prefill), kind.layers)
        angles = self.definition.spec.angle_bytes(BatchShape.of([shape.longest]))
        return cost.total + shape.table_bytes + angles

    def _add_up(self, shape: BatchShape) -> PassCost:
        spec = self.definition.spec
        costs = self._of_each_layer(lambda layer: layer.cost(shape))
        tokens = shape.group_tokens
        # A group has its members' indices twice, and ranks that share rows have the positions of all.
        index_bytes = INDEX_BYTES_PER_TOKEN * (2 if shape.other_tokens else 1) + 8 * (shape.context - 1)
        whole_tokens = shape.without_sharing().tokens * tokens // shape.tokens
        prefixes = PREFIX_INDEX_BYTES * whole_tokens if shape.repeated else 0
        return PassCost(
            hidden=tokens * spec.hidden * self.context.stream_dtype.itemsize,
            batch=tokens * index_bytes + prefixes + spec.angle_bytes(shape),
            embedding=max(embed_kept_bytes(spec, own, tokens) for own in self.context.of_each_kind),
            head=head_bytes(spec, self.context, tokens, len(self.definition.vocabulary.trained)),
            layers=costs,
            kept=ByLayer([cost.kept for cost in costs]),
            always_kept=ByLayer([cost.always_kept for cost in costs]),
            held_weights=ByLayer([cost.held_weights for cost in costs]),
            shared=ByLayer([tokens * width * self.context.dtype.itemsize for width in self._shared_widths]),
        )

    def _of_each_layer(self, value_of: Callable[[DecoderLayer], T]) -> list[T]:
        values = {number: value_of(layer) for number, layer in self._layers.items()}
        return [values[first] for first in self._first_alike]

    def _kinds_in(self, layers: range) -> list[Kind]:
        alike = self._first_alike[layers.start : layers.stop]
        last_of_each = dict(zip(alike, layers, strict=True))
        return [Kind(last, alike.count(first)) for first, last in last_of_each.items()]

    def _scratch(self, layers: range) -> int:
        """Layers share a buffer of the scratch if they need it under the same name and in the same shape."""
        stores = [self._layers[self._first_alike[kind.last]].store for kind in self.kinds_in(layers)]
        buffers = {item for store in stores for item in store.scratch_fields.items()}
        return sum(BufferLayout({name: field}).bytes for name, field in buffers)

    def _key_of(self, number: int) -> tuple[object, ...]:
        spec = self.definition.spec
        linears = spec.linears[number].values()
        modules = [(spec.prefix(number, linear) + name, linear) for linear in linears for name in linear.outputs]
        adapted = tuple(
            (own.lora.rank_of(target), own.lora.scale_of(target)) if target in own.adapted else None
            for own in self.context.of_each_kind
            for target in spec.targets_in(number)
        )
        format_of = self.context.storage.format_of
        formats = tuple(format_of(linear.parameter(module), linear).name for module, linear in modules)
        stacks = spec.stacks[number].values()
        formats += tuple(format_of(f"{spec.layer_name(number)}.{stack.name}", stack).name for stack in stacks)
        return spec.layer_key(number), adapted, formats

    def _adapter_values(self, context: LayerContext, layer: DecoderLayer) -> int:
        spec = self.definition.spec
        return count_values(spec, context.adapted.intersection(spec.targets_in(layer.number)), context.lora)
