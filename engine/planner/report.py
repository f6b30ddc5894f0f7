"""A plan as text, and as JSON."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from engine.hardware.profile import GIB, KERNEL_NAMES, dtype_name
from engine.kernels import wanted_in_triton
from engine.planner.search import Plan, RankPlan

_COLUMNS = "rank card layers keep recompute offload weights training activations buffers other peak of"


def describe(plan: Plan) -> str:
    job, arrangement = plan.job, plan.arrangement
    base = {"none": "", "nf4": ", NF4 base", "int8": ", int8 base", "fp8": ", FP8 base"}[
        job.blueprint.quantize
    ] + ", generic path" * job.is_generic
    copies = f", sharded over {arrangement.shards} ranks" if 1 < arrangement.shards < len(plan.ranks) else ""
    table = [_COLUMNS.split(), *(_row(plan, number, rank) for number, rank in enumerate(plan.ranks))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    nodes = [plan.ranks[first : first + job.node_size] for first in range(0, len(plan.ranks), job.node_size)]
    host = max(sum(rank.memory.host for rank in node) for node in nodes) / GIB
    pinned = max(sum(rank.memory.pinned for rank in node) for node in nodes) / GIB
    basis = "measured speeds" if all(card.speed.measured for card in job.cards) else "speeds that were not measured"
    return "\n".join(
        [
            f"{arrangement.name}, {dtype_name(job.dtype)}{base}{copies}, "
            f"micro-batches of up to {plan.ranks[0].budget:,} tokens. Memory is in GiB.",
            *("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in table),
            *_kernel_lines(plan),
            f"Host memory: about {host:.1f} GiB a node, {pinned:.1f} of it pinned. "
            f"A checkpoint takes {job.checkpoint_bytes / GIB:.1f}, there and on the disk.",
            f"Speed: about {_tokens_per_second(plan):,} tokens/s, an estimate from {basis}.",
        ]
    )


def as_json(plan: Plan) -> dict[str, Any]:
    ranks = [
        {"gpu": rank.seat.card.name, "layers": [layers.start, layers.stop], "peak_gib": round(_peak(rank), 3)}
        for rank in plan.ranks
        for layers in [plan.arrangement.stages[rank.seat.stage]]
    ]
    return {
        "parallel": plan.arrangement.name,
        "dtype": dtype_name(plan.job.dtype),
        "micro_batch_tokens": plan.ranks[0].budget,
        "estimated_tokens_per_second": _tokens_per_second(plan),
        "ranks": ranks,
    }


def _row(plan: Plan, number: int, rank: RankPlan) -> list[str]:
    card, memory, layers = rank.seat.card, rank.memory, plan.arrangement.stages[rank.seat.stage]
    counts = [rank.policies.count(policy) for policy in ("keep", "recompute", "offload")]
    sizes = [memory.weights, memory.training, memory.activations, memory.buffers, memory.slack + card.context]
    sizes += [memory.peak + card.context, card.memory + card.context]
    cells = [number, card.name, f"{layers[0]}-{layers[-1]}", *counts, *(f"{size / GIB:.1f}" for size in sizes)]
    return list(map(str, cells))


def _kernel_lines(plan: Plan) -> Iterator[str]:
    cards, setting = plan.job.cards, plan.job.settings.kernels
    used = KERNEL_NAMES - {"glu_lora", "staging"} - ({"rope", "norm", "glu"} if plan.job.is_generic else set())
    used -= set() if getattr(plan.job.spec, "score_cap", None) else {"softcap"}
    used -= set() if plan.job.blueprint.quantize == "fp8" else {"fp8"}
    kinds = groupby(range(len(cards)), key=lambda n: (wanted_in_triton(setting, cards[n]), cards[n].attention))
    for (in_triton, attention), members in kinds:
        first, *rest = members
        who = f"Ranks {first}-{rest[-1]}" if rest else f"Rank {first}"
        twins = _listed(sorted(used - in_triton))
        ours, kind = _listed(sorted(in_triton & used)), "transformers'" if plan.job.is_generic else attention
        yield f"{who}: Triton kernels: {ours}. PyTorch twins: {twins}. Attention: {kind}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"


def _peak(rank: RankPlan) -> float:
    return (rank.memory.peak + rank.seat.card.context) / GIB


def _tokens_per_second(plan: Plan) -> int:
    """Two digits are all that it deserves."""
    return round(float(f"{plan.job.workload.batch_size * plan.job.workload.mean / plan.seconds:.2g}"))
