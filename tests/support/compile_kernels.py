"""Compiles, with no GPU, the kernels that each of these GPUs would launch. Prints their shared memory as JSON.

usage: python -m tests.support.compile_kernels GPU...
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.hardware.profile import GpuProfile, choose_dtype
from engine.kernels import select_kernels
from engine.kernels.selftest.operations import exercise


def compile_for(gpu):
    target = GPUTarget("cuda", 10 * gpu.capability[0] + gpu.capability[1], 32)
    shared = {}
    # Triton keeps compiled kernels by device, so each target poses as another one.
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: target.arch, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)

    def compile_in_place_of_launch(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            assert compiled.asm["cubin"]
            assert f".target sm_{target.arch}" in compiled.asm["ptx"]
            shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)

        return launch

    triton.JITFunction.__getitem__ = compile_in_place_of_launch
    dtype = choose_dtype("auto", [gpu])
    for name in gpu.triton_kernels:
        exercise(name, select_kernels("auto", gpu, dtype), torch.device("cpu"), dtype)
    return shared


if __name__ == "__main__":
    print(json.dumps({name: compile_for(GpuProfile.named(name)) for name in sys.argv[1:]}))
