"""A plan that fits, or a refusal that names the smallest changes that would."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import GIB, GpuProfile
from engine.model.generic.spec import GenericSpec
from engine.parallel.modes.choice import check_mode
from engine.planner.job import Job
from engine.planner.search import Plan, best_plan, fits
from engine.weights.spec import ModelSpec

_LENGTH_STEP, _LONGEST = 128, 1 << 24
_MOST_ADDED_GPUS = 16
_HARDWARE_KEYS = (
    "recompute", "micro_batch_tokens", "parallel", "pipeline_stages", "kernels", "host_memory", "gpu_memory", "dtype",
)  # fmt: skip
_QUANTIZE = "quantize: nf4"


def make_plan(job: Job) -> Plan:
    return checked(best_plan(job))


def checked(plan: Plan) -> Plan:
    job = plan.job
    if not plan.shortfall:
        return plan
    number, rank = max(enumerate(plan.ranks), key=lambda item: item[1].shortfall)
    gpu, remedies = rank.placement.gpu, list(_remedies(job))
    advice = f"It would fit with {'; or with '.join(remedies)}." if remedies else "Use a smaller model or larger GPUs."
    raise InputError(
        f"model {job.definition.source.name} does not fit: it is {max(rank.shortfall / GIB, 0.01):.2f} GiB short. "
        f"In the leanest layout ({plan.layout.name}), rank {number} ({gpu.name}) needs "
        f"{(rank.memory.peak + gpu.context) / GIB:.2f} GiB and has {(gpu.memory + gpu.context) / GIB:.2f}. {advice}"
    )


def check_hardware_keys(settings: ModelSettings, spec: ModelSpec, gpus: Sequence[GpuProfile]) -> None:
    check_mode(settings, spec, ranks := len(gpus))
    if settings.quantize == "fp8" and (old := next((gpu for gpu in gpus if not gpu.fp8), None)):
        raise InputError(
            f"quantize: fp8 needs compute capability 8.9 or newer, which {old.name} lacks. Use int8 or nf4."
        )
    if settings.quantize == "fp8" and isinstance(spec, GenericSpec):
        raise InputError(f"quantize: fp8 needs the fused block, but {spec.reason}. Use int8 or nf4.")
    if not isinstance(limits := settings.gpu_memory, str) and len(limits) not in (1, ranks):
        raise InputError(f"gpu_memory: got {len(limits)} values for {ranks} ranks. Give one, or one for each rank.")


def _remedies(job: Job) -> Iterator[str]:
    """Each single change that is enough, or else a combination with nothing to spare; and then more GPUs."""
    changes = _changes(job)

    def changed(names: Sequence[str]) -> Job:
        return functools.reduce(lambda so_far, name: changes[name](so_far), names, job)

    if singles := [name for name in changes if fits(changed([name]))] + list(_resizings(job)):
        yield from singles
    elif fits(changed(names := list(changes))):
        for name in reversed(changes):
            if fits(changed(fewer := [other for other in names if other != name])):
                names = fewer
        yield " and ".join(names)
    else:
        yield from (" and ".join([*names, resizing]) for resizing in _resizings(changed(names)))
    if gpus := _more_gpus(job):
        yield gpus
    elif _QUANTIZE in changes and (gpus := _more_gpus(changed([_QUANTIZE]))):
        yield f"{_QUANTIZE} and {gpus}"


def _changes(job: Job) -> dict[str, Callable[[Job], Job]]:
    """Those that leave the numbers alone come first."""
    keys = [key for key in _HARDWARE_KEYS if getattr(job.settings, key) != "auto"]
    changes: dict[str, Callable[[Job], Job]] = {f"{key}: auto": functools.partial(_on_auto, keys=[key]) for key in keys}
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
    lengths = range(
        min(job.workload.longest[0] - 1, job.definition.max_length, _LONGEST) // _LENGTH_STEP * _LENGTH_STEP,
        0,
        -_LENGTH_STEP,
    )
    if length := _first(lengths, lambda length: replace(job, workload=job.workload.cut_to(length))):
        yield f"max_length: {length}"
    lora = job.definition.lora
    ranks = [] if job.definition.stored else [1 << power for power in range(10, 2, -1) if 1 << power < lora.r]
    if r := _first(ranks, lambda r: _with_definition(job, lora=replace(lora, r=r))):
        yield f"lora_r: {r}"


def _more_gpus(job: Job) -> str | None:
    gpu, unlimited = job.gpus[-1], _on_auto(job, ["gpu_memory", "pipeline_stages"])
    room = job.spec.layers - len(job.gpus) if job.settings.parallel == "pipeline" else _MOST_ADDED_GPUS
    counts = range(1, min(room, _MOST_ADDED_GPUS) + 1 if gpu.capability else 0)

    def with_more(count: int) -> Job:
        return replace(unlimited, found=job.gpus + (gpu,) * count, node_size=len(job.gpus) + count, links=None)

    count = _first(counts, with_more)
    return f"{count} more {gpu.name}" if count else None


def _first(values: Sequence[int], changed: Callable[[int], Job]) -> int | None:
    """Of values that need less and less memory, the first that fits."""
    index = bisect_left(values, True, key=lambda value: fits(changed(value)))
    return values[index] if index < len(values) else None


def _on_auto(job: Job, keys: Sequence[str]) -> Job:
    return replace(job, settings=job.settings.model_copy(update=dict.fromkeys(keys, "auto")))


def _with_definition(job: Job, **values: Any) -> Job:
    return replace(job, definition=replace(job.definition, **values))
