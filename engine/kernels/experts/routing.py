"""Chooses each token's experts, and sorts these choices by expert.

A choice's place in that order is its *slot*. An expert's slots are adjacent and in the order of their tokens, so the
activations between the experts' matmuls are `[slots, features]`. No expert has a capacity, and no token is dropped.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts.batches import Batch, ExpertBatches
from engine.kernels.experts.row_tiles import RowTiles, list_row_tiles
from engine.kernels.launch import cdiv, next_power_of_2

_BLOCK_TOKENS = 32
_LOWEST_SCORE = tl.constexpr(-3e38)


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # `[tokens, active]`, int64: each token's choices, the best first
    slots: Tensor  # the same shape, int32: the slot of each choice
    tokens: Tensor  # `[slots]`, int32: the token in each slot
    bounds: Tensor  # `[experts + 1]`, int32: each expert's first slot, and then the number of slots

    @cached_property
    def row_tiles(self) -> RowTiles:
        """For the grouped matmul's kernel."""
        return list_row_tiles(self.bounds, len(self.tokens))

    @cached_property
    def batches(self) -> ExpertBatches:
        """For batched cuBLAS. This waits for the GPU."""
        return ExpertBatches(self.bounds, self.tokens, most_rows=len(self.experts))


class Rows(NamedTuple):
    """An operand with a row for each slot. With `by_token` it has one for each token, which all its slots read."""

    values: Tensor
    by_token: bool = False

    def padded(self, batch: Batch) -> Tensor:
        """A copy as `[experts, rows, features]`."""
        indices = batch.padded_tokens if self.by_token else batch.padded_slots
        return self.values.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def routing_bytes(tokens: int, active: int, experts: int) -> int:
    return 16 * tokens * active + 4 * (experts + 1)


def routing_scratch_bytes(in_triton: frozenset[str], tokens: int, active: int, experts: int) -> int:
    if "routing" in in_triton:
        return 8 * experts * cdiv(tokens, _BLOCK_TOKENS)
    return max(12 * tokens * experts, 40 * tokens * active)


@triton.jit(do_not_specialize=["token_count"])
def _choose(
    scores_ptr,
    experts_ptr,
    counts_ptr,
    token_count,
    scores_stride,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Also counts, for each expert, the tokens of this block that chose it."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    experts = tl.arange(0, BLOCK_E)
    is_token = tokens < token_count
    exists = is_token[:, None] & (experts < EXPERTS)[None, :]
    scores = tl.load(scores_ptr + tokens[:, None] * scores_stride + experts[None, :], exists, 0.0).to(tl.float32)
    # A token whose scores are NaN, as after an overflow, must still choose distinct experts that exist.
    scores = tl.where(scores > _LOWEST_SCORE, scores, _LOWEST_SCORE)
    scores = tl.where(exists, scores, float("-inf"))
    for choice in range(ACTIVE):
        best = tl.argmax(scores, 1)
        tl.store(experts_ptr + tokens * ACTIVE + choice, best, is_token)
        scores = tl.where(experts[None, :] == best[:, None], float("-inf"), scores)
    counts = tl.sum((exists & (scores < _LOWEST_SCORE)).to(tl.int32), 0)
    tl.store(counts_ptr + experts * tl.num_programs(0) + tl.program_id(0), counts, experts < EXPERTS)


@triton.jit(do_not_specialize=["token_count"])
def _assign_slots(
    experts_ptr,
    ends_ptr,
    slots_ptr,
    tokens_ptr,
    bounds_ptr,
    token_count,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """`ends` is the running sum of the counts, so the entry before an expert's and block's is their first slot."""
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    experts = tl.arange(0, BLOCK_E)
    is_token = tokens < token_count
    before = experts * tl.num_programs(0) + tl.program_id(0) - 1
    first_slots = tl.load(ends_ptr + before, (before >= 0) & (experts < EXPERTS), 0)
    if tl.program_id(0) == 0:
        tl.store(bounds_ptr + experts, first_slots, experts < EXPERTS)
        tl.store(bounds_ptr + EXPERTS, token_count * ACTIVE)

    # For each token and expert, which of the token's choices that is.
    choices = tl.full((BLOCK_T, BLOCK_E), -1, tl.int32)
    for choice in tl.static_range(ACTIVE):
        chosen = tl.load(experts_ptr + tokens * ACTIVE + choice, is_token, -1).to(tl.int32)
        choices = tl.where(experts[None, :] == chosen[:, None], choice, choices)
    is_chosen = choices >= 0
    slots = first_slots[None, :] + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(slots_ptr + tokens[:, None] * ACTIVE + choices, slots, is_chosen)
    tl.store(tokens_ptr + slots, tl.broadcast_to(tokens[:, None], (BLOCK_T, BLOCK_E)), is_chosen)


class TorchRouting:
    def route(self, scores: Tensor, active: int) -> Routing:
        """Each token takes the `active` experts with its highest scores, and among equal ones the first."""
        experts = scores.sort(dim=1, descending=True, stable=True).indices[:, :active].contiguous()
        expert_of_slot, choice_of_slot = experts.flatten().sort(stable=True)
        slots = choice_of_slot.argsort().int().view(-1, active)
        every_expert = torch.arange(scores.shape[1] + 1, device=scores.device)
        bounds = torch.searchsorted(expert_of_slot, every_expert, out_int32=True)
        return Routing(experts, slots, choice_of_slot.int() // active, bounds)


class TritonRouting:
    def route(self, scores: Tensor, active: int) -> Routing:
        token_count, expert_count = scores.shape
        blocks = cdiv(token_count, _BLOCK_TOKENS)
        sizes = (expert_count, active, _BLOCK_TOKENS, next_power_of_2(expert_count))
        experts = scores.new_empty(token_count, active, dtype=torch.int64)
        slots = scores.new_empty(token_count, active, dtype=torch.int32)
        tokens = slots.new_empty(token_count * active)
        bounds = slots.new_empty(expert_count + 1)
        counts = slots.new_empty(expert_count * blocks)
        _choose[(blocks,)](scores, experts, counts, token_count, scores.stride(0), *sizes)
        _assign_slots[(blocks,)](
            experts, counts.cumsum(0, dtype=torch.int32), slots, tokens, bounds, token_count, *sizes
        )
        return Routing(experts, slots, tokens, bounds)
