"""DeltaNet's kernels against their definitions, a row and a token at a time."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from engine.hardware.profile import GpuProfile
from engine.kernels.attention.segments import Segments
from engine.kernels.deltanet.convolution import Convolution
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs, TorchDeltaRule, TritonDeltaRule
from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE, error


def positions_of(lengths):
    return torch.cat([torch.arange(length, device=DEVICE) for length in lengths])


@every_version
@pytest.mark.parametrize(
    ("heads", "copies", "taps", "lengths"),
    [(DeltaHeads(2, 4, 16, 16), 2, 4, [1, 19, 2, 13]), (DeltaHeads(1, 3, 12, 10), 1, 3, [2])],
)
def test_convolution(kind, dtype, heads, copies, taps, lengths):
    def formula(x, weight, grad):
        x = x.clone().requires_grad_()
        rows = [conv1d(pad(row.T, (taps - 1, 0)), weight, groups=len(weight)).T for row in x.split(lengths)]
        qk, v = silu(torch.cat(rows)).split([2 * heads.key_width, heads.value_width], dim=1)
        qk = qk.unflatten(1, (2, heads.keys, 1, -1))
        q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)).unbind(1)
        q = q * heads.key_dim**-0.5
        repeated = [each.expand(-1, -1, copies, -1).flatten(1) for each in (q, k)]
        (dx,) = torch.autograd.grad(torch.cat([*repeated, v], dim=1), x, grad)
        return torch.cat([q.flatten(1), k.flatten(1), v], dim=1), dx

    x = random(sum(lengths), heads.qkv_width, dtype=dtype)
    weight = random(heads.qkv_width, 1, taps, dtype=dtype)
    grad = random(len(x), 2 * copies * heads.key_width + heads.value_width, dtype=dtype)
    convolution = Convolution(weight.permute(2, 1, 0).contiguous().float(), heads.keys, heads.key_dim)
    out = torch.full_like(x, torch.nan)
    dx = inset(x)
    kernels(kind).convolution.forward(dx, convolution, positions_of(lengths), out)
    kernels(kind).convolution.backward(dx, convolution, positions_of(lengths), grad)
    assert_accurate([out, dx], formula, x, weight, grad)


@every_version
@pytest.mark.parametrize(("heads", "head_dim"), [(10, 128), (3, 10)])
def test_gated_norm(kind, dtype, heads, head_dim):
    def formula(x, gate, weight, grad):
        x, gate = (each.clone().requires_grad_() for each in (x, gate))
        by_head = x.unflatten(1, (heads, -1))
        out = (by_head * torch.rsqrt(by_head.square().mean(2, keepdim=True) + 0.1) * weight).flatten(1) * silu(gate)
        return out, *torch.autograd.grad(out, (x, gate), grad), out

    x, gate, grad = (random(5, heads * head_dim, dtype=dtype) for _ in range(3))
    weight = random(head_dim, dtype=dtype)
    out = poisoned(*x.shape, dtype)
    dx = x.clone()
    d_gate = inset(gate)
    out_again = inset(grad)
    kernels(kind).gated_norm.forward(dx, d_gate, weight, 0.1, out)
    kernels(kind).gated_norm.backward(dx, d_gate, weight, 0.1, out_again)
    assert_accurate([out, dx, d_gate, out_again], formula, x, gate, weight, grad)


def delta_inputs(heads, lengths, dtype=torch.float32):
    """The first head hardly forgets, and the last forgets within a token. Keys are alike, as in trained models."""
    tokens = sum(lengths)
    qk = torch.nn.functional.normalize(random(tokens, 2 * heads.keys, heads.key_dim) + 0.7, dim=2)
    qkv = torch.cat([qk.flatten(1), random(tokens, heads.value_width)], dim=1).to(dtype)
    gates = inset(random(tokens, 2 * heads.values, dtype=dtype, scale=2))
    a_log = torch.linspace(-6, 1, heads.values, device=DEVICE)
    bounds = Segments.of(lengths, DEVICE).bounds
    return DeltaInputs(heads, qkv, gates, a_log, random(heads.values), positions_of(lengths), bounds)


def recurrence(inputs, grad):
    """The output and the gradients of q, k, v, b and a, in float64."""
    heads = inputs.heads
    widths = [heads.key_width, heads.key_width, heads.value_width]
    leaves = [each.double().requires_grad_() for each in (*inputs.qkv.split(widths, 1), *inputs.gates.chunk(2, 1))]
    q, k, v, b, a = leaves
    q, k = (each.unflatten(1, (heads.keys, 1, -1)).repeat_interleave(heads.values // heads.keys, 1) for each in (q, k))
    v = v.unflatten(1, (heads.values, 1, -1))
    decay = torch.exp(-inputs.a_log.exp() * softplus(a + inputs.dt_bias))[..., None, None]
    beta = b.sigmoid()[..., None, None]
    outputs = []
    for position, *token in zip(inputs.positions.tolist(), q, k, v, decay, beta, strict=True):
        its_q, its_k, its_v, its_decay, its_beta = token
        if position == 0:
            state = v.new_zeros(heads.values, heads.key_dim, heads.value_dim)
        state = state * its_decay
        state = state + its_k.mT @ (its_beta * (its_v - its_k @ state))
        outputs.append((its_q @ state).flatten())
    out = torch.stack(outputs)
    return out, *torch.autograd.grad(out, leaves, grad.double())


def run_delta_rule(version, inputs, grad):
    heads = inputs.heads
    inputs = inputs._replace(gates=inset(inputs.gates))
    out, saved = version.forward(inputs)
    d_qk, dv = version.backward(inputs, grad, saved).tensor_split([-heads.value_width], dim=1)
    dq, dk = d_qk.float().reshape(len(out), 2, heads.keys, -1, heads.key_dim).sum(3).flatten(2).unbind(1)
    return out, dq, dk, dv, *inputs.gates.chunk(2, dim=1)


def assert_follows_the_recurrence(version, inputs, tolerance):
    grad = random(len(inputs.qkv), inputs.heads.value_width, dtype=inputs.qkv.dtype)
    results = run_delta_rule(version, inputs, grad)
    for name, result, expected in zip("oqkvba", results, recurrence(inputs, grad), strict=True):
        assert error(result, expected) <= tolerance, name


@pytest.mark.parametrize("lengths", [[1], [3, 61, 1, 470, 64, 9]])
def test_the_delta_rule_in_pytorch(lengths):
    inputs = delta_inputs(DeltaHeads(2, 4, 12, 10), [*lengths, 2])
    assert_follows_the_recurrence(TorchDeltaRule(), inputs, 1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs these kernels only in bf16")
def test_the_delta_rule_in_the_interpreter():
    # The empty rows are those that a CUDA graph ends with.
    inputs = delta_inputs(DeltaHeads(1, 2, 128, 128), [3, 150, 64, 0, 0])
    assert_follows_the_recurrence(TritonDeltaRule(0), inputs, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("like", ["h100", "rtx3090"])
@pytest.mark.parametrize("value_heads", [16, 32, 48])
def test_the_delta_rule_in_bf16(like, value_heads):
    gpu = GpuProfile.detect(DEVICE)
    if not gpu.bf16:
        pytest.skip("this GPU lacks bf16")
    version = TritonDeltaRule(min(GpuProfile.named(like).shared_memory, gpu.shared_memory))
    inputs = delta_inputs(DeltaHeads(16, value_heads, 128, 128), [3, 128, 1, 150, 0], torch.bfloat16)
    # Rounding a result to bf16 alone is an error of 0.0017.
    assert_follows_the_recurrence(version, inputs, 0.01)


@pytest.mark.parametrize("kind", ["triton", "torch"])
def test_no_bit_of_a_row_depends_on_the_row_before(kind):
    gpu = GpuProfile.detect(DEVICE)
    if kind == "triton" and gpu.capability and not gpu.bf16:
        pytest.skip("this GPU lacks bf16")
    version = TritonDeltaRule(gpu.shared_memory) if kind == "triton" else TorchDeltaRule()
    dtype = torch.bfloat16 if gpu.bf16 else torch.float32
    inputs = delta_inputs(DeltaHeads(1, 1, 128, 128), [5, 70], dtype)
    grad = random(75, 128, dtype=dtype)
    before = run_delta_rule(version, inputs, grad)
    for values in (inputs.qkv, inputs.gates, grad):
        values[:5] *= 0.5
    for old, new in zip(before, run_delta_rule(version, inputs, grad), strict=True):
        assert not torch.equal(old[:5], new[:5])
        assert torch.equal(old[5:], new[5:])
