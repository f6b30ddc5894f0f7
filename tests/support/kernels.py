"""Kernel test helpers. In fp32 a kernel must equal the formula; in 16 bits it may err twice as much as PyTorch."""

import pytest
import torch

from engine.hardware.profile import GpuProfile
from engine.kernels import select_kernels
from tests.support.reference import DEVICE, error

DTYPES = [
    pytest.param(torch.float32, id="fp32"),
    pytest.param(torch.float16, id="fp16", marks=pytest.mark.gpu),
    pytest.param(torch.bfloat16, id="bf16", marks=pytest.mark.gpu),
]


def every_version(test):
    return pytest.mark.parametrize("kind", ["triton", "torch"])(pytest.mark.parametrize("dtype", DTYPES)(test))


def kernels(kind):
    return select_kernels(kind, GpuProfile.detect(DEVICE), torch.float32)


def random(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def inset(values):
    """A copy inside a larger buffer of NaN, as a layer passes tensors that have spare columns."""
    buffer = values.new_full((len(values) + 1, values.shape[1] + 16), torch.nan)
    return buffer[:-1, : values.shape[1]].copy_(values)


def poisoned(rows, columns, dtype):
    """An output buffer of NaN, so that any element that a kernel fails to write shows."""
    return inset(torch.full((rows, columns), torch.nan, dtype=dtype, device=DEVICE))


def assert_accurate(results, formula, *inputs):
    """`formula` is plain PyTorch. It runs on the inputs as they are, and in float64 for the reference."""
    exact = formula(*(x.double() for x in inputs))
    for result, plain, reference in zip(results, formula(*inputs), exact, strict=True):
        bar = 1e-5 if inputs[0].dtype == torch.float32 else 2 * error(plain, reference)
        assert error(result, reference) <= bar
        if result._base is not None and result._base.shape[-1] == result.shape[-1] + 16:
            assert result._base[:, -16:].isnan().all(), "wrote beyond its columns"
