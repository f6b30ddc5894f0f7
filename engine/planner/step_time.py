"""How long a step takes. It only has to rank layouts, so it is simple: the layers' declared work, links and Python."""

import math
from collections.abc import Callable, Sequence

from engine.hardware.data_sheets import NVLINK
from engine.hardware.profile import GpuProfile
from engine.layers.cache.storage import CacheShape
from engine.layers.cost import BatchShape, LayerCost, Work
from engine.layers.head import head_work
from engine.parallel.layout import RankPlacement, fewest_micro_batches
from engine.planner.host_copies import HostCopies, host_rate
from engine.planner.job import Job
from engine.planner.memory import Recompute, adapter_values, decodes_in_graph, mode_cost, state_bytes

_PYTHON_SECONDS = 4e-3  # the least that Python needs for a layer, measured beside an H100
# Reads and writes of a flat buffer in a step, beside the optimizer's state: the norm, clipping, the update, clearing.
_PASSES_OVER_ADAPTERS = 7
# Assumed.
_PYTHON_SECONDS_IN_FORWARD = _PYTHON_SECONDS / 3
_NETWORK = 3e9  # bytes per second between nodes
_TENSOR_CORE_GAIN = 8  # over fp32
_LARGE_STEP = 1.25  # its tokens, against the usual step's
_NOT_HIDDEN = 0.1  # of work that runs beside other work


def micro_batches(job: Job, rows: float, budget: int, stages: int) -> tuple[int, float]:
    """How many a replica makes of this many usual rows, and the tokens of each."""
    workload = job.timed_workload
    fewest = fewest_micro_batches(stages, rows, rows * workload.mean, job.spec.has_experts)
    count = max(math.ceil(rows / workload.rows_within(budget)), fewest)
    return count, workload.tokens_of(max(rows / count, 1))


def python_bound_tokens(job: Job, gpu: GpuProfile) -> int:
    """Beyond this many, the matmuls alone outlast Python's calls. Python runs ahead during the LM head's too."""
    spec = job.spec
    speedup = job.cost_on(gpu).context.storage.format.matmul_speedup
    flops_per_token = 4 * spec.mean_active_weights / speedup + head_work(spec, 1).flops / spec.layers
    return math.ceil(_PYTHON_SECONDS * _flops_per_second(job, gpu) / flops_per_token)


def rank_seconds(
    job: Job, placement: RankPlacement, recompute: Recompute, tokens: float, budget: int, adapters: float = 1
) -> float:
    """The forward and backward of a micro-batch, or of a group in which each of `adapters` has so many tokens."""
    if not job.trains:
        return _next_token_seconds(job, placement)
    gpu = placement.gpu
    workload = job.timed_workload
    members = micro_batches(job, round(workload.rows_in(tokens)), budget, stages=1)[0] if placement.group > 1 else 1
    members = round(members * adapters)
    tokens *= adapters
    shape = workload.usual_shape(tokens / members).in_group_of(round(tokens)).split_over(placement.context)
    model = job.cost_on(gpu)
    costs = model.of_pass(shape).layers
    mode = mode_cost(job, placement, shape)
    gathering = mode.gathered / len(placement.layers) / _collective_rate(job, placement, placement.shards)

    def seconds_of(layers: range, work_of: Callable[[LayerCost], Work]) -> float:
        """Python and the next layer's gather run beside the GPU's work, but are never wholly hidden.

        Python runs ahead of the GPU, so what counts is the work of the average layer.
        """
        shares = [work_of(costs[kind.last]) * (kind.layers / len(layers)) for kind in model.kinds_in(layers)]
        work = sum(shares, start=Work())
        on_gpu = _seconds(job, gpu, work) + work.traded / _collective_rate(job, placement, placement.context)
        *shorter, longest = sorted([on_gpu, gathering, members * _PYTHON_SECONDS])
        return len(layers) * (longest + _NOT_HIDDEN * sum(shorter))

    total = seconds_of(recompute.keeping(placement.layers), lambda cost: cost.work)
    total += seconds_of(recompute.recomputing(placement.layers), lambda cost: cost.work + cost.recompute_work)
    # With frozen weights, forward is about half of the work.
    forward = seconds_of(placement.layers, lambda cost: cost.work) / 2
    backward = total - forward
    copies = HostCopies.of(job, placement, recompute, shape)
    total += copies.delay(forward, in_backward=False) + copies.delay(backward, in_backward=True)
    if job.definition.balancing_coefficient:
        # The pass that counts the routers' choices.
        total += forward + copies.delay(forward, in_backward=False)
    if placement.is_last:
        total += _seconds(job, gpu, head_work(job.spec, tokens / placement.context))
    if mode.sent:
        total += mode.sent / _neighbour_rate(job, placement)
    return total


