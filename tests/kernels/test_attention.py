from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.hardware.profile import GpuProfile
from engine.kernels.attention.capped import attend_capped
from engine.kernels.attention.heads import HeadLayout, Heads
from engine.kernels.attention.packed import _add_sinks_to_padded, attend
from engine.kernels.attention.segments import Segments, padded_tokens
from engine.kernels.attention.window import Window
from engine.kernels.attention.with_sinks import attend_with_sinks
from tests.support.kernels import DTYPES, assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE, error

SCALE = 0.15
SINKS = torch.tensor([-2.0, 1.0, 3.5, 6.0], device=DEVICE)
BACKENDS = ["plain", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("efficient", "flash", "cudnn"))]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [[1, 170, 33, 300], [256, 256], [1], [600, *[9] * 14, 70]])
@pytest.mark.parametrize("window", [None, 40])
def test_rows_see_only_their_own_past(dtype, backend, lengths, window):
    if backend in ("flash", "cudnn") and GpuProfile.detect(DEVICE).attention == "efficient":
        pytest.skip("this GPU lacks that back end")

    rows = Segments.of(lengths, DEVICE)
    check(lambda q, k, v: attend(q, k, v, rows, window, backend, SCALE), dtype, lengths, window)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [[1, 170, 33, 300], [256, 256], [600, *[9] * 14, 70]])
@pytest.mark.parametrize("window", [None, 40])
def test_sinks_take_their_share_of_the_softmax(dtype, backend, lengths, window):
    if backend in ("flash", "cudnn") and GpuProfile.detect(DEVICE).attention == "efficient":
        pytest.skip("this GPU lacks that back end")

    rows = Segments.of(lengths, DEVICE)
    add_sinks = partial(kernels("torch" if DEVICE.type == "cpu" else "triton").attention_sinks.add, sinks=SINKS)
    attention = partial(attend_with_sinks, segments=rows, window=window, best=backend, scale=SCALE, add_sinks=add_sinks)
    check(attention, dtype, lengths, window, sinks=SINKS)


@every_version
@pytest.mark.parametrize("window", [1, 40, 128])
def test_sinks_within_a_short_window(kind, dtype, window):
    lengths = [1, 90, 33, 11] if DEVICE.type == "cpu" else [1, 170, 33, 700, 128]
    rows = Segments.of(lengths, DEVICE)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
    attend_in_window = partial(kernels(kind).window_attention.attend, window=Window(window, SCALE, SINKS))
    check(lambda *heads: attend_in_window(Heads(*heads), rows, positions), dtype, lengths, window, sinks=SINKS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_short_window_with_three_heads_in_a_group_and_a_graphs_padding(dtype):
    """The padding has no gradient, and has the positions that an earlier micro-batch left there."""

    def through(kind, tokens, dtype=dtype):
        heads = Heads(*(each[:tokens].detach().to(dtype).requires_grad_() for each in (q, k, v)))
        out = kernels(kind).window_attention.attend(heads, Segments.of([20, 50], DEVICE), positions[:tokens], window)
        return [each[:70] for each in (out, *torch.autograd.grad(out, heads, grad[:tokens].to(dtype)))]

    window = Window(40, 1.0, SINKS[:3])
    positions = torch.cat([torch.arange(20), torch.arange(50), torch.arange(2, 9), torch.arange(3)]).to(DEVICE)
    q, k, v, grad = (random(80, heads, 64, dtype=dtype) for heads in (3, 1, 1, 3))
    grad[70:] = 0
    padded = through("triton", 80)
    assert all(map(torch.equal, padded, through("triton", 70)))
    for result, torchs, exact in zip(padded, through("torch", 70), through("torch", 70, torch.float32), strict=True):
        assert error(result, exact) <= (1e-5 if dtype == torch.float32 else 2 * error(torchs, exact))


def test_sinks_join_a_padded_logsumexp_and_leave_its_padding():
    """As the memory-efficient operator gives it, which runs only on a GPU."""
    rows = Segments.of([3, 33, 1], DEVICE)
    add_sinks = partial(kernels("torch").attention_sinks.add, sinks=SINKS)
    padded = torch.full((3, 4, 64), torch.inf, device=DEVICE)
    attended = random(37, 4, 8)
    expected_padded = padded.clone()
    expected = attended.clone()
    for row, its_tokens in enumerate(expected.split(list(rows.lengths))):
        logsumexp = random(1, 4, len(its_tokens))
        padded[row, :, : len(its_tokens)] = logsumexp[0]
        expected_padded[row, :, : len(its_tokens)] = add_sinks(its_tokens, logsumexp)[0]
    _add_sinks_to_padded(attended, padded, rows.bounds, add_sinks)
    torch.testing.assert_close([attended, padded], [expected, expected_padded])


@every_version
@pytest.mark.parametrize(("rows", "head_dim"), [(1, 64), (3, 24)])
def test_sinks_rescale_the_output_and_widen_the_logsumexp(kind, dtype, rows, head_dim):
    def formula(attended):
        logits = torch.stack([logsumexp, sinks[:, None].expand_as(logsumexp)]).to(attended.dtype)
        share_of_keys = logits.softmax(0)[0].permute(0, 2, 1).flatten(0, 1)
        return attended * share_of_keys[:, :, None], logits.logsumexp(0)

    attended = random(rows * 70, 5, head_dim, dtype=dtype)
    logsumexp = random(rows, 5, 70, scale=3)
    sinks = torch.tensor([-200.0, -1.0, 0.5, 4.0, 200.0], device=DEVICE)
    rescaled = attended.clone()
    widened = kernels(kind).attention_sinks.add(rescaled, logsumexp, sinks)
    assert_accurate([rescaled, widened], formula, attended)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 40])
