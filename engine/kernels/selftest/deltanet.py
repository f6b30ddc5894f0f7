"""The self-test's operations for Gated DeltaNet."""

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.deltanet.convolution import Convolution
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs
from engine.kernels.selftest.inputs import TOKENS, Random

_DELTA_HEADS = DeltaHeads(keys=16, values=32, key_dim=128, value_dim=128)


def _convolution(kernels: Kernels, random: Random) -> list[Tensor]:
    heads = _DELTA_HEADS
    x, out = (random(2 * TOKENS, heads.qkv_width) for _ in range(2))
    positions = torch.arange(len(x), device=x.device) % 4
    convolution = Convolution(random(4, 1, heads.qkv_width).float(), heads.keys, heads.key_dim)
    kernels.convolution.forward(x, convolution, positions, out)
    kernels.convolution.backward(x, convolution, positions, random(len(x), 3 * heads.value_width))
    return [out, x]


def _delta_rule(kernels: Kernels, random: Random) -> list[Tensor]:
    heads = _DELTA_HEADS
    lengths = (128 + TOKENS, TOKENS)  # two whole chunks and part of another, and a second row
    tokens = sum(lengths)
    qkv = random(tokens, heads.qkv_width) * heads.key_dim**-0.5
    gates = random(tokens, 2 * heads.values)
    a_log, dt_bias = (random(heads.values).float() - 2 for _ in range(2))
    positions = torch.cat([torch.arange(length, device=qkv.device) for length in lengths])
    bounds = torch.tensor([0, lengths[0], tokens], dtype=torch.int32, device=qkv.device)
    inputs = DeltaInputs(heads, qkv, gates, a_log, dt_bias, positions, bounds)
    out, saved = kernels.delta_rule.forward(inputs)
    d_qkv = kernels.delta_rule.backward(inputs, random(tokens, heads.value_width), saved)
    d_qk, dv = d_qkv.tensor_split([-heads.value_width], dim=1)
    dq, dk = d_qk.reshape(tokens, 2, heads.keys, -1, heads.key_dim).sum(3).unbind(1)
    return [out, dq, dk, dv, *gates.chunk(2, dim=1)]


def _gated_norm(kernels: Kernels, random: Random) -> list[Tensor]:
    x, gate, out, grad = (random(TOKENS, _DELTA_HEADS.value_width) for _ in range(4))
    weight = random(_DELTA_HEADS.value_dim)
    kernels.gated_norm.forward(x, gate, weight, 1e-5, out)
    kernels.gated_norm.backward(x, gate, weight, 1e-5, grad)
    return [out, x, gate, grad]


OPERATIONS = {
    "convolution": _convolution,
    "delta_rule": _delta_rule,
    "gated_norm": _gated_norm,
}
