"""Attention sinks: each head's softmax has one more logit, which has no value and so only takes weight from the keys.

They are added after an ordinary attention operator has run. Its output shrinks by the sink's share of the softmax, and
the sink joins each query's log-sum-exp. Given these two, the operator's own backward computes the right gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv, next_power_of_2

_VALUES_IN_TILE = 4096


@triton.jit(do_not_specialize=["tokens", "length"])
def _add_sinks(
    attended_ptr,
    logsumexp_ptr,
    sinks_ptr,
    widened_ptr,
    tokens,
    length,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_DIM: tl.constexpr,
):
    head = tl.program_id(0) % HEADS
    token = tl.program_id(0) // HEADS * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    is_token = token < tokens
    offsets = ((token // length).to(tl.int64) * HEADS + head) * length + token % length
    logsumexp = tl.load(logsumexp_ptr + offsets, is_token, 0.0)
    sink = tl.load(sinks_ptr + head)
    larger = tl.maximum(logsumexp, sink)
    of_keys = tl.exp(logsumexp - larger)
    total = of_keys + tl.exp(sink - larger)
    tl.store(widened_ptr + offsets, larger + tl.log(total), is_token)

    columns = tl.arange(0, TILE_DIM)
    pointers = attended_ptr + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + columns[None, :]
    mask = is_token[:, None] & (columns < DIM)[None, :]
    tl.store(pointers, tl.load(pointers, mask, 0.0).to(tl.float32) * (of_keys / total)[:, None], mask)


class TorchAttentionSinks:
    def add(self, attended: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
        """Rescale `attended` in place, and return the log-sum-exp with the sinks. All are contiguous.

        `attended` is `[tokens, heads, head_dim]`. `logsumexp` is `[rows, heads, tokens / rows]` and `sinks` is
        `[heads]`, both in fp32.
        """
        share_of_keys = (logsumexp - sinks[:, None]).sigmoid_()
        attended.mul_(share_of_keys.mT.reshape(len(attended), -1, 1))
        return torch.logaddexp(logsumexp, sinks[:, None])


class TritonAttentionSinks:
    def add(self, attended: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
        tokens, heads, head_dim = attended.shape
        widened = torch.empty_like(logsumexp)
        tile_dim = next_power_of_2(head_dim)
        tile_tokens = _VALUES_IN_TILE // tile_dim
        _add_sinks[(heads * cdiv(tokens, tile_tokens),)](
            attended, logsumexp, sinks, widened, tokens, logsumexp.shape[2], heads, head_dim, tile_tokens, tile_dim
        )
        return widened
