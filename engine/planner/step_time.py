"""How long a step takes. It only has to rank layouts, so it is simple: products, memory traffic, links and Python."""

import math
from collections.abc import Sequence

from engine.families.family import BlockSpec
from engine.hardware.data_sheets import NVLINK
from engine.hardware.profile import GpuProfile
from engine.parallel.layout import fewest_micro_batches
from engine.planner.job import Job
from engine.planner.memory import RankPlacement

# Measured on an H100: how much slower than a large product each attention back end does an operation; the passes that
# the other kernels make over a layer's activations; and the least time that Python needs for a layer.
_ATTENTION_SLOWDOWN = {"cudnn": 1.6, "flash": 2.5, "efficient": 5.0, "plain": 2.0}
_PASSES_OVER_ACTIVATIONS = 7
_PYTHON_SECONDS = 4e-3
_FP8_GAIN = 1.4  # with its passes over the activations
# Assumed.
_NETWORK = 3e9  # bytes a second between nodes
_TENSOR_CORE_GAIN = 8  # over fp32
_NOT_HIDDEN = 0.1


def micro_batches(job: Job, rows: float, budget: int, stages: int) -> tuple[int, float]:
    """How many a replica makes of this many usual rows, and their tokens."""
    tokens = rows * job.workload.mean
    count = max(math.ceil(rows / max(budget // job.workload.mean, 1)), fewest_micro_batches(stages, rows, tokens))
    return count, max(tokens / count, job.workload.mean)


def python_bound_tokens(job: Job, gpu: GpuProfile) -> int:
    """Beyond this many, a layer's products alone outlast Python's calls."""
    return math.ceil(_PYTHON_SECONDS * _flops(job, gpu) / (4 * job.spec.layer_size))


def rank_seconds(job: Job, placement: RankPlacement, kept: int, tokens: float) -> float:
    """One micro-batch's forward and backward."""
    spec, gpu, item = job.spec, placement.gpu, job.dtype.itemsize
    has_tensor_cores = gpu.capability is not None and gpu.capability >= (7, 0)
    flops = _flops(job, gpu)
    products = 4 * spec.layer_size * tokens / flops
    attended = min(job.workload.attended, 2 * (spec.window or math.inf))
    slowdown = _ATTENTION_SLOWDOWN[gpu.attention if has_tensor_cores else "plain"]
    attention = products * slowdown * attended / spec.attention_parity
    activations = tokens * item * (6 * spec.hidden + 2 * spec.intermediate)
    weights = 2 * job.dense_layer_bytes * (2 if job.decodes else 1)
    traffic = (_PASSES_OVER_ACTIVATIONS * activations + weights) / gpu.speed.bandwidth
    keeping = products + attention + traffic
    # Recomputing leaves the down projection out, unless a norm follows it.
    skips_down = isinstance(spec, BlockSpec) and not spec.family.sandwich
    again = (
        products / 2 * (1 - spec.hidden * spec.intermediate / spec.layer_size * skips_down) + (attention + traffic) / 4
    )
    gathers = (
        2
        * job.frozen_bytes[1]
        * (placement.shards - 1)
        / placement.shards
        / _collective_rate(job, placement, placement.shards)
    )

    def overlapped(compute: float) -> float:
        """Python and the next layer's gather run beside the GPU's work, but are never wholly hidden."""
        *hidden, longest = sorted([compute, gathers, _PYTHON_SECONDS])
        return longest + _NOT_HIDDEN * sum(hidden)

    total = kept * overlapped(keeping) + (placement.layers - kept) * overlapped(keeping + again)
    if placement.is_last:
        total += 4 * spec.vocab * spec.hidden * tokens / flops
    return total + (2 * tokens * spec.hidden * item / _neighbour_rate(job, placement) if placement.stages > 1 else 0)


def replica_seconds(
    job: Job, placements: Sequence[RankPlacement], kept: Sequence[int], rows: float, budget: int
) -> float:
    """A step of one replica, whose seats are a pipeline's stages, or just one."""
    count, tokens = micro_batches(job, rows, budget, len(placements))
    stages = [
        rank_seconds(job, placement, its_kept, tokens) for placement, its_kept in zip(placements, kept, strict=True)
    ]
    # Each wave fills the pipeline and drains it. In between, the slowest stage sets the pace.
    waves, placement = math.ceil(count / placements[0].wave), placements[0]
    passes = waves * sum(stages) + (count - waves) * max(stages)
    trained = job.adapter_values[placement.layers] + len(job.definition.vocabulary.trained) * job.spec.hidden
    return passes + 8 * trained * (placement.replicas - 1) / placement.replicas / _collective_rate(
        job, placement, len(job.gpus)
    )


def _flops(job: Job, gpu: GpuProfile) -> float:
    if job.definition.quantize == "fp8":
        return gpu.speed.flops * _FP8_GAIN
    loses_tensor_cores = job.dtype.itemsize == 4 and gpu.capability is not None and gpu.capability >= (7, 0)
    return gpu.speed.flops / (_TENSOR_CORE_GAIN if loses_tensor_cores else 1)


def _collective_rate(job: Job, placement: RankPlacement, span: int) -> float:
    """Bytes a second that each rank receives, in groups of `span` consecutive ranks."""
    if job.links is None:
        return _assumed_rate(job, placement, span)
    within = [rate for first, rate in enumerate(job.links.neighbours) if (first + 1) % span]
    return min(within) if within and span < len(job.gpus) else job.links.collective


def _neighbour_rate(job: Job, placement: RankPlacement) -> float:
    """Of the slowest link that this stage has in any pipeline."""
    if job.links is None:
        return _assumed_rate(job, placement, placement.stages)
    own = [stage for stage in (placement.stage - 1, placement.stage) if 0 <= stage < placement.stages - 1]
    rates = [rate for first, rate in enumerate(job.links.neighbours) if first % placement.stages in own]
    return min(rates, default=job.links.collective)


def _assumed_rate(job: Job, placement: RankPlacement, span: int) -> float:
    """From the data sheet, between the ranks of a run of `span` while all of them send."""
    rate = placement.gpu.speed.link
    if rate < NVLINK:
        # Over PCIe, copies cross the host twice, and more GPUs get fewer lanes each.
        rate /= min(max(span, 3), 8)
    return min(rate, _NETWORK) if span > job.node_size else rate
