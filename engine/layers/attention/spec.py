"""The sizes and variants of attention that a family chooses from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from engine.kernels.attention.heads import HeadLayout
from engine.layers.attention.operators import Operator, operator_for
from engine.layers.attention.part import Attention
from engine.layers.context import LayerContext
from engine.layers.linear import Linear
from engine.layers.part import PartSpec
from engine.weights.spec import LinearSpec, NormSpec, TensorSpec
from engine.weights.stack import StackStore


class QkNorms(NamedTuple):
    """Norms on q and k before RoPE. They are as wide as one head, or as all of q's or k's heads together."""

    q: NormSpec
    k: NormSpec


class QueryScaling(NamedTuple):
    """Far into a row, q is multiplied by `1 + beta * ln(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(PartSpec):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    rope: str | None  # which of the model's types of RoPE it takes, if any
    window: int | None = None
    score_cap: float | None = None
    qk_norms: QkNorms | None = None
    query_scaling: QueryScaling | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    has_one_qkv_module: bool = False
    has_sinks: bool = False  # each head's softmax has one more logit, a stored one, which has no value
    is_gated: bool = False  # q_proj gives [q, gate] head by head, and o_proj gets attention * sigmoid(gate)
    normalizes_v: bool = False  # each head of v gets an RMSNorm with no weight, and with the eps of `qk_norms`
    k_is_v: bool = False  # there is no v_proj: v is that norm of k_proj's output
    writes_kv: str | None = None  # later layers take its finished k and v under this name
    reads_kv: str | None = None  # it takes those of that name, and so has no k_proj, v_proj or k_norm

    def __post_init__(self) -> None:
        assert self.rope or not self.qk_norms, "the norms of q and k run as part of RoPE"
        assert self.has_head_norms or not self.normalizes_v, "the norm of v runs with those of q's and k's heads"
        assert self.normalizes_v or not self.k_is_v, "only its norm makes v of k_proj's output"
        assert self.normalizes_v or not self.writes_kv, "without norms, k and v are views that would hold q too"
        assert not (self.reads_kv and self.writes_kv), "later layers take k and v from the layer that made them"
        assert not (self.norms_span_heads and (self.is_gated or self.reads_kv)), "such norms need q and k side by side"
        assert not (self.has_sinks and self.score_cap), "the softmax of capped scores has no sinks"
        assert not (self.has_sinks and self.head_dim % 8), "a GPU's operators give no log-sum-exp for such heads"

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def has_head_norms(self) -> bool:
        return self.qk_norms is not None and self.qk_norms.q.width == self.head_dim

    @property
    def norms_span_heads(self) -> bool:
        return self.qk_norms is not None and not self.has_head_norms

    @property
    def layout(self) -> HeadLayout:
        own_kv_heads = 0 if self.reads_kv else self.kv_heads
        return HeadLayout(self.heads, own_kv_heads, self.head_dim, self.is_gated, self.k_is_v)

    @property
    def linears(self) -> dict[str, LinearSpec]:
        qkv = {"self_attn.q_proj": self.heads * self.layout.columns_per_q_head}
        if not self.reads_kv:
            qkv["self_attn.k_proj"] = self.kv_width
            if not self.k_is_v:
                qkv["self_attn.v_proj"] = self.kv_width
        if self.has_one_qkv_module:
            qkv = {"self_attn.qkv_proj": sum(qkv.values())}
        return {
            "qkv": LinearSpec(self.hidden, qkv, self.qkv_bias),
            "o": LinearSpec(self.q_width, {"self_attn.o_proj": self.hidden}, self.output_bias),
        }

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        if self.qk_norms is None:
            return ()
        return (self.qk_norms.q,) if self.reads_kv else self.qk_norms

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec("self_attn.sinks", (self.heads,)),) if self.has_sinks else ()

    @property
    def reads(self) -> dict[str, int]:
        return self._shared_widths(self.reads_kv)

    @property
    def writes(self) -> dict[str, int]:
        return self._shared_widths(self.writes_kv)

    @property
    def ropes(self) -> dict[str, int]:
        return {self.rope: self.head_dim} if self.rope else {}

    @property
    def attention_width(self) -> int:
        return self.q_width

    @property
    def heads_to_split(self) -> int:
        return self.heads

    @property
    def mixes_its_input(self) -> bool:
        return not self.reads_kv

    @property
    def kernel_names(self) -> frozenset[str]:
        names = {"rope", "attention_gate"} if self.is_gated else {"rope"}
        return frozenset(names) | operator_for(self).kernel_names

    @property
    def sampling_kernel_names(self) -> frozenset[str]:
        return frozenset({"cached_attention"})

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        return self._operator(context).fits_cuda_graph

    def decodes_in_cuda_graph(self, context: LayerContext) -> bool:
        """In a graph, the fallback would gather as many keys for every row as the longest can get."""
        return "cached_attention" in context.in_triton

    def build(
        self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> Attention:
        return Attention(self, linears["qkv"], linears["o"], self._operator(context), context)

    def _operator(self, context: LayerContext) -> Operator:
        return operator_for(self)(self, context)

    def _shared_widths(self, name: str | None) -> dict[str, int]:
        """k comes first."""
        return {f"{name}.k": self.kv_width, f"{name}.v": self.kv_width} if name else {}