def replica_seconds(
    job: Job, placements: Sequence[RankPlacement], recompute: Sequence[Recompute], rows: float, budget: int
) -> float:
    """A step of one replica, whose ranks are a pipeline's stages, or just one."""
    if not job.trains:
        return sum(_next_token_seconds(job, placement) for placement in placements)
    first = placements[0]
    count, tokens = micro_batches(job, rows, first.group * budget, len(placements))
    # A sweep's adapters go through in teams, each of which shares its fetches.
    in_team = max(first.group // math.ceil(_LARGE_STEP * tokens / budget), 1)
    teams = math.ceil(job.at_once / in_team)
    stages = [
        rank_seconds(job, *rank, tokens, budget, job.at_once / teams)
        for rank in zip(placements, recompute, strict=True)
    ]
    # The slowest stage sets the pace. The pipeline is taken to fill and drain once for a step of all the adapters.
    passes = (sum(stages) + (teams * count - 1) * max(stages)) / job.at_once
    return passes + _update_seconds(job, first, tokens)


def sampling_seconds(job: Job, stages: Sequence[RankPlacement], at_once: int) -> float:
    """One replica's part of a step's sampling, if every answer runs to its limit. The stages take turns."""
    load = job.sampling
    assert load
    replicas = stages[0].replicas
    answers = load.answers_for(replicas)
    rounds = math.ceil(answers / at_once)
    rows = math.ceil(answers / rounds)
    # A prompt whose answers do not all have a row is prefilled again.
    prompts = max(load.prompts_for(replicas) // rounds, 1)
    length = math.ceil(load.mean_prompt)
    prefill = BatchShape(prompts * length, prompts, length, length)
    decode = BatchShape.of([1] * rows)
    context = length + load.new_tokens // 2
    seconds = 0.0
    for stage in stages:
        # Rows share their prompt's keys and values, but each reads them.
        cached = job.cost_on(stage.gpu).cache_bytes(stage.layers, CacheShape(rows, rows * context, context), decode)
        token = _forward_seconds(job, stage, decode, cached, decodes_in_graph(job, stage))
        seconds += _forward_seconds(job, stage, prefill) + (load.new_tokens - 1) * token
    return rounds * seconds / load.steps


def _forward_seconds(
    job: Job, placement: RankPlacement, shape: BatchShape, cached: int = 0, is_replayed: bool = False
) -> float:
    """Of a pass that gives each row a token, and reads so many bytes of the cache."""
    model = job.cost_on(placement.gpu)
    costs = model.of_pass(shape).layers
    # With frozen weights, forward is about half of the work.
    work = sum((costs[kind.last].work * (kind.layers / 2) for kind in model.kinds_in(placement.layers)), start=Work())
    work += Work(traffic=cached)
    if placement.is_last:
        work += head_work(job.spec, shape.rows) * 0.5 + Work(traffic=model.embedding)
    in_python = 0 if is_replayed else len(placement.layers) * _PYTHON_SECONDS_IN_FORWARD
    *shorter, longest = sorted([_seconds(job, placement.gpu, work), in_python, _moving_seconds(job, placement)])
    sent = model.boundary_bytes(placement.layers.stop, shape.tokens)
    return longest + _NOT_HIDDEN * sum(shorter) + sent / _neighbour_rate(job, placement)


def _next_token_seconds(job: Job, placement: RankPlacement) -> float:
    """The step of a model that does not train."""
    weights = job.cost_on(placement.gpu).layer_weights.total(placement.layers)
    return weights / placement.gpu.speed.bandwidth + _moving_seconds(job, placement)


def _moving_seconds(job: Job, placement: RankPlacement) -> float:
    """All sharded or streamed weights cross the links in each of the sampler's passes, however few rows it has."""
    model = job.cost_on(placement.gpu)
    streamed = sum(job.streamed_units(placement).values())
    # With the embedding and the LM head.
    weights = model.layer_weights.total(placement.layers) + 2 * model.embedding
    gathered = weights * (placement.shards - 1) / placement.shards
    return streamed / host_rate(job, placement) + gathered / _collective_rate(job, placement, placement.shards)


def _update_seconds(job: Job, placement: RankPlacement, tokens: float) -> float:
    """Of summing the gradient over the replicas, and of the optimizer's step."""
    mode = mode_cost(job, placement, job.timed_workload.usual_shape(tokens))
    adapter_bytes = 4 * adapter_values(job, placement)[0]
    row_bytes = 4 * len(job.definition.vocabulary.trained) * job.spec.hidden
    sent = (mode.adapter_transfers * adapter_bytes + 2 * row_bytes) * (placement.replicas - 1) / placement.replicas
    update = Work(traffic=_PASSES_OVER_ADAPTERS * adapter_bytes + 2 * mode.adapter_state)
    seconds = sent / _collective_rate(job, placement, len(job.gpus)) + _seconds(job, placement.gpu, update)
    if placement.state_on_host:
        seconds += 2 * state_bytes(job, placement) / job.at_once / host_rate(job, placement)
    return seconds


def _seconds(job: Job, gpu: GpuProfile, work: Work) -> float:
    return work.flops / _flops_per_second(job, gpu) + work.traffic / gpu.speed.bandwidth


def _flops_per_second(job: Job, gpu: GpuProfile) -> float:
    loses_tensor_cores = gpu.has_tensor_cores and job.dtype.itemsize == 4
    return gpu.speed.flops / _TENSOR_CORE_GAIN if loses_tensor_cores else gpu.speed.flops


def _collective_rate(job: Job, placement: RankPlacement, span: int) -> float:
    """Bytes per second that each rank receives, in groups of `span` consecutive ranks."""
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
