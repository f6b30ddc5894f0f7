import pytest
import torch

from engine.hardware.profile import GpuProfile
from engine.kernels.fp8.glu_peaks import activation_peaks, gradient_peaks
from engine.kernels.fp8.matmul import TorchFp8, TritonFp8
from engine.kernels.fp8.rounding import decode_fp8, empty_rows
from engine.kernels.fp8.terms import PEAK_BLOCK, Terms
from engine.kernels.glu_lora import Down, GateUp, RoundedGradient
from engine.weights.quantizing import to_fp8
from tests.support.kernels import DTYPES, inset, kernels, poisoned, random
from tests.support.reference import DEVICE, error

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not GpuProfile.detect(DEVICE).fp8, reason="needs FP8")
VERSIONS = [
    pytest.param(TorchFp8(), id="torch"),
    pytest.param(TritonFp8((8, 9)), id="triton-with-cublas", marks=pytest.mark.gpu),
    pytest.param(TritonFp8(GpuProfile.detect(DEVICE).capability), id="triton", marks=pytest.mark.gpu),
]
SHAPES = [
    (37, 80, 208),
    (5, 256, 512),
    pytest.param((1111, 4096, 28672), marks=pytest.mark.gpu),
    pytest.param((700, 5120, 16480), marks=pytest.mark.gpu),  # the outputs are no multiple of a tile
]


def rounded(x):
    scale = 2 ** (448 / x.double().abs().amax(1, keepdim=True).clamp(min=1e-30)).log2().floor()
    return (x * scale).to(torch.float8_e4m3fn).double() / scale


def block_peaks(x):
    return x.unflatten(1, (-1, PEAK_BLOCK)).abs().amax(2)


def multiplied(method, x, weight, terms, width, dtype):
    """Also checks the block peaks, where there can be any."""
    out = random(len(x.values), width, dtype=dtype)
    peaks = None if width % PEAK_BLOCK else random(len(out), width // PEAK_BLOCK, dtype=dtype)
    method(x, weight, terms, out, peaks)
    assert peaks is None or torch.equal(peaks, block_peaks(out))
    return out


@pytest.mark.parametrize("fp8", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matmuls_equal_exact_ones_of_the_rounded_values(fp8, dtype, shape):
    """The bar is a seventh of what rounding to FP8 itself costs; tensor cores accumulate FP8 in low precision."""
    tokens, inputs, outputs = shape
    matrix = random(outputs, inputs, scale=0.05) * random(outputs, 1).exp()
    weight = to_fp8(matrix)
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
        y = multiplied(fp8.forward, fp8.round_rows(x), weight, Terms(xa, b.T, start), outputs, dtype)
        expected = rounded(x) @ exact.T + xa.double() @ b.double().T + start
        assert max(error(y, expected), error(y[:4], expected[:4])) < 0.005
    expected = rounded(dy * weight.peaks) @ (exact / weight.peaks[:, None])
    for terms, term in ((Terms(), 0), (Terms(xa, a), xa.double() @ a.double())):
        dx = multiplied(fp8.backward, fp8.round_rows(dy, weight.peaks), weight, terms, inputs, dtype)
        assert error(dx, expected + term) < 0.005


@pytest.mark.parametrize("kind", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("tokens", "width", "gelu"), [(37, 512, True), pytest.param(1111, 14336, False, marks=pytest.mark.gpu)]
)
def test_the_glu_rounds_each_row_as_well_as_a_pass_of_its_own(kind, tokens, width, gelu):
    """Its peaks are only bounds. Outliers in other columns than each other make them as loose as they get."""
    dtype = torch.bfloat16
    rank = 16
    gate_up, grad = (random(tokens, size, dtype=dtype) for size in (2 * width, width))
    gate_up[::2, 3] = -40
    gate_up[::3, width + 5] = 30
    grad[::5, 7] = 20
    gate_up[1] = 0
    # Here the activation is steepest, and the gradient reaches its bound.
    gate_up[7] = 1.42 if gelu else 2.4
    gate_up[7, width:] = 440
    grad[7] = 1
    weight_peaks = random(2 * width).tanh().abs().clamp(min=0.1)
    weight_peaks[::PEAK_BLOCK] = 1
    a = random(rank, width, dtype=dtype)
    b = random(2 * width, rank)
    xa = random(tokens, 2 * rank, dtype=dtype)

    def run(activation, gradient):
        down_xa = xa.new_empty(tokens, rank)
        adapters = GateUp(xa, b, torch.empty_like(xa), torch.zeros_like(b))
        down = Down(xa[:, :rank], b.new_zeros(rank, width), None)
        d_gate_up = gate_up.clone()
        kernels(kind).glu_lora.forward(gate_up, activation, a, down_xa, 0.7, None, gelu)
        kernels(kind).glu_lora.backward(d_gate_up, grad.clone(), adapters, down, 0.7, gelu, gradient)
        return d_gate_up, [down_xa, adapters.d_xa, adapters.db, down.da]

    activation = torch.empty_like(grad)
    gradient, of_lora = run(activation, None)
    in_fp8 = empty_rows(activation_peaks(block_peaks(gate_up)), width)
    peaks = gradient_peaks(block_peaks(gate_up), block_peaks(grad), weight_peaks)
    gradient_in_fp8 = empty_rows(peaks, 2 * width)
    _, of_lora_beside_fp8 = run(in_fp8, RoundedGradient(gradient_in_fp8, weight_peaks))
    for got, wanted in zip(of_lora_beside_fp8, of_lora, strict=True):
        assert error(got, wanted) < 1e-3
    for got, exact in ((in_fp8, activation), (gradient_in_fp8, gradient * weight_peaks)):
        assert (exact.abs().amax(1) <= got.peaks).all()
        row_errors = (decode_fp8(got).double() - exact).norm(dim=1)
        assert (row_errors <= 1.02 * (rounded(exact) - exact).norm(dim=1)).all()


def test_a_result_lands_inside_a_wider_buffer():
    x, weight = (to_fp8(random(rows, 32)) for rows in (5, 48))
    out = poisoned(5, 48, torch.float32)
    TritonFp8((8, 9)).forward(x, weight, Terms(), out)
    assert error(out, decode_fp8(x) @ decode_fp8(weight).T) < 0.005
    assert out._base[:, 48:].isnan().all()
