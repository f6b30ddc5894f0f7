import pytest
import torch

from engine.hardware.profile import GpuProfile
from engine.kernels.fp8 import Terms, TorchFp8, TritonFp8, decode_fp8
from tests.support.kernels import DTYPES, inset, random
from tests.support.reference import DEVICE, error

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not GpuProfile.detect(DEVICE).fp8, reason="needs FP8")
VERSIONS = [pytest.param(TorchFp8(), id="torch"), pytest.param(TritonFp8(), id="triton", marks=pytest.mark.gpu)]
SHAPES = [
    (37, 80, 208),
    pytest.param((1111, 4096, 28672), marks=pytest.mark.gpu),
    pytest.param((300, 5120, 16480), marks=pytest.mark.gpu),  # the outputs are no multiple of a tile
]


def rounded(x):
    scale = 448 / x.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
    return (x * scale).to(torch.float8_e4m3fn).double() / scale


@pytest.mark.parametrize("fp8", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matmuls_equal_exact_ones_of_the_rounded_values(fp8, dtype, shape):
    """The bar is a seventh of what rounding to FP8 itself costs; tensor cores accumulate FP8 in low precision."""
    tokens, inputs, outputs = shape
    matrix = random(outputs, inputs, scale=0.05) * random(outputs, 1).exp()
    weight = TorchFp8().round_rows(matrix)
    x, dy = (random(tokens, size, dtype=dtype) for size in (inputs, outputs))
    x[3] = 0
    dy[3] = 0
    x[4] *= 100
    exact = decode_fp8(weight).double()
    assert 0.01 < error(exact, matrix) < 0.03
    xa = random(tokens, 32, dtype=dtype)
    b = random(outputs, 32, dtype=dtype)
    a = random(32, inputs, dtype=dtype)
    for start in (random(outputs, dtype=dtype), inset(random(tokens, outputs, dtype=dtype))):
        y = fp8.forward(x, weight, Terms(xa, b.T, start))
        expected = rounded(x) @ exact.T + xa.double() @ b.double().T + start
        assert max(error(y, expected), error(y[:4], expected[:4])) < 0.005
    expected = rounded(dy * weight.peaks) @ (exact / weight.peaks[:, None])
    assert error(fp8.backward(dy, weight, Terms()), expected) < 0.005
    assert error(fp8.backward(dy, weight, Terms(xa, a)), expected + xa.double() @ a.double()) < 0.005
