"""Attention's heads, and where they lie in the output of the matmul that makes them."""

from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """Each is `[tokens, heads, head_dim]`, with any strides between its tokens and between its heads."""

    q: Tensor
    k: Tensor
    v: Tensor


class HeadNorms(NamedTuple):
    """The RMSNorms of each q head and each k head."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    includes_v: bool = False  # each v head is normalized too, with no weight


class HeadLayout(NamedTuple):
    """A token's columns hold its q heads, then its k heads, then its v heads. Spare columns may follow."""

    heads: int
    kv_heads: int  # 0 if the matmul makes only q
    head_dim: int
    is_gated: bool = False  # each q head is followed by its gate, which is as wide
    k_is_v: bool = False  # v has no columns of its own, and is the norm of k's

    @property
    def columns_per_q_head(self) -> int:
        return 2 * self.head_dim if self.is_gated else self.head_dim

    def split(self, projected: Tensor) -> Heads:
        """As views. Heads whose columns `projected` lacks are left out."""
        q_slots = 2 * self.heads if self.is_gated else self.heads
        v_slots = 0 if self.k_is_v else self.kv_heads
        width = (q_slots + self.kv_heads + v_slots) * self.head_dim
        slots = projected[:, :width].unflatten(1, (-1, self.head_dim))
        q, k, v = slots.tensor_split([q_slots, q_slots + self.kv_heads], dim=1)
        return Heads(q[:, ::2] if self.is_gated else q, k, k if self.k_is_v else v)

    def gates(self, projected: Tensor) -> Tensor:
        """As a view, in q's shape."""
        return projected[:, : self.heads * self.columns_per_q_head].unflatten(1, (self.heads, 2, -1))[:, :, 1]
