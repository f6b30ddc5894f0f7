"""A plan that fits, or a refusal that names the smallest changes that would."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import GIB, GpuProfile
from engine.model.spec import DecoderSpec
from engine.parallel.modes.registry import check_mode, most_ranks
from engine.planner.data_workloads import of_answers
from engine.planner.job import Job
from engine.planner.sampling import SamplingLoad
from engine.planner.search import Plan, best_plan, fits, leanest_that_fits

_LENGTH_STEP = 128
_NEW_TOKENS_STEP = 32
_LONGEST = 1 << 24
_RANKS_TO_TRY = (1024, 512, 256, 128, 64, 32, 16, 8)  # of LoRA
_MOST_ADDED_GPUS = 16
_HARDWARE_KEYS = (
    "recompute",
    "micro_batch_tokens",
    "parallel",
    "pipeline_stages",
    "context_parallel",
    "offload_weights",
    "kernels",
    "host_memory",
    "gpu_memory",
    "dtype",
)
_QUANTIZE = "quantize: nf4"

Change = Callable[[Job], Job]


def make_plan(job: Job) -> Plan:
    return checked(best_plan(job))


def checked(plan: Plan) -> Plan:
    if not plan.shortfall:
        return plan
    remedies = list(_remedies(plan.job))
    advice = f"It would fit with {'; or with '.join(remedies)}." if remedies else "Use a smaller model or larger GPUs."
    raise InputError(f"model {plan.job.definition.source.name} does not fit: {_shortage(plan)} {advice}")


def check_hardware_keys(settings: ModelSettings, spec: DecoderSpec, gpus: Sequence[GpuProfile]) -> None:
    ranks = len(gpus)
    check_mode(settings, spec, ranks)
    if settings.recompute == "offload":
        spec.require("recompute: offload", "Use recompute: all.")
    if settings.quantize == "fp8":
        if old := next((gpu for gpu in gpus if not gpu.fp8), None):
            raise InputError(
                f"quantize: fp8 needs compute capability 8.9 or newer, which {old.name} lacks. Use int8 or nf4."
            )
        spec.require("quantize: fp8", "Use int8 or nf4.")
    limits = settings.gpu_memory
    if not isinstance(limits, str) and len(limits) not in (1, ranks):
        raise InputError(f"gpu_memory: got {len(limits)} values for {ranks} ranks. Give one, or one for each rank.")


def _shortage(plan: Plan) -> str:
    number, rank = max(enumerate(plan.ranks), key=lambda item: item[1].shortfall)
    gpu = rank.placement.gpu
    if not rank.shortfall:
        return (
            f"what it offloads needs {max(plan.offloaded_bytes / GIB, 0.01):.2f} GiB of host memory per node, "
            f"and can have {plan.job.offload_limit / GIB:.2f}."
        )
    return (
        f"it is {max(rank.shortfall / GIB, 0.01):.2f} GiB short. "
        f"In the layout that needs the least memory ({plan.layout.name}), rank {number} ({gpu.name}) needs "
        f"{(rank.memory.peak + gpu.context) / GIB:.2f} GiB and has {(gpu.memory + gpu.context) / GIB:.2f}."
    )


def _remedies(job: Job) -> Iterator[str]:
    """Each single change that is enough, or else a combination with nothing to spare; and then more GPUs."""
    changes = _changes(job)

    def changed(names: Sequence[str]) -> Job:
        return functools.reduce(lambda so_far, name: changes[name](so_far), names, job)

    # The amount of host memory says more than `host_memory: auto` would.
    enough_alone = [name for name in changes if name != "host_memory: auto" and fits(changed([name]))]
    singles = [*_more_host_memory(job), *enough_alone, *_resizings(job)]
    names = list(changes)
    if singles:
        yield from singles
    elif fits(changed(names)):
        for name in reversed(changes):
            fewer = [other for other in names if other != name]
            if fits(changed(fewer)):
                names = fewer
        yield " and ".join(names)
    else:
        yield from (" and ".join([*names, resizing]) for resizing in _resizings(changed(names)))
    if gpus := _more_gpus(job):
        yield gpus
    elif _QUANTIZE in changes and (gpus := _more_gpus(changed([_QUANTIZE]))):
        yield f"{_QUANTIZE} and {gpus}"


def _changes(job: Job) -> dict[str, Change]:
    """Those that leave the numbers alone come first."""
    keys = [key for key in _HARDWARE_KEYS if getattr(job.settings, key) != "auto"]
    changes: dict[str, Change] = {f"{key}: auto": functools.partial(_on_auto, keys=[key]) for key in keys}
    if job.definition.quantize != "nf4" and not job.definition.already_quantized:
        changes[_QUANTIZE] = lambda job: _with_definition(job, quantize="nf4")
    if job.optimizer == "adamw":
        changes["optimizer: adamw_8bit"] = lambda job: replace(job, optimizer="adamw_8bit")
    if job.settings.train_embeddings == "all" and not job.definition.stored:
        fewer = replace(job.definition.vocabulary, trained=job.definition.vocabulary.new)
        name = f"train_embeddings: {'new' if fewer.trained else 'none'}"
        changes[name] = lambda job: _with_definition(job, vocabulary=fewer)
    return changes


def _resizings(job: Job) -> Iterator[str]:
    yield from _less_sampling(job, job.sampling) if job.sampling else _shorter_rows(job)
    lora = job.definition.lora
    ranks = [] if job.definition.stored or job.sweep else [rank for rank in _RANKS_TO_TRY if rank < lora.r]
    if rank := _first_that_fits(ranks, lambda rank: _with_definition(job, lora=lora.with_rank(rank))):
        yield f"lora_r: {rank}"


def _shorter_rows(job: Job) -> Iterator[str]:
    lengths = _multiples_below(min(job.workload.longest[0], job.definition.max_length + 1), _LENGTH_STEP)
    if length := _first_that_fits(lengths, lambda length: replace(job, workload=job.workload.cut_to(length))):
        yield f"max_length: {length}"


def _less_sampling(job: Job, load: SamplingLoad) -> Iterator[str]:
    def changed(new: SamplingLoad) -> Job:
        """With every prompt as long as the longest, so that what fits here fits the real ones."""
        prompts = [new.longest_prompt] * new.prompts
        workload = of_answers(prompts, new.prompts, new.answers, new.new_tokens, job.spec)
        return replace(job, workload=workload, sampling=new._replace(mean_prompt=new.longest_prompt))

    limits = _multiples_below(load.new_tokens, _NEW_TOKENS_STEP)
    if limit := _first_that_fits(limits, lambda limit: changed(load._replace(new_tokens=limit))):
        yield f"max_new_tokens: {limit}"
    if count := _first_that_fits(range(load.answers - 1, 1, -1), lambda count: changed(load._replace(answers=count))):
        yield f"num_generations: {count}"
    lengths = _multiples_below(load.longest_prompt, _LENGTH_STEP)
    if length := _first_that_fits(lengths, lambda length: changed(load._replace(longest_prompt=length))):
        yield f"prompts of up to {length:,} tokens"


def _multiples_below(limit: int, step: int) -> range:
    """The largest comes first."""
    return range(min(limit - 1, _LONGEST) // step * step, 0, -step)


def _more_host_memory(job: Job) -> Iterator[str]:
    def with_limit(tenths: int) -> Job:
        settings = job.settings.model_copy(update={"host_memory": tenths / 10})
        return replace(job, settings=settings, spare_host_memory=None)

    unlimited = replace(_on_auto(job, ["host_memory"]), spare_host_memory=None)
    if job.offload_limit == unlimited.offload_limit or not (plan := leanest_that_fits(unlimited)):
        return
    # Ranks get equal shares of the limit, so it may have to be well above what they take.
    most = math.ceil(20 * job.node_size * plan.offloaded_bytes / GIB)
    if not (tenths := _first_that_fits(range(1, most + 1), with_limit)):
        return
    needed = tenths / 10
    changes = []
    if not isinstance(job.settings.host_memory, str) and job.settings.host_memory < needed:
        changes.append(f"host_memory: {needed:g}")
    if (missing := needed - job.free_for_offloading / GIB) > 0:
        more = math.ceil(10 * missing) / 10
        changes.append(f"{more:g} GiB more free host memory on each node, to offload {needed:g} GiB")
    if changes:
        yield " and ".join(changes)


def _more_gpus(job: Job) -> str | None:
    gpu = job.gpus[-1]
    if gpu.capability is None:
        return None
    unlimited = _on_auto(job, ["gpu_memory", "pipeline_stages", "context_parallel"])
    most_added = _MOST_ADDED_GPUS
    if limit := most_ranks(job.settings, job.spec):
        most_added = min(most_added, limit - len(job.gpus))

    def with_more(count: int) -> Job:
        return replace(unlimited, found=job.gpus + (gpu,) * count, node_size=len(job.gpus) + count, links=None)

    counts = range(1, most_added + 1)
    # A long row gains only from counts that can share it, so those are searched on their own too.
    sharing = [count for count in counts if len(job.gpus) + count in job.spec.context_sizes]
    found = [count for values in (counts, sharing) if (count := _first_that_fits(values, with_more))]
    return f"{min(found)} more {gpu.name}" if found else None


def _first_that_fits(values: Sequence[int], changed: Callable[[int], Job]) -> int | None:
    """Of values that need less and less memory."""
    index = bisect_left(values, True, key=lambda value: fits(changed(value)))
    return values[index] if index < len(values) else None


def _on_auto(job: Job, keys: Sequence[str]) -> Job:
    return replace(job, settings=job.settings.model_copy(update=dict.fromkeys(keys, "auto")))


def _with_definition(job: Job, **values: Any) -> Job:
    return replace(job, definition=replace(job.definition, **values))
