"""The checks of `lorafleet doctor`. Unlike a run's preflight, they go on after a failure, and remember nothing old."""

import subprocess
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import torch
import triton

from engine.errors import TrainingError, first_line
from engine.hardware.cuda import check_build
from engine.hardware.host import available_memory
from engine.hardware.profile import GIB, KERNEL_NAMES, GpuProfile, choose_dtype, dtype_name
from engine.hardware.timing import measured_speed
from engine.kernels.attention import PackedRows, attend
from engine.kernels.selftest.results import CannotTest, failed_kernels
from engine.parallel.links import LinkTest
from engine.parallel.ranks import Ranks
from engine.planner.report import describe_links, describe_rate
from engine.training.setup.kernel_checks import describe_failures

_MOST_RANKS_FOR_ALL_PAIRS = 16

_EXTRA_KERNELS = {"fp8", "glu_lora"}  # a GPU that lacks them does not run their twins


class Finding(NamedTuple):
    fine: bool
    text: str


def examine(ranks: Ranks) -> list[Finding]:
    """The same findings on every rank."""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    findings = [Finding(True, f"torch {torch.__version__} ({build}), Triton {triton.__version__}")]
    on_gpu = ranks.device.type == "cuda"
    problems = [problem for problem in ranks.gather(check_build(ranks.device) if on_gpu else _unseen_gpus()) if problem]
    if problems:
        return findings + [Finding(False, problem) for problem in dict.fromkeys(problems)]
    if on_gpu:
        measured_speed(ranks.device, again=True)
    gpus = ranks.gather(GpuProfile.detect(ranks.device, ranks.node_size))
    dtype = choose_dtype("auto", gpus)
    mine = list(_examine_rank(ranks, gpus[ranks.rank], dtype))
    findings += [finding for each in ranks.gather(mine) for finding in each]
    findings.append(Finding(True, f"dtype: auto is {dtype_name(dtype)}"))
    if ranks.size > 1:
        findings.append(_examine_links(LinkTest(ranks, [gpu.name for gpu in gpus]), ranks.size))
    return findings


def _examine_links(test: LinkTest, ranks: int) -> Finding:
    pairs = list(combinations(range(ranks), 2) if ranks <= _MOST_RANKS_FOR_ALL_PAIRS else pairwise(range(ranks)))
    try:
        speeds = test.measure(with_neighbours=True)
        test.try_pairs(pairs)
    except TrainingError as error:
        return Finding(False, str(error))
    intact = f"a known pattern arrives intact in collectives, and directly within {len(pairs)} pairs of ranks"
    return Finding(True, f"links: {intact}; {describe_links(speeds)}")


def _unseen_gpus() -> str | None:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not listed.startswith("GPU"):
        return None
    cause = "CUDA_VISIBLE_DEVICES hides them, or the driver is too old" if torch.version.cuda else "it has no CUDA"
    return f"nvidia-smi lists GPUs that torch does not see: {cause}. launch/install.sh picks a build that suits them."


def _examine_rank(ranks: Ranks, gpu: GpuProfile, dtype: torch.dtype) -> Iterator[Finding]:
    who = f"rank {ranks.rank}"
    if ranks.local_rank == 0:
        yield Finding(True, f"{who}: {available_memory() / GIB:.1f} GiB of host memory are available on its node")
    if gpu.capability is None:
        yield Finding(True, f"{who}: no GPU, so it trains on the CPU with the kernels' PyTorch twins")
        return
    major, minor = gpu.capability
    yield Finding(True, f"{who}: {gpu.name}, sm_{major}{minor}, {(gpu.memory + gpu.context) / GIB:.1f} GiB free")
    speed = gpu.speed
    yield Finding(True, f"{who}: {speed.flops / 1e12:.3g} TFLOP/s, and {describe_rate(speed.bandwidth)} in a copy")
    try:
        failed = failed_kernels(gpu.triton_kernels, gpu, ranks.device, dtype, again=True)
    except CannotTest as error:
        yield Finding(False, f"{who}: no second process can use the GPU: {error}. Check its compute mode and memory.")
    else:
        passed = gpu.triton_kernels - set(failed)
        twins = ", ".join(sorted(KERNEL_NAMES - (_EXTRA_KERNELS - gpu.triton_kernels) - passed)) or "none"
        yield Finding(True, f"{who}: Triton kernels: {', '.join(sorted(passed)) or 'none'}. PyTorch twins: {twins}")
        if failed:
            remedy = "Their slower twins will run. Triton needs gcc, Python's headers, and the torch of install.sh."
            yield Finding(False, f"{who}: {describe_failures(failed)}. {remedy}")
    problem = _attention_problem(gpu, ranks.device, dtype)
    remedy = "Run launch/install.sh for another torch build."
    yield Finding(not problem, f"{who}: {gpu.attention} attention " + (f"{problem}. {remedy}" if problem else "works"))


def _attention_problem(gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> str | None:
    qkv, rows = torch.randn(512, 8, 128).to(device, dtype).requires_grad_(), PackedRows.of([256, 256], device)
    try:
        q, k, v = qkv.split([4, 2, 2], dim=1)
        outputs = [attend(q, k, v, rows, None, backend) for backend in (gpu.attention, "plain")]
        ours, plain = (torch.autograd.grad(out.square().sum(), qkv, retain_graph=True)[0].float() for out in outputs)
    except RuntimeError as error:
        return f"fails: {first_line(error)}"
    return None if (ours - plain).norm() <= 0.05 * plain.norm() else "gives wrong gradients"
