"""Attention's use of the sampler's cache."""

from typing import TYPE_CHECKING

from torch import Tensor

from engine.kernels.attention.cached import CachedKv, Scoring, cached_scratch_bytes
from engine.kernels.attention.heads import Heads
from engine.layers.cache.passes import Decode, Prefill
from engine.layers.cache.storage import Cache, CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.part import StagedWeights

if TYPE_CHECKING:
    from engine.layers.attention.spec import AttentionSpec

# Of the indices with which a prefill fills a ring.
_BYTES_PER_RING_WRITE = 40


class KvCache:
    """Layers that share k and v share their cache too. Each stores them, as the one that made them may be elsewhere."""

    def __init__(self, spec: "AttentionSpec", context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self._shared_name = spec.reads_kv or spec.writes_kv

    def store(self, heads: Heads, current: Prefill | Decode) -> None:
        ring = current.cache.shape.ring_for(self.spec.window)
        self.context.kernels.cached_attention.store(heads.k, heads.v, self._in(current.cache), *current.writes(ring))

    def attend(self, q: Tensor, weights: StagedWeights, decode: Decode, out: Tensor) -> None:
        spec = self.spec
        sinks = weights.tensors[spec.tensors[0].name] if spec.has_sinks else None
        scoring = Scoring(spec.score_scale, spec.window, spec.score_cap, sinks)
        rows = decode.reads(decode.cache.shape.ring_for(spec.window))
        self.context.kernels.cached_attention.attend(q, self._in(decode.cache), rows, scoring, out)

    def cost(self, shape: CacheShape) -> CacheCost:
        spec = self.spec
        context = self.context
        ring = shape.ring_for(spec.window)
        keys = shape.slots(ring) * spec.kv_width * context.dtype.itemsize
        seen = min(shape.longest, spec.window or shape.longest)
        scratch = cached_scratch_bytes(
            context.in_triton, shape.rows, seen, spec.heads, spec.kv_heads, spec.head_dim, context.dtype
        )
        shared = {f"ring {ring}": shape.table_bytes + _BYTES_PER_RING_WRITE * shape.slots(ring)} if ring else {}
        if self._shared_name:
            return CacheCost(0, shared | {self._shared_name: 2 * keys}, scratch)
        return CacheCost(2 * keys, shared, scratch)

    def _in(self, cache: Cache) -> CachedKv:
        spec = self.spec
        slots = cache.shape.slots(cache.shape.ring_for(spec.window))
        field = ((slots, spec.kv_heads, spec.head_dim), self.context.dtype)
        owner = self._shared_name or self
        return CachedKv(cache.tensor((owner, "keys"), field), cache.tensor((owner, "values"), field))
