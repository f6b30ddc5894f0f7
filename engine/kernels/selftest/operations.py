"""Runs each operation on small inputs, so that every one of its kernels is launched with each of its branches."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.attention.heads import HeadLayout, HeadNorms, Heads
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.window import Window
from engine.kernels.deltanet.convolution import Convolution
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs
from engine.kernels.dropout import Dropout
from engine.kernels.glu_lora import Down, GateUp
from engine.kernels.quant import BlockFp8, Int8, Mxfp4, Nf4
from engine.kernels.rope import angle_dtype
from engine.kernels.selftest import experts, fp8, sampling

_TOKENS = 3
# These are a 7B model's sizes, since a kernel's use of registers and shared memory depends on them.
_HIDDEN = 4096
_VOCAB = 32000
_RANK = 16
_DELTA_HEADS = DeltaHeads(keys=16, values=32, key_dim=128, value_dim=128)

# Makes a random tensor of the given shape, on the device and in the type under test.
Random = Callable[..., Tensor]


def _norm(kernels: Kernels, random: Random) -> list[Tensor]:
    x, delta, grad, out, out_of_sum = (random(_TOKENS, _HIDDEN) for _ in range(5))
    weight = random(_HIDDEN)
    copy, dx, dx_with_skip = (torch.empty_like(x) for _ in range(3))
    rstd = kernels.norm.forward(x, weight, 1e-5, out)
    kernels.norm.forward(x, weight, 1e-5, out_of_sum, delta, copy)
    kernels.norm.backward(grad, x, weight, rstd, dx)
    kernels.norm.backward(grad, x, weight, rstd, dx_with_skip, skip=delta)
    added = torch.empty_like(x)
    dx_with_factor = torch.empty_like(x)
    factor = random(1).float()
    kernels.norm.add_normalized(x, weight, 1.0, delta, added, factor, y_scales=random(_TOKENS).float())
    kernels.norm.backward(grad, x, weight, rstd, dx_with_factor, factor=factor)
    return [out, out_of_sum, copy, dx, dx_with_skip, added, dx_with_factor, grad]


def _rope(kernels: Kernels, random: Random) -> list[Tensor]:
    norms = HeadNorms(random(128), random(128), 1e-5, includes_v=True)
    results = []
    for pairs, layout, head_norms in (
        (48, HeadLayout(32, 8, 128), None),
        (16, HeadLayout(16, 8, 128, is_gated=True), norms),
        (64, HeadLayout(32, 8, 128, k_is_v=True), norms),
    ):
        projected = random(_TOKENS, 48 * 128)
        heads = layout.split(random(_TOKENS, 48 * 128))._replace(v=random(_TOKENS, 8, 128))
        d_projected = random(_TOKENS, 48 * 128)
        angles = random(_TOKENS, pairs).to(angle_dtype(projected.dtype))
        kernels.rope.forward(projected, layout, angles.cos(), angles.sin(), head_norms, heads)
        grads = Heads(*(random(*each.shape) for each in heads))
        kernels.rope.backward(grads, layout, angles.cos(), angles.sin(), head_norms, projected, d_projected)
        results += [*heads, d_projected]
    return results


def _attention_gate(kernels: Kernels, random: Random) -> list[Tensor]:
    attended, gates, d_gates = (random(_TOKENS, 16, 256) for _ in range(3))
    gated, gated_again, grad = (random(_TOKENS, _HIDDEN) for _ in range(3))
    kernels.attention_gate.forward(attended, gates, gated)
    kernels.attention_gate.backward(attended, gates, gated_again, grad, d_gates)
    return [gated, gated_again, grad, d_gates]


def _attention_sinks(kernels: Kernels, random: Random) -> list[Tensor]:
    attended = random(2 * _TOKENS, 64, 64)
    return [attended, kernels.attention_sinks.add(attended, random(2, 64, _TOKENS).float(), random(64).float())]


def _wide_attention(kernels: Kernels, random: Random) -> list[Tensor]:
    lengths = [_TOKENS, 128]  # the second row ends in another tile
    q, k, v = (random(sum(lengths), heads, 512).requires_grad_() for heads in (2, 1, 1))
    with torch.enable_grad():
        out = kernels.wide_attention.attend(q, k, v, Segments.of(lengths, q.device), None, 0.05)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), random(*out.shape))]


def _window_attention(kernels: Kernels, random: Random) -> list[Tensor]:
    lengths = [_TOKENS, 140]  # the second row is longer than the window
    heads = Heads(*(random(sum(lengths), count, 64).requires_grad_() for count in (8, 1, 1)))
    device = heads.q.device
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    window = Window(128, 0.125, random(8).float())
    with torch.enable_grad():
        out = kernels.window_attention.attend(heads, Segments.of(lengths, device), positions, window)
    return [out.detach(), *torch.autograd.grad(out, heads, random(*out.shape))]


def _glu(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up = random(_TOKENS, 2 * _HIDDEN)
    out = random(_TOKENS, _HIDDEN)
    grad = random(_TOKENS, _HIDDEN)
    gate, up = gate_up.chunk(2, dim=1)
    kernels.glu.forward(gate, up, out)
    gate_up *= 4  # so that the scales are not 1
    scaled = torch.empty_like(out)
    scales = kernels.glu.scales(gate, up, gelu=True)
    kernels.glu.forward(gate, up, scaled, gelu=True, scales=scales)
    kernels.glu.backward(gate, up, grad, gelu=True, remake=True, scales=scales)
    return [out, scaled, gate_up, grad]


def _loss(kernels: Kernels, random: Random) -> list[Tensor]:
    logits = random(_TOKENS, _VOCAB)
    weights = random(_TOKENS).float()
    targets = torch.arange(_TOKENS, device=logits.device) * 15000
    plain = kernels.loss.logprobs(logits, targets)
    return [plain, kernels.loss.logprobs(logits, targets, weights, cap=3.0, temperature=0.7), logits]


def _softcap(kernels: Kernels, random: Random) -> list[Tensor]:
    scores = random(2, _TOKENS, 2048)
    grad = random(2, _TOKENS, 2048)
    first_keys = torch.arange(_TOKENS, dtype=torch.int32, device=grad.device) * 900
    kernels.softcap.softmax(scores, first_keys, 3.0, grad)
    return [scores, grad]


def _quant(kernels: Kernels, random: Random) -> list[Tensor]:
    from_nf4 = random(4, _HIDDEN)
    from_double_quantized = random(4, _HIDDEN)
    code = random(16).float()
    packed = (random(2 * _HIDDEN).float() * 1000).int().to(torch.uint8)
    kernels.quant.decode(Nf4(packed, code, random(256).float()), from_nf4)
    scale_code, scale_scales, offset = (random(size).float() for size in (256, 1, 1))
    kernels.quant.decode(Nf4(packed, code, packed[:256], scale_code, scale_scales, offset), from_double_quantized)
    int8 = Int8(packed.view(torch.int8), random(2).float())
    from_int8 = random(2, _HIDDEN)
    kernels.quant.decode(int8, from_int8)
    from_fp8 = random(1, _HIDDEN)
    without_nan = packed & 0xFE
    kernels.quant.decode(BlockFp8(without_nan, random(1, 32).float(), (128, 128)), from_fp8, first_row=1)
    from_mxfp4 = random(3, _HIDDEN)
    kernels.quant.decode(Mxfp4(packed, packed[:512] % 8 + 120), from_mxfp4, first_row=1)
    return [from_nf4, from_double_quantized, from_int8, from_fp8, from_mxfp4]


def _lora(kernels: Kernels, random: Random) -> list[Tensor]:
    tokens = 128 + _TOKENS  # a whole tile, and part of another
    x = random(tokens, 512)
    a = random(3 * _RANK, 512)
    b = random(512, _RANK).float()
    with_dropout = Dropout(0.25, torch.arange(tokens, dtype=torch.int32, device=x.device), 1)
    results = []
    for dropout in (None, with_dropout):
        xa = random(tokens, len(a))
        da = torch.zeros_like(a, dtype=torch.float32)
        kernels.lora.project(x, a, xa, _RANK, 0.1, dropout)
        kernels.lora.a_grad(x, xa, da, _RANK, dropout)
        results += [xa, da]
    d_xa = torch.empty_like(xa)
    db = torch.zeros_like(b)
    dx = x.clone()
    kernels.lora.output_grads(x, [slice(0, 384), slice(384, 448), slice(448, 512)], xa, b, d_xa, db, 0.1)
    kernels.lora.add_dropped(dx, xa, a, _RANK, with_dropout)
    return [*results, d_xa, db, dx]


def _glu_lora(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up = random(_TOKENS, 1024)
    out = random(_TOKENS, 512)
    grad = random(_TOKENS, 512)
    a = random(_RANK, 512)
    b = random(1024, _RANK).float()
    xa = random(_TOKENS, _RANK)
    dropout = Dropout(0.25, torch.arange(_TOKENS, dtype=torch.int32, device=a.device), 1)
    kernels.glu_lora.forward(gate_up, out, a, xa, 0.1, dropout, gelu=False)
    adapters = GateUp(random(_TOKENS, 2 * _RANK), b, random(_TOKENS, 2 * _RANK), torch.zeros_like(b))
    down = Down(random(_TOKENS, _RANK), torch.zeros_like(a, dtype=torch.float32), dropout)
    kernels.glu_lora.backward(gate_up, grad, adapters, down, 0.1, gelu=False)
    return [out, xa, gate_up, adapters.d_xa, adapters.db, down.da]


def _staging(kernels: Kernels, random: Random) -> list[Tensor]:
    a = random(2 * _RANK, 512).float()
    b = random(384, _RANK).float()
    b_out = random(512, 3 * _RANK)
    a_out = random(3 * _RANK, 512)
    kernels.staging.stage(a, b, [slice(0, 256), slice(384, 512)], a_out, b_out, with_b=True)
    return [a_out, b_out]


def _convolution(kernels: Kernels, random: Random) -> list[Tensor]:
    heads = _DELTA_HEADS
    x, out = (random(2 * _TOKENS, heads.qkv_width) for _ in range(2))
    positions = torch.arange(len(x), device=x.device) % 4
    convolution = Convolution(random(4, 1, heads.qkv_width).float(), heads.keys, heads.key_dim)
    kernels.convolution.forward(x, convolution, positions, out)
    kernels.convolution.backward(x, convolution, positions, random(len(x), 3 * heads.value_width))
    return [out, x]


def _delta_rule(kernels: Kernels, random: Random) -> list[Tensor]:
    heads = _DELTA_HEADS
    lengths = (128 + _TOKENS, _TOKENS)  # two whole chunks and part of another, and a second row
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
    x, gate, out, grad = (random(_TOKENS, _DELTA_HEADS.value_width) for _ in range(4))
    weight = random(_DELTA_HEADS.value_dim)
    kernels.gated_norm.forward(x, gate, weight, 1e-5, out)
    kernels.gated_norm.backward(x, gate, weight, 1e-5, grad)
    return [out, x, gate, grad]


def _repeats(kernels: Kernels, random: Random) -> list[Tensor]:
    values = random(5, 2 * _HIDDEN)[:, :_HIDDEN]
    prefixes = SharedPrefixes.of([3, 3, 2], [0, 2, 1], values.device)
    return [prefixes.expand(values, kernels.repeats), prefixes.expand_backward(random(8, _HIDDEN), kernels.repeats)]


_OPERATIONS = {
    "delta_rule": _delta_rule,
    "convolution": _convolution,
    "gated_norm": _gated_norm,
    "glu_lora": _glu_lora,
    "fp8": fp8.fp8,
    "norm": _norm,
    "rope": _rope,
    "glu": _glu,
    "loss": _loss,
    "quant": _quant,
    "lora": _lora,
    "attention_gate": _attention_gate,
    "attention_sinks": _attention_sinks,
    "wide_attention": _wide_attention,
    "window_attention": _window_attention,
    "repeats": _repeats,
    "softcap": _softcap,
    "staging": _staging,
    **experts.OPERATIONS,
    **sampling.OPERATIONS,
}


def exercise(name: str, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The results of one operation, on inputs that are always the same."""
    generator = torch.Generator().manual_seed(0)
    return _OPERATIONS[name](kernels, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))
