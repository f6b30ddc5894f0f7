"""The costs that a model's layers declare, added up for one kind of GPU."""

import functools
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, Work
from engine.layers.embedding import embed_kept_bytes, embedding_layout
from engine.layers.head import head_bytes
from engine.model.definition import ModelDefinition
from engine.model.micro_batch import INDEX_BYTES_PER_TOKEN
from engine.weights.unit import BufferLayout

_CACHED_SHAPES = 256

# A stage's layers are not known while the planner tries counts. So these lists have, at index n, the most that any n
# layers take together.
ByCount = list[int]


class PassCost(NamedTuple):
    """Of one micro-batch. The terms are those of LayerCost, and each is that of the costliest layer."""

    hidden: int  # the residual stream
    batch: int  # ids, positions and angles
    embedding: int
    head: int
    kept: ByCount
    always_kept: ByCount
    backward: int
    recomputed_backward: int
    held_weights: int
    work: Work  # of the average layer
    recompute_work: Work


class ModelCost:
    def __init__(self, definition: ModelDefinition, context: LayerContext) -> None:
        self.definition = definition
        self.context = context
        spec = definition.spec
        # Most layers are alike, so one of each kind is built.
        kinds = [self._kind_of(number) for number in range(spec.layers)]
        self._counts = list(Counter(kinds).values())
        self._layers = [spec.build_layer(kinds.index(kind), context) for kind in dict.fromkeys(kinds)]
        # Bounded, as a run asks for every micro-batch's shape.
        self.of_pass = functools.lru_cache(_CACHED_SHAPES)(self._add_up)

        stores = [layer.store for layer in self._layers]
        self.layer_weights = self._by_count(store.layout.bytes for store in stores)
        self.adapter_values = self._by_count(self._adapter_values(layer.number) for layer in self._layers)
        self.embedding = embedding_layout(definition.vocabulary, spec.hidden, context.dtype).bytes
        self.loading = max(store.loading_bytes for store in stores)
        scratch = {item for store in stores for item in store.scratch_fields.items()}
        self.scratch = sum(BufferLayout({name: field}).bytes for name, field in scratch)

    def _add_up(self, shape: BatchShape) -> PassCost:
        spec = self.definition.spec
        costs = [layer.cost(shape) for layer in self._layers]
        return PassCost(
            hidden=shape.tokens * spec.hidden * self.context.stream_dtype.itemsize,
            batch=shape.tokens * INDEX_BYTES_PER_TOKEN + spec.angle_bytes(shape),
            embedding=embed_kept_bytes(spec, self.context, shape.tokens),
            head=head_bytes(spec, self.context, shape.tokens, len(self.definition.vocabulary.trained)),
            kept=self._by_count(cost.kept for cost in costs),
            always_kept=self._by_count(cost.always_kept for cost in costs),
            backward=max(cost.backward for cost in costs),
            recomputed_backward=max(cost.recomputed_backward for cost in costs),
            held_weights=max(cost.held_weights for cost in costs),
            work=self._mean(cost.work for cost in costs),
            recompute_work=self._mean(cost.recompute_work for cost in costs),
        )

    def _by_count(self, of_each_kind: Iterable[int]) -> ByCount:
        sizes = [size for size, count in zip(of_each_kind, self._counts, strict=True) for _ in range(count)]
        return list(accumulate(sorted(sizes, reverse=True), initial=0))

    def _mean(self, of_each_kind: Iterable[Work]) -> Work:
        total = sum((work * count for work, count in zip(of_each_kind, self._counts, strict=True)), start=Work())
        return total * (1 / sum(self._counts))

    def _kind_of(self, number: int) -> tuple[object, ...]:
        spec = self.definition.spec
        prefix = f"{spec.layer_name(number)}."
        modules = [(prefix + name, linear) for linear in spec.linears[number].values() for name in linear.outputs]
        adapted = tuple(module in self.context.adapted for module, _ in modules)
        format_of = self.context.storage.format_of
        formats = tuple(format_of(linear.parameter(module), linear).name for module, linear in modules)
        return spec.layer_key(number), adapted, formats

    def _adapter_values(self, number: int) -> int:
        sizes = self.definition.spec.projections(number)
        return self.context.lora.r * sum(sum(size) for module, size in sizes.items() if module in self.context.adapted)
