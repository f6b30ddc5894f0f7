"""A plan as text, and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from engine.hardware.profile import GIB, KERNEL_NAMES, dtype_name
from engine.kernels import wanted_in_triton
from engine.parallel.links import LinkSpeeds
from engine.planner.job import Job
from engine.planner.search import Plan, RankPlan

_COLUMNS = "rank GPU layers keep recompute offload weights training activations buffers other peak of"


def describe(plan: Plan) -> str:
    job, layout = plan.job, plan.layout
    base = {"none": "", "nf4": ", NF4 base", "int8": ", int8 base", "fp8": ", FP8 base"}[
        job.definition.quantize
    ] + ", generic path" * job.is_generic
    copies = f", sharded over {layout.shards} ranks" if 1 < layout.shards < len(plan.ranks) else ""
    table = [_COLUMNS.split(), *(_row(plan, number, rank) for number, rank in enumerate(plan.ranks))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    nodes = [plan.ranks[first : first + job.node_size] for first in range(0, len(plan.ranks), job.node_size)]
    host = max(sum(rank.memory.host for rank in node) for node in nodes) / GIB
    pinned = max(sum(rank.memory.pinned for rank in node) for node in nodes) / GIB
    return "\n".join(
        [
            f"{layout.name}, {dtype_name(job.dtype)}{base}{copies}, "
            f"micro-batches of up to {plan.ranks[0].budget:,} tokens. Memory is in GiB.",
            *("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in table),
            *_kernel_lines(plan),
            *measurements(job),
            *_nccl_line(plan),
            f"Host memory: about {host:.1f} GiB a node, {pinned:.1f} of it pinned. "
            f"Checkpoint size: {job.checkpoint_bytes / GIB:.1f} GiB.",
            f"Speed: about {tokens_per_second(plan):,} tokens/s, an estimate from {_basis(job)}.",
        ]
    )


def as_json(plan: Plan) -> dict[str, Any]:
    ranks = [
        {"gpu": rank.placement.gpu.name, "layers": [layers.start, layers.stop], "peak_gib": round(_peak(rank), 3)}
        for rank in plan.ranks
        for layers in [plan.layout.stages[rank.placement.stage]]
    ]
    return {
        "parallel": plan.layout.name,
        "dtype": dtype_name(plan.job.dtype),
        "micro_batch_tokens": plan.ranks[0].budget,
        "estimated_tokens_per_second": tokens_per_second(plan),
        "speeds_from": _basis(plan.job),
        "link_bytes_per_second": plan.job.links and asdict(plan.job.links),
        "ranks": ranks,
    }


def measurements(job: Job) -> Iterator[str]:
    for (name, speed), members in groupby(range(len(job.gpus)), key=lambda n: (job.gpus[n].name, job.gpus[n].speed)):
        if speed.measured:
            copy = describe_rate(speed.bandwidth)
            yield f"{_ranks(list(members))} ({name}): measured {speed.flops / 1e12:.3g} TFLOP/s, and {copy} in a copy."
    if job.links:
        yield f"Links: measured {describe_links(job.links)}."


def describe_links(links: LinkSpeeds) -> str:
    text = f"{describe_rate(links.collective)} in a broadcast to all ranks"
    if not links.neighbours:
        return text
    slowest = links.neighbours.index(min(links.neighbours))
    text += f", and {describe_rate(links.neighbours[slowest])} between ranks {slowest} and {slowest + 1}"
    if len(links.neighbours) > 1:
        text += f"; other neighbours reach {describe_rate(max(links.neighbours))}"
    return text


def describe_rate(bytes_a_second: float) -> str:
    value, unit = (bytes_a_second / 1e9, "GB/s") if bytes_a_second >= 1e9 else (bytes_a_second / 1e6, "MB/s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _nccl_line(plan: Plan) -> Iterator[str]:
    reserve = max(rank.placement.gpu.nccl for rank in plan.ranks)
    if reserve and not plan.job.opened:
        yield f"Of `other`, up to {reserve / GIB:.1f} GiB is a reserve for NCCL. A run measures what NCCL takes."


def _basis(job: Job) -> str:
    if job.gpus[0].capability is None:
        return "an assumed CPU speed"
    return "measurements" if all(gpu.speed.measured for gpu in job.gpus) else "data sheets"


def _ranks(members: Sequence[int]) -> str:
    return f"Ranks {members[0]}-{members[-1]}" if len(members) > 1 else f"Rank {members[0]}"


def _row(plan: Plan, number: int, rank: RankPlan) -> list[str]:
    gpu, memory, layers = rank.placement.gpu, rank.memory, plan.layout.stages[rank.placement.stage]
    counts = [rank.policies.count(policy) for policy in ("keep", "recompute", "offload")]
    sizes = [memory.weights, memory.training, memory.activations, memory.buffers, memory.slack + gpu.context]
    sizes += [memory.peak + gpu.context, gpu.memory + gpu.context]
    cells = [number, gpu.name, f"{layers[0]}-{layers[-1]}", *counts, *(f"{size / GIB:.1f}" for size in sizes)]
    return list(map(str, cells))


def _kernel_lines(plan: Plan) -> Iterator[str]:
    gpus, setting = plan.job.gpus, plan.job.settings.kernels
    used = KERNEL_NAMES - {"glu_lora", "staging"} - ({"rope", "norm", "glu"} if plan.job.is_generic else set())
    used -= set() if getattr(plan.job.spec, "score_cap", None) else {"softcap"}
    used -= set() if plan.job.definition.quantize == "fp8" else {"fp8"}
    kinds = groupby(range(len(gpus)), key=lambda n: (wanted_in_triton(setting, gpus[n]), gpus[n].attention))
    for (in_triton, attention), members in kinds:
        who = _ranks(list(members))
        twins = _listed(sorted(used - in_triton))
        ours, kind = _listed(sorted(in_triton & used)), "transformers'" if plan.job.is_generic else attention
        yield f"{who}: Triton kernels: {ours}. PyTorch twins: {twins}. Attention: {kind}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"


def _peak(rank: RankPlan) -> float:
    return (rank.memory.peak + rank.placement.gpu.context) / GIB


def tokens_per_second(plan: Plan) -> int:
    """Two digits are all that it deserves."""
    return round(float(f"{plan.job.workload.batch_size * plan.job.workload.mean / plan.seconds:.2g}"))