def test_a_graph_with_sinks_follows_new_bounds(window):
    if GpuProfile.detect(DEVICE).attention == "efficient":
        pytest.skip("this GPU records no graphs")

    def through(rows):
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        out = attend_with_sinks(*leaves, rows, window, "flash", SCALE, add_sinks)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    add_sinks = partial(kernels("triton").attention_sinks.add, sinks=SINKS)
    q, k, v, grad = (random(640, heads, 64, dtype=torch.float16) for heads in (4, 2, 2, 4))
    rows = Segments.of([5, 400, 235], DEVICE)
    expected = through(rows)
    bounds = torch.tensor([0, 300, 640, 640, 640], dtype=torch.int32, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = through(Segments((), bounds, 640, is_dense=False))
    bounds[:4] = rows.bounds
    graph.replay()
    for result, reference in zip(results, expected, strict=True):
        assert error(result, reference) < 1e-4  # flash attention sums dq in no fixed order


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["efficient", "flash"])
def test_gemmas_wide_heads(backend):
    rows = Segments.of([170, 300], DEVICE)
    check(lambda q, k, v: attend(q, k, v, rows, 40, backend, SCALE), torch.float16, rows.lengths, 40, head_dim=256)


@pytest.mark.gpu
def test_dense_heads_of_256_take_cudnn_where_it_has_them():
    rows = Segments.of([256, 256], DEVICE)
    best = GpuProfile.detect(DEVICE).attention
    check(lambda q, k, v: attend(q, k, v, rows, None, best, SCALE), torch.float16, rows.lengths, None, head_dim=256)


@every_version
@pytest.mark.parametrize("window", [None, 5])
def test_capped_scores_in_several_runs(kind, dtype, window, monkeypatch):
    interpreted = kind == "triton" and DEVICE.type == "cpu"
    lengths = [1, 20, 2] if interpreted else [1, 170, 33, 1300]
    monkeypatch.setattr("engine.kernels.attention.capped._MOST_QUERIES", 16 if interpreted else 128)
    monkeypatch.setattr("engine.kernels.softcap._BLOCK", 16 if interpreted else 1024)
    rows = Segments.of(lengths, DEVICE)
    kernel = kernels(kind).softcap
    check(lambda q, k, v: attend_capped(q, k, v, rows, window, SCALE, 2.0, kernel), dtype, lengths, window, cap=2.0)


@every_version
@pytest.mark.parametrize(("window", "is_recorded"), [(70, False), (None, True)], ids=["window", "as-in-a-graph"])
def test_wide_heads_in_several_chunks(kind, dtype, window, is_recorded, monkeypatch):
    interpreted = DEVICE.type == "cpu"
    lengths = [1, 130, 33, 40] if interpreted else [1, 170, 33, 700, 128]
    monkeypatch.setattr("engine.kernels.attention.wide._KEYS_PER_TOKEN", 128 if interpreted else 256)
    rows = Segments.of(lengths, DEVICE)
    if is_recorded and kind == "triton":
        rows = Segments((), torch.cat([rows.bounds, rows.bounds[-1].repeat(3)]), longest=sum(lengths), is_dense=False)
    kernel = kernels(kind).wide_attention
    head_dim = 64 if interpreted else 512
    check(lambda q, k, v: kernel.attend(q, k, v, rows, window, SCALE), dtype, lengths, window, head_dim=head_dim)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_scores_of_wide_heads_err_at_most_twice_as_much_as_in_torchs_operator(dtype):
    if not GpuProfile.detect(DEVICE).bf16:
        pytest.skip("this GPU does not use the kernels")
    triton = kernels("triton").wide_attention
    fallback = kernels("torch").wide_attention
    rows = Segments.of([1500, 37, 1100], DEVICE)
    inputs = [random(sum(rows.lengths), heads, 512, dtype=dtype, scale=0.6) for heads in (8, 2, 2, 8)]
    exact = through_wide(fallback, rows, *(each.float() for each in inputs))
    results = zip(through_wide(triton, rows, *inputs), through_wide(fallback, rows, *inputs), exact, strict=True)
    for ours, torchs, reference in results:
        assert error(ours, reference) <= 2 * error(torchs, reference)


