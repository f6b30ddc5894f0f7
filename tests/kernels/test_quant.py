import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant, int8_vectorwise_quant, quantize_4bit
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.kernels.quant import BlockFp8, Mxfp4, Nf4
from engine.weights.quantizing import to_int8, to_nf4
from tests.support.kernels import assert_accurate, every_version, kernels, poisoned, random
from tests.support.reference import DEVICE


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


@every_version
def test_mxfp4_is_exactly_transformers_for_every_byte_and_exponent(kind, dtype):
    # 255 is no exponent, but the format's NaN.
    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(1, 255, 1, 1)
    exponents = torch.arange(255, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    expected = convert_moe_packed_tensors(blocks, exponents)[0].T.to(DEVICE, dtype)
    out = poisoned(255, 512, dtype)
    kernels(kind).quant.decode(Mxfp4(blocks.to(DEVICE).flatten(), exponents.to(DEVICE).flatten()), out)
    assert torch.equal(out, expected)
    assert torch.equal(out.signbit(), expected.signbit())


@every_version
@pytest.mark.parametrize(
    ("shape", "block"), [((40, 384), (16, 128)), ((13, 100), (5, 24)), ((9, 41), (1, 41)), ((3, 2304), (3, 2304))]
)
def test_block_fp8_is_exact_for_every_byte(kind, dtype, shape, block):
    rows, columns = (torch.arange(size, device=DEVICE) for size in shape)
    values = ((rows[:, None] * shape[1] + columns) % 256).to(torch.uint8)
    scales = random(-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    expected = values.view(torch.float8_e4m3fn).float() * scales[rows // block[0]][:, columns // block[1]]
    out = poisoned(*shape, dtype)
    out.zero_()
    kernels(kind).quant.decode(BlockFp8(values, scales, block), out)
    torch.testing.assert_close(out, expected.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert out._base[:, -16:].isnan().all()


def random_bytes(count):
    return torch.randint(120, (count,), dtype=torch.uint8, device=DEVICE)


# Matrices of 240 x 96, whose blocks of NF4 span rows.
RANDOM_WEIGHTS = {
    "nf4": lambda: to_nf4(random(240, 96) * random(240, 1).exp()),
    "int8": lambda: to_int8(random(240, 96)),
    "fp8": lambda: BlockFp8(random_bytes(240 * 96), random(15, 2), (16, 64)),
    "mxfp4": lambda: Mxfp4(random_bytes(240 * 48), random_bytes(240 * 3) % 8 + 120),
}


@every_version
@pytest.mark.parametrize("name", RANDOM_WEIGHTS)
def test_any_rows_equal_those_of_the_whole(kind, dtype, name):
    weight = RANDOM_WEIGHTS[name]()
    whole = poisoned(240, 96, dtype)
    kernels(kind).quant.decode(weight, whole)
    for first, count in ((1, 2), (165, 40), (239, 1)):
        out = poisoned(count, 96, dtype)
        kernels(kind).quant.decode(weight, out, first)
        assert torch.equal(out, whole[first : first + count])
        assert out._base[-1].isnan().all(), "wrote beyond its rows"
