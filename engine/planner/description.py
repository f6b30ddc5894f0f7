"""A plan as text, and as JSON."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from tabulate import tabulate

from engine.hardware.data_sheets import Speed
from engine.hardware.profile import GIB, dtype_name
from engine.kernels import wanted_in_triton
from engine.parallel.links import LinkSpeeds
from engine.planner.job import Job
from engine.planner.memory import Recompute
from engine.planner.offloading import streamed_bytes
from engine.planner.rank_plan import RankPlan
from engine.planner.search import Plan
from engine.weights.formats import DENSE, FORMATS


def describe(plan: Plan) -> str:
    job = plan.job
    if not job.trains:
        return "\n".join([f"{_headline(plan)}.", *_host_lines(plan)])
    rows = [_row(number, rank) for number, rank in enumerate(plan.ranks)]
    # The headings are an ordinary row, or tabulate would pad them beyond a terminal's width.
    table: list[list[Any]] = [list(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(
        [
            f"{_headline(plan)}. Memory is in GiB.",
            tabulate(table, tablefmt="plain", stralign="right", disable_numparse=True),
            *_sweep_lines(job),
            *_recompute_lines(plan),
            *_sampling_lines(plan),
            *_host_lines(plan),
            *_kernel_lines(plan),
            *job.definition.describe_trained(),
            *measurements(job),
            *_nccl_line(plan),
            f"Host memory: about {_gib(host_bytes(plan))} GiB per node ({_gib(plan.offloaded_bytes)} GiB pinned). "
            f"Checkpoint size: {job.checkpoint_bytes / GIB:.1f} GiB.",
            f"Speed: about {tokens_per_second(plan):,} tokens/s, an estimate from {_basis(job)}.",
        ]
    )


def as_json(plan: Plan) -> dict[str, Any]:
    ranks = []
    for rank in plan.ranks:
        gpu = rank.placement.gpu
        layers = rank.placement.layers
        peak = round((rank.memory.peak + gpu.context) / GIB, 3)
        ranks.append(
            {
                "gpu": gpu.name,
                "layers": [layers.start, layers.stop],
                "offload_weights": rank.placement.streamed,
                "peak_gib": peak,
            }
        )
    return {
        "parallel": plan.layout.name,
        "dtype": dtype_name(plan.job.dtype),
        "micro_batch_tokens": plan.ranks[0].budget,
        "micro_batches_per_fetch": plan.ranks[0].placement.group,
        "context_parallel": plan.layout.context,
        "host_gib": round(host_bytes(plan) / GIB, 3),
        "estimated_tokens_per_second": tokens_per_second(plan),
        "speeds_from": _basis(plan.job),
        "link_bytes_per_second": plan.job.links and asdict(plan.job.links),
        **({"answers_at_once": plan.answers_at_once} if plan.job.sampling else {}),
        **({"runs": len(plan.job.sweep), "runs_at_once": plan.job.at_once} if plan.job.sweep else {}),
        "ranks": ranks,
    }


def host_bytes(plan: Plan) -> int:
    """Of the node that takes the most."""
    job = plan.job
    return job.snapshot_bytes + max(
        streamed_bytes(job, node) + sum(rank.memory.host for rank in node) for node in plan.nodes
    )


def tokens_per_second(plan: Plan) -> int:
    """The estimate is good for two digits at most."""
    return round(float(f"{plan.job.workload.batch_size * plan.job.workload.mean / plan.seconds:.2g}"))


def measurements(job: Job) -> Iterator[str]:
    for (name, speed), members in groupby(range(len(job.gpus)), key=lambda n: (job.gpus[n].name, job.gpus[n].speed)):
        if speed.measured:
            yield f"{_ranks(members)} ({name}): measured {describe_speed(speed)}."
    if job.links:
        yield f"Links: measured {describe_links(job.links)}."


def describe_speed(speed: Speed) -> str:
    memory = f"{describe_rate(speed.bandwidth)} memory bandwidth"
    return f"{speed.flops / 1e12:.3g} TFLOP/s, {memory}, and {describe_rate(speed.host_link)} from the host"


def describe_links(links: LinkSpeeds) -> str:
    text = f"{describe_rate(links.collective)} in a broadcast to all ranks"
    if not links.neighbours:
        return text
    slowest = links.neighbours.index(min(links.neighbours))
    text += f", and {describe_rate(links.neighbours[slowest])} between ranks {slowest} and {slowest + 1}"
    if len(links.neighbours) > 1:
        text += f"; other neighbours reach {describe_rate(max(links.neighbours))}"
    return text


def describe_rate(bytes_per_second: float) -> str:
    unit, size = ("GB/s", 1e9) if bytes_per_second >= 1e9 else ("MB/s", 1e6)
    value = bytes_per_second / size
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def describe_recompute(recompute: Recompute, layers: int) -> str:
    text = f"{layers - recompute.kept} of {layers} layers recomputed"
    return f"{text}, {recompute.offloaded} of them offloaded" if recompute.offloaded else text


def _headline(plan: Plan) -> str:
    job = plan.job
    facts = [plan.layout.name, dtype_name(job.dtype)]
    if (storage_format := FORMATS[job.definition.quantize]) is not DENSE:
        facts.append(f"{storage_format.label} base")
    if job.spec.why_generic:
        facts.append("generic path")
    if 1 < plan.layout.shards < len(plan.ranks):
        facts.append(f"sharded over {plan.layout.shards} ranks")
    if plan.layout.context > 1:
        facts.append(f"context parallel over {plan.layout.context} ranks")
    if job.trains:
        facts.append(f"micro-batches of up to {plan.ranks[0].budget:,} tokens")
    if (group := plan.ranks[0].placement.group) > 1:
        facts.append(f"{group} micro-batches for each fetch of the weights")
    return ", ".join(facts)


def _row(number: int, rank: RankPlan) -> dict[str, object]:
    gpu = rank.placement.gpu
    memory = rank.memory
    layers = rank.placement.layers
    kept, offloaded = rank.usual
    return {
        "rank": number,
        "GPU": gpu.name,
        "layers": f"{layers[0]}-{layers[-1]}",
        "keep": kept,
        "recompute": len(layers) - kept - offloaded,
        "offload": offloaded,
        "weights": _gib(memory.weights),
        "training": _gib(memory.training),
        "activations": _gib(memory.passing),
        "buffers": _gib(memory.buffers),
        "other": _gib(memory.slack + gpu.context),
        "peak": _gib(memory.peak + gpu.context),
        "limit": _gib(gpu.memory + gpu.context),
    }


def _gib(size: int) -> str:
    return f"{size / GIB:.1f}"


def _sweep_lines(job: Job) -> Iterator[str]:
    runs = len(job.sweep)
    if runs < 2:
        return
    if job.at_once == runs:
        yield f"Sweep: all {runs} runs train at once."
    else:
        groups = math.ceil(runs / job.at_once)
        yield f"Sweep: {job.at_once} of {runs} runs at once, in {groups} groups. The base is loaded only once."
    if len(job.kinds) > 1:
        yield "The trainable parameters and the checkpoint size below are those of the largest adapter."


def _recompute_lines(plan: Plan) -> Iterator[str]:
    if any(rank.by_micro_batch and rank.usual.kept < len(rank.placement.layers) for rank in plan.ranks):
        yield "keep, recompute and offload count layers, for a full micro-batch. Smaller micro-batches recompute fewer."
    differing = [rank for rank in plan.ranks if rank.largest != rank.usual]
    if differing:
        rank = max(differing, key=lambda rank: len(rank.placement.layers) - rank.largest.kept)
        yield (
            f"A row that exceeds a micro-batch runs alone. The longest, of {plan.job.workload.longest[0]:,} tokens, "
            f"has {describe_recompute(rank.largest, len(rank.placement.layers))}."
        )


def _sampling_lines(plan: Plan) -> Iterator[str]:
    load = plan.job.sampling
    if not load:
        return
    replicas = len(plan.pipelines)
    where = f" on each of {replicas} replicas" if replicas > 1 else ""
    cache = max(rank.memory.sampling for rank in plan.ranks)
    yield (
        f"Sampling: {plan.answers_at_once:,} of {load.answers_for(replicas):,} answers at once{where}, "
        f"with a {_gib(cache)} GiB cache; about {plan.sampling_seconds / plan.seconds:.0%} of the step time."
    )
    if plan.fetches_weights:
        yield "Weights cross the links for every sampled token. A layout that keeps them in place samples much faster."


def _host_lines(plan: Plan) -> Iterator[str]:
    def on_host(rank: int) -> list[str]:
        placement = plan.ranks[rank].placement
        held = []
        if placement.streamed:
            size = _gib(streamed_bytes(plan.job, [plan.ranks[rank]]))
            ends = " and the embeddings" if placement.is_first or placement.is_last else ""
            held.append(f"the weights of {placement.streamed} of {len(placement.layers)} layers{ends} ({size} GiB)")
        if placement.state_on_host:
            held.append(f"the optimizer's state ({_gib(plan.ranks[rank].memory.host_state)} GiB)")
        return held

    for held, members in groupby(range(len(plan.ranks)), key=on_host):
        if held:
            numbers = list(members)
            verb = "offloads" if len(numbers) == 1 else "offload"
            yield f"{_ranks(numbers)} {verb} to host memory: {', and '.join(held)}."


def _kernel_lines(plan: Plan) -> Iterator[str]:
    job = plan.job
    used = job.definition.kernel_names

    def code_paths(rank: int) -> tuple[frozenset[str], str]:
        gpu = job.gpus[rank]
        return wanted_in_triton(job.settings.kernels, gpu, job.dtype), job.spec.attention_name(gpu)

    for (in_triton, attention), members in groupby(range(len(job.gpus)), key=code_paths):
        yield (
            f"{_ranks(members)}: Triton kernels: {_listed(used & in_triton)}. "
            f"PyTorch fallbacks: {_listed(used - in_triton)}. Attention: {attention}."
        )


def _nccl_line(plan: Plan) -> Iterator[str]:
    reserve = max(rank.placement.gpu.nccl for rank in plan.ranks)
    if reserve and not plan.job.opened:
        yield f"`other` includes up to {reserve / GIB:.1f} GiB reserved for NCCL. A real run measures NCCL's memory."


def _basis(job: Job) -> str:
    if job.gpus[0].capability is None:
        return "an assumed CPU speed"
    return "measurements" if all(gpu.speed.measured for gpu in job.gpus) else "data sheets"


def _ranks(members: Iterable[int]) -> str:
    first, *others = members
    return f"Ranks {first}-{others[-1]}" if others else f"Rank {first}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"
