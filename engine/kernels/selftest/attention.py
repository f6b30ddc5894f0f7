"""The self-test's operations for attention."""

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.attention.heads import HeadLayout, HeadNorms, Heads
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.window import Window
from engine.kernels.rope import angle_dtype
from engine.kernels.selftest.inputs import HIDDEN, TOKENS, Random


def _rope(kernels: Kernels, random: Random) -> list[Tensor]:
    norms = HeadNorms(random(128), random(128), 1e-5, includes_v=True)
    results = []
    for pairs, layout, head_norms in (
        (48, HeadLayout(32, 8, 128), None),
        (16, HeadLayout(16, 8, 128, is_gated=True), norms),
        (64, HeadLayout(32, 8, 128, k_is_v=True), norms),
    ):
        projected = random(TOKENS, 48 * 128)
        heads = layout.split(random(TOKENS, 48 * 128))._replace(v=random(TOKENS, 8, 128))
        d_projected = random(TOKENS, 48 * 128)
        angles = random(TOKENS, pairs).to(angle_dtype(projected.dtype))
        kernels.rope.forward(projected, layout, angles.cos(), angles.sin(), head_norms, heads)
        grads = Heads(*(random(*each.shape) for each in heads))
        kernels.rope.backward(grads, layout, angles.cos(), angles.sin(), head_norms, projected, d_projected)
        results += [*heads, d_projected]
    return results


def _attention_gate(kernels: Kernels, random: Random) -> list[Tensor]:
    attended, gates, d_gates = (random(TOKENS, 16, 256) for _ in range(3))
    gated, gated_again, grad = (random(TOKENS, HIDDEN) for _ in range(3))
    kernels.attention_gate.forward(attended, gates, gated)
    kernels.attention_gate.backward(attended, gates, gated_again, grad, d_gates)
    return [gated, gated_again, grad, d_gates]


def _attention_sinks(kernels: Kernels, random: Random) -> list[Tensor]:
    attended = random(2 * TOKENS, 64, 64)
    return [attended, kernels.attention_sinks.add(attended, random(2, 64, TOKENS).float(), random(64).float())]


def _wide_attention(kernels: Kernels, random: Random) -> list[Tensor]:
    lengths = [TOKENS, 128]  # the second row ends in another tile
    q, k, v = (random(sum(lengths), heads, 512).requires_grad_() for heads in (2, 1, 1))
    with torch.enable_grad():
        out = kernels.wide_attention.attend(q, k, v, Segments.of(lengths, q.device), None, 0.05)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), random(*out.shape))]


def _window_attention(kernels: Kernels, random: Random) -> list[Tensor]:
    lengths = [TOKENS, 140]  # the second row is longer than the window
    heads = Heads(*(random(sum(lengths), count, 64).requires_grad_() for count in (8, 1, 1)))
    device = heads.q.device
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    window = Window(128, 0.125, random(8).float())
    with torch.enable_grad():
        out = kernels.window_attention.attend(heads, Segments.of(lengths, device), positions, window)
    return [out.detach(), *torch.autograd.grad(out, heads, random(*out.shape))]


def _softcap(kernels: Kernels, random: Random) -> list[Tensor]:
    scores = random(2, TOKENS, 2048)
    grad = random(2, TOKENS, 2048)
    first_keys = torch.arange(TOKENS, dtype=torch.int32, device=grad.device) * 900
    kernels.softcap.softmax(scores, first_keys, 3.0, grad)
    return [scores, grad]


def _repeats(kernels: Kernels, random: Random) -> list[Tensor]:
    values = random(5, 2 * HIDDEN)[:, :HIDDEN]
    prefixes = SharedPrefixes.of([3, 3, 2], [0, 2, 1], values.device)
    return [prefixes.expand(values, kernels.repeats), prefixes.expand_backward(random(8, HIDDEN), kernels.repeats)]


OPERATIONS = {
    "rope": _rope,
    "attention_gate": _attention_gate,
    "attention_sinks": _attention_sinks,
    "wide_attention": _wide_attention,
    "window_attention": _window_attention,
    "softcap": _softcap,
    "repeats": _repeats,
}
