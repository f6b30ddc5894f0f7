"""Each token's peak (amax) for the MLP's activation and for its gradient, before either is computed.

They are bounds, made of the peaks that the matmuls before them give for each block of columns. FP8 spans 15 powers of
two at full precision, so a bound may be a hundred times too high before rounding gets any worse.
"""

import torch
from torch import Tensor

from engine.kernels.fp8.rounding import peaks_for
from engine.kernels.fp8.terms import PEAK_BLOCK

# The largest derivative of SiLU and of GELU. The bounds also use that |activation(x)| <= |x|.
_STEEPEST_SLOPE = 1.13


def activation_peaks(gate_up_peaks: Tensor) -> Tensor:
    gate, up = gate_up_peaks.float().chunk(2, dim=1)
    return peaks_for((gate * up).amax(1))


def gradient_peaks(gate_up_peaks: Tensor, grad_peaks: Tensor, weight_peaks: Tensor) -> Tensor:
    """Of the gradient of gate and up, times their weight's peaks. `grad_peaks` are of the activation's gradient."""
    gate, up = gate_up_peaks.chunk(2, dim=1)
    gate_weight, up_weight = weight_peaks.view(2, -1, PEAK_BLOCK).amax(2)
    factors = torch.maximum(up * (_STEEPEST_SLOPE * gate_weight), gate * up_weight)
    return peaks_for((grad_peaks * factors).amax(1))
