"""Runs the Triton kernels' self-test on every rank's GPU, so that a kernel that fails there is never used."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.kernels import wanted_in_triton
from engine.kernels.selftest.results import CannotTest, failed_kernels
from engine.parallel.ranks import Ranks
from engine.training.setup.cluster import Cluster

log = logging.getLogger(__name__)

# A model does not list these, which do parts of LoRA's work.
_WITH_LORA = frozenset({"staging", "glu_lora"})


class _Outcome(NamedTuple):
    failures: dict[str, str]  # the reason, by the kernel's name
    warning: str | None = None


def without_failing_kernels(
    cluster: Cluster, settings: ModelSettings, used: frozenset[str], dtype: torch.dtype
) -> Cluster:
    """The cluster, with each GPU's profile listing only the Triton kernels that have not failed on it.

    Only those that the model has `used` are tested, since each takes seconds to compile.
    """
    ranks = cluster.ranks
    own_gpu = cluster.gpus[ranks.rank]
    names = wanted_in_triton(settings.kernels, own_gpu, dtype) & (used | _WITH_LORA)
    outcomes = ranks.gather(_test_own_gpu(ranks, own_gpu, names, dtype))
    gpus = []
    for rank, (gpu, outcome) in enumerate(zip(cluster.gpus, outcomes, strict=True)):
        if outcome.warning:
            log.warning("%s", outcome.warning)
        if outcome.failures:
            problem = f"rank {rank} ({gpu.name}): {describe_failures(outcome.failures)}"
            if settings.kernels == "triton":
                raise InputError(f"kernels: triton, but on {problem}. Use kernels: auto, which falls back to PyTorch.")
            log.warning("On %s. The PyTorch fallbacks run instead; `lorafleet doctor` tests again.", problem)
        gpus.append(replace(gpu, triton_kernels=gpu.triton_kernels - set(outcome.failures)))
    return replace(cluster, gpus=tuple(gpus))


def describe_failures(failures: Mapping[str, str]) -> str:
    """Kernels that have failed for the same reason are named together."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in failures.items():
        names_by_reason.setdefault(reason, []).append(name)
    return "; ".join(
        f"the self-test of {', '.join(names)} failed: {reason}" for reason, names in names_by_reason.items()
    )


def _test_own_gpu(ranks: Ranks, gpu: GpuProfile, names: frozenset[str], dtype: torch.dtype) -> _Outcome:
    if gpu.capability is None:
        return _Outcome({})
    try:
        return _Outcome(failed_kernels(names, gpu, ranks.device, dtype))
    except CannotTest as error:  # such as on a GPU in exclusive mode
        warning = f"Rank {ranks.rank} ({gpu.name}): the kernels go untested, as their test cannot start: {error}."
        return _Outcome({}, warning)
