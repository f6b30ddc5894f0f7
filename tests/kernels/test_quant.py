import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant, int8_vectorwise_quant, quantize_4bit

from engine.kernels.quant import Nf4
from engine.weights.formats import to_int8, to_nf4
from tests.support.kernels import assert_accurate, every_version, kernels, poisoned, random


@every_version
@pytest.mark.parametrize("shape", [(24, 40), (100, 448)])
@pytest.mark.parametrize("nested", [True, False])
def test_decodes_as_bitsandbytes_does(kind, dtype, shape, nested, monkeypatch):
    monkeypatch.setattr("engine.kernels.quant.FALLBACK_VALUES", 1)
    matrix = random(*shape) * random(shape[0], 1).exp()
    # As one row, because bitsandbytes decodes wrongly on the CPU when blocks span rows.
    packed, state = quantize_4bit(matrix.view(1, -1), quant_type="nf4", blocksize=64, compress_statistics=nested)
    expected = dequantize_4bit(packed, state).view(shape)
    out = poisoned(*shape, dtype)
    kernels(kind).quant.decode(to_nf4(matrix) if nested else Nf4(packed.flatten(), state.code, state.absmax), out)
    assert_accurate([out], lambda like: [expected.to(like.dtype)], torch.empty(0, dtype=dtype))


@every_version
@pytest.mark.parametrize("shape", [(7, 41), (5, 2304)])
def test_int8_is_bitsandbytes_format(kind, dtype, shape):
    matrix = (random(*shape) * random(shape[0], 1).exp()).half()
    values, peaks, _ = int8_vectorwise_quant(matrix)
    matrix[0] = 0
    peaks[0] = 0
    values[0] = 0
    weight = to_int8(matrix)
    out = poisoned(*shape, dtype)
    assert torch.equal(weight.peaks, peaks)
    # bitsandbytes divides in fp16 on the CPU, so some of its values are rounded the other way.
    assert (weight.values - values).abs().max() <= 1
    expected = int8_vectorwise_dequant(*weight)
    assert ((expected - matrix).abs() <= peaks[:, None] / 253.9).all()
    kernels(kind).quant.decode(weight, out)
    assert_accurate([out], lambda like: [expected.to(like.dtype)], torch.empty(0, dtype=dtype))
