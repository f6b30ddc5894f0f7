"""The self-test's operations for FP8."""

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.fp8.rounding import decode_fp8, empty_rows, peaks_for, round_in_torch
from engine.kernels.fp8.terms import PEAK_BLOCK, Terms
from engine.kernels.glu_lora import Down, GateUp, RoundedGradient
from engine.kernels.selftest.inputs import RANK, Random

_INPUTS = 256
_OUTPUTS = 4096
# A Hopper GPU takes another kernel for many tokens.
_TOKEN_COUNTS = (3, 800)


def fp8(kernels: Kernels, random: Random) -> list[Tensor]:
    return _matmuls(kernels, random) + _rounding_in_glu(kernels, random)


def _matmuls(kernels: Kernels, random: Random) -> list[Tensor]:
    weight = round_in_torch(random(_OUTPUTS, _INPUTS))
    results = []
    for tokens in _TOKEN_COUNTS:
        y = random(tokens, _OUTPUTS)
        dx = random(tokens, _INPUTS)
        block_peaks = random(tokens, _OUTPUTS // PEAK_BLOCK)
        terms = Terms(random(tokens, RANK), random(RANK, _OUTPUTS), random(tokens, _OUTPUTS))
        kernels.fp8.forward(kernels.fp8.round_rows(random(tokens, _INPUTS)), weight, terms, y, block_peaks)
        kernels.fp8.backward(kernels.fp8.round_rows(random(tokens, _OUTPUTS), weight.peaks), weight, Terms(), dx)
        results += [y, block_peaks, dx]
    return results


def _rounding_in_glu(kernels: Kernels, random: Random) -> list[Tensor]:
    tokens = _TOKEN_COUNTS[0]
    gate_up = random(tokens, 2 * _INPUTS)
    a = random(RANK, _INPUTS)
    b = random(2 * _INPUTS, RANK).float()
    peaks = peaks_for(b.new_full((tokens,), 1000))
    activation = empty_rows(peaks, _INPUTS)
    kernels.glu_lora.forward(gate_up, activation, a, random(tokens, RANK), 0.1, None, gelu=False)
    adapters = GateUp(random(tokens, 2 * RANK), b, random(tokens, 2 * RANK), torch.zeros_like(b))
    down = Down(random(tokens, RANK), torch.zeros_like(a, dtype=torch.float32), None)
    gradient = RoundedGradient(empty_rows(peaks, 2 * _INPUTS), random(2 * _INPUTS).float())
    kernels.glu_lora.backward(gate_up, random(tokens, _INPUTS), adapters, down, 0.1, False, gradient)
    return [decode_fp8(activation), decode_fp8(gradient.out)]