@pytest.mark.gpu
def test_a_graph_of_wide_heads_follows_new_bounds():
    triton = kernels("triton").wide_attention
    inputs = [random(640, heads, 512, dtype=torch.float16, scale=0.3) for heads in (8, 2, 2, 8)]
    rows = Segments.of([5, 400, 235], DEVICE)
    expected = through_wide(triton, rows, *inputs)
    recorded = Segments((), torch.tensor([0, 300, 640, 640], dtype=torch.int32, device=DEVICE), 640, is_dense=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = through_wide(triton, recorded, *inputs)
    recorded.bounds.copy_(rows.bounds)
    graph.replay()
    assert all(map(torch.equal, results, expected))


def through_wide(wide, rows, q, k, v, grad):
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    out = wide.attend(*leaves, rows, None, 1.0)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def check(attention, dtype, lengths, window, cap=None, head_dim=64, sinks=None):
    def through(attention, qkv, grad):
        qkv = qkv.detach().requires_grad_()
        out = attention(*qkv.unflatten(1, (-1, head_dim)).split([4, 2, 2], dim=1)).flatten(1)
        (d_qkv,) = torch.autograd.grad(out, qkv, grad)
        # A lone token's output is its value, whatever q and k are.
        return [out, d_qkv] if lengths == [1] else [out, *d_qkv.tensor_split([4 * head_dim, 6 * head_dim], dim=1)]

    def eager(q, k, v):
        row = torch.repeat_interleave(torch.tensor(lengths)).to(DEVICE)
        gap = torch.arange(len(q), device=DEVICE)[:, None] - torch.arange(len(q), device=DEVICE)
        visible = (row[:, None] == row) & (gap >= 0) & (gap < (window or len(q)))
        k = k.repeat_interleave(2, dim=1)
        v = v.repeat_interleave(2, dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * SCALE
        scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(-1, len(q), 1)], dim=2)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2)[:, :, : len(k)], v)

    qkv, grad = (random(sum(lengths), heads * head_dim, dtype=dtype) for heads in (8, 4))
    assert_accurate(through(attention, inset(qkv), grad), lambda *inputs: through(eager, *inputs), qkv, grad)


@given(st.lists(st.integers(1, 40) | st.integers(1, 9000), min_size=1, max_size=60))
def test_runs_cover_the_rows_and_pad_them_by_a_bounded_amount(lengths):
    runs = Segments.of(lengths, torch.device("cpu")).groups
    assert [length for _, bounds, _ in runs for length in bounds.diff().tolist()] == lengths
    assert [tokens.start for tokens, _, _ in runs] == [0, *(tokens.stop for tokens, _, _ in runs[:-1])]
    for tokens, bounds, longest in runs:
        assert (bounds[0], bounds[-1], longest) == (0, tokens.stop - tokens.start, bounds.diff().max())
        assert (len(bounds) - 1) * longest <= padded_tokens(sum(lengths))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[16384], [8192, *[32] * 256]], ids=["one-row", "one-long-among-short"])
def test_memory_is_linear_in_the_tokens_on_old_gpus(lengths):
    qkv = random(sum(lengths), 12, 128, dtype=torch.float16).requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(*qkv.split([8, 2, 2], dim=1), Segments.of(lengths, DEVICE), None, "efficient").sum().backward()
    # The scores of one head alone would be 11 times qkv, and the second case's rows padded to the longest 170 times.
    assert torch.cuda.max_memory_allocated() - before < 10 * qkv.nbytes


@every_version
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 24), (5, 256)])
def test_the_gate_reads_and_writes_between_the_q_heads(kind, dtype, heads, head_dim):
    def formula(attended, gates, grad):
        inputs = [each.clone().requires_grad_() for each in (attended, gates)]
        gated = (inputs[0] * inputs[1].sigmoid()).flatten(1)
        return gated, gated, *torch.autograd.grad(gated, inputs, grad)

    layout = HeadLayout(heads, 0, head_dim, is_gated=True)
    width = heads * head_dim
    attended = random(heads, 7, head_dim, dtype=dtype).transpose(0, 1)
    gates = layout.gates(random(7, 2 * width, dtype=dtype, scale=3))
    grad = random(7, width, dtype=dtype)
    gated = poisoned(7, width, dtype)
    gated_again = poisoned(7, width, dtype)
    d_attended = grad.clone()
    d_projected = poisoned(7, 2 * width, dtype)
    kernels(kind).attention_gate.forward(attended, gates, gated)
    kernels(kind).attention_gate.backward(attended, gates, gated_again, d_attended, layout.gates(d_projected))
    results = [gated, gated_again, d_attended.view_as(attended), layout.gates(d_projected)]
    assert_accurate(results, formula, attended, gates, grad)
    assert layout.split(d_projected).q.isnan().all(), "wrote over q's gradient"
