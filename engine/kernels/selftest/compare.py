"""Compares Triton kernels with their PyTorch references, and prints one line of result for each operation.

results.py runs this as a child process, because a compiler that fails may abort the process.

usage: python -m engine.kernels.selftest.compare DEVICE DTYPE MAJOR MINOR NAME...
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import first_line
from engine.hardware.data_sheets import CPU_SPEED
from engine.hardware.profile import DTYPES, GpuProfile
from engine.kernels import select_kernels
from engine.kernels.selftest.operations import exercise

# Starts each line that is meant for the parent process, since compilers print too.
MARK = "@selftest"
READY = "ready"
PASSED = "passed"
# This is to catch garbage, not to grade rounding.
_TOLERANCE = 0.03


def _compare(name: str, gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> str:
    """PASSED, or the reason why the operation failed."""
    try:
        results = exercise(name, select_kernels("triton", gpu, dtype), device, dtype)
        references = exercise(name, select_kernels("torch", gpu, dtype), device, dtype)
        all_close = all(_is_close(*pair) for pair in zip(results, references, strict=True))
    except Exception as error:  # compilers raise classes of their own
        return first_line(error)
    return PASSED if all_close else "its results are wrong"


def _is_close(result: Tensor, reference: Tensor) -> bool:
    return bool((result.float() - reference.float()).norm() <= _TOLERANCE * reference.float().norm())


def main(arguments: Sequence[str]) -> None:
    device_name, dtype_name, major, minor, *names = arguments
    device = torch.device(device_name)
    dtype = DTYPES[dtype_name]
    gpu = GpuProfile.of_gpu("", 0, (int(major), int(minor)), CPU_SPEED)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    print(MARK, READY, flush=True)
    for name in names:
        result = _compare(name, gpu, device, dtype)
        print(MARK, result, flush=True)
        if result != PASSED:
            return  # the failure may have left CUDA unusable, and the next kernel would get the blame


if __name__ == "__main__":
    main(sys.argv[1:])
