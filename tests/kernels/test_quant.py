import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from engine.kernels.quant import Nf4
from engine.model.frozen import quantize
from tests.support.kernels import assert_accurate, every_version, kernels, poisoned, random


@every_version
@pytest.mark.parametrize("shape", [(24, 40), (100, 448)])
@pytest.mark.parametrize("nested", [True, False])
def test_decodes_as_bitsandbytes_does(kind, dtype, shape, nested):
    matrix = random(*shape) * random(shape[0], 1).exp()
    # As one row, because bitsandbytes decodes wrongly on the CPU when blocks span rows.
    packed, state = quantize_4bit(matrix.view(1, -1), quant_type="nf4", blocksize=64, compress_statistics=nested)
    expected = dequantize_4bit(packed, state).view(shape)
    out = poisoned(*shape, dtype)
    kernels(kind).quant.decode(quantize(matrix) if nested else Nf4(packed.flatten(), state.code, state.absmax), out)
    assert_accurate([out], lambda like: [expected.to(like.dtype)], torch.empty(0, dtype=dtype))
