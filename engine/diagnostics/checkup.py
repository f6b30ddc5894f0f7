"""The checks of `lorafleet doctor`. Unlike those before a run, they go on after a failure and use no stored result."""

import subprocess
from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import torch
import triton

from engine.errors import TrainingError, first_line
from engine.hardware.cuda import check_build
from engine.hardware.host import available_memory
from engine.hardware.profile import GIB, KERNEL_NAMES, AttentionBackend, GpuProfile, choose_dtype, dtype_name
from engine.hardware.timing import measured_speed
from engine.kernels.attention.packed import attend
from engine.kernels.attention.segments import Segments
from engine.kernels.selftest.results import CannotTest, failed_kernels
from engine.parallel.links import LinkTest
from engine.parallel.ranks import Ranks
from engine.planner.description import describe_links, describe_speed
from engine.training.setup.kernel_checks import describe_failures

# Beyond this many ranks, only the links between neighbours are tested.
_MOST_RANKS_FOR_ALL_PAIRS = 16
# A GPU without these kernels takes another path, so their PyTorch fallbacks do not run either.
_OPTIONAL_KERNELS = {"fp8", "glu_lora"}
# Of the GPU's attention against plain PyTorch's, relative to the gradient's norm.
_ATTENTION_TOLERANCE = 0.05


class Finding(NamedTuple):
    fine: bool
    text: str


def examine(ranks: Ranks) -> list[Finding]:
    """Every rank calls it, and gets the findings of all."""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    findings = [Finding(True, f"torch {torch.__version__} ({build}), Triton {triton.__version__}")]
    on_gpu = ranks.device.type == "cuda"
    own_problem = check_build(ranks.device) if on_gpu else _invisible_gpus_problem()
    problems = [problem for problem in dict.fromkeys(ranks.gather(own_problem)) if problem]
    if problems:  # nothing else can be tested
        return findings + [Finding(False, problem) for problem in problems]
    if on_gpu:
        measured_speed(ranks.device, again=True)
    gpus = ranks.gather(GpuProfile.detect(ranks.device, ranks.node_size))
    dtype = choose_dtype("auto", gpus)
    own_findings = list(_examine_rank(ranks, gpus[ranks.rank], dtype))
    for rank, rank_findings in enumerate(ranks.gather(own_findings)):
        findings += [Finding(finding.fine, f"rank {rank}: {finding.text}") for finding in rank_findings]
    findings.append(Finding(True, f"dtype: auto selects {dtype_name(dtype)}"))
    if ranks.size > 1:
        findings.append(_examine_links(ranks, gpus))
    return findings


def _invisible_gpus_problem() -> str | None:
    """On a rank where torch sees no GPU, say so if the machine does have some."""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not listed.startswith("GPU"):
        return None
    cause = "CUDA_VISIBLE_DEVICES hides them, or the driver is too old" if torch.version.cuda else "it has no CUDA"
    return f"nvidia-smi lists GPUs that torch does not see: {cause}. launch/install.sh picks a build that suits them."


def _examine_rank(ranks: Ranks, gpu: GpuProfile, dtype: torch.dtype) -> Iterator[Finding]:
    if ranks.local_rank == 0:
        yield Finding(True, f"{available_memory() / GIB:.1f} GiB of host memory are available on its node")
    if gpu.capability is None:
        yield Finding(True, "no GPU, so training runs on the CPU in plain PyTorch")
        return
    major, minor = gpu.capability
    yield Finding(True, f"{gpu.name}, sm_{major}{minor}, {(gpu.memory + gpu.context) / GIB:.1f} GiB free")
    yield Finding(True, describe_speed(gpu.speed))
    yield from _examine_kernels(gpu, ranks.device, dtype)
    if problem := _attention_problem(gpu, ranks.device, dtype):
        yield Finding(False, f"{gpu.attention} attention {problem}. Run launch/install.sh for another torch build.")
    else:
        yield Finding(True, f"{gpu.attention} attention works")


def _examine_kernels(gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    try:
        failures = failed_kernels(gpu.triton_kernels, gpu, device, dtype, again=True)
    except CannotTest as error:
        yield Finding(False, f"no second process can use the GPU: {error}. Check its compute mode and memory.")
        return
    passed = gpu.triton_kernels - set(failures)
    unused = _OPTIONAL_KERNELS - gpu.triton_kernels
    fallbacks = KERNEL_NAMES - unused - passed
    yield Finding(True, f"Triton kernels: {_listed(passed)}. PyTorch fallbacks: {_listed(fallbacks)}")
    if failures:
        yield Finding(
            False,
            f"{describe_failures(failures)}. Their slower PyTorch fallbacks will run. "
            "Triton needs gcc, Python's headers, and the torch build that launch/install.sh picks.",
        )


def _attention_problem(gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> str | None:
    qkv = torch.randn(512, 8, 128).to(device, dtype).requires_grad_()
    rows = Segments.of([256, 256], device)

    def gradient(backend: AttentionBackend) -> torch.Tensor:
        q, k, v = qkv.split([4, 2, 2], dim=1)
        output = attend(q, k, v, rows, None, backend)
        return torch.autograd.grad(output.square().sum(), qkv)[0].float()

    try:
        actual = gradient(gpu.attention)
        expected = gradient("plain")
    except RuntimeError as error:
        return f"fails: {first_line(error)}"
    is_close = (actual - expected).norm() <= _ATTENTION_TOLERANCE * expected.norm()
    return None if is_close else "gives wrong gradients"


def _examine_links(ranks: Ranks, gpus: list[GpuProfile]) -> Finding:
    if ranks.size <= _MOST_RANKS_FOR_ALL_PAIRS:
        pairs = list(combinations(range(ranks.size), 2))
    else:
        pairs = list(pairwise(range(ranks.size)))
    test = LinkTest(ranks, [gpu.name for gpu in gpus])
    try:
        speeds = test.measure(with_neighbours=True)
        test.try_pairs(pairs)
    except TrainingError as error:
        return Finding(False, str(error))
    intact = f"test data arrives intact in collectives and in direct transfers ({len(pairs)} pairs of ranks)"
    return Finding(True, f"links: {intact}; {describe_links(speeds)}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "none"
