"""Whether this torch build supports a GPU, and allocator settings that make a run's memory predictable."""

import os
import re
import warnings
from collections.abc import Sequence

import torch


def build_problem(name: str, capability: tuple[int, int], architectures: Sequence[str]) -> str | None:
    """With the wrong build, torch sees the GPU and fails at its first operation."""
    for architecture in architectures:
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)[af]?", architecture):
            built = (int(found[2]), int(found[3]))
            # Machine code serves later GPUs of its generation; PTX is compiled for any later GPU.
            if built <= capability and (found[1] == "compute" or built[0] == capability[0]):
                return None
    return (
        f"torch {torch.__version__} has no code for {name} (sm_{capability[0]}{capability[1]}), only for "
        f"{', '.join(architectures)}. Run launch/install.sh, which picks a build that has it."
    )


def check_build(device: torch.device) -> str | None:
    gpu = torch.cuda.get_device_properties(device)
    return build_problem(gpu.name, (gpu.major, gpu.minor), torch.cuda.get_arch_list())


def use_expandable_segments(device: torch.device) -> None:
    """Blocks of fixed size fragment when micro-batches differ in length, by gigabytes that no plan can foresee."""
    chosen = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if "expandable_segments" in chosen or "backend" in chosen:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # the torch builds for old GPUs lack the newer function
        try:
            torch.cuda.memory._set_allocator_settings(f"{chosen},expandable_segments:True".lstrip(","))
            torch.empty(2 << 20, dtype=torch.uint8, device=device)
        except RuntimeError:  # some virtual GPUs cannot map memory that way
            torch.cuda.memory._set_allocator_settings(f"{chosen},expandable_segments:False".lstrip(","))


def limit_allocator(device: torch.device, size: int) -> None:
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0), device)
