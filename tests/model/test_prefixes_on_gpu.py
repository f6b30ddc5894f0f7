"""Shared prefixes in 16 bits, through each of a GPU's ways to mix tokens, and replayed from CUDA graphs."""

from functools import partial

import pytest
import torch

from engine.hardware.profile import GpuProfile
from engine.kernels.attention.prefixes import FlashOverPrefixes, SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.model.fused.padding import GraphShape, padded_prefixes
from engine.planner.data_workloads import of_answers
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import tiny
from tests.support.halves import assert_gradients_are_accurate
from tests.support.kernels import assert_accurate, kernels, random
from tests.support.other_gpu import load_as
from tests.support.reference import DEVICE
from tests.support.sharing import answers_to

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GpuProfile.detect(DEVICE).bf16, reason="needs flash attention")]

SCALE = 0.1
LENGTHS = [430, 301, 560, 170, 9, 200, 200]
SHARED = [0, 300, 300, 130, 0, 0, 64]


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "has_sinks"),
    [
        (torch.bfloat16, 128, None, False),
        (torch.float16, 256, None, False),
        (torch.bfloat16, 128, 40, False),
        (torch.bfloat16, 64, None, True),
        (torch.float16, 64, 200, True),
    ],
    ids=str,
)
def test_flash_attention(dtype, head_dim, window, has_sinks, is_padded):
    rows = SharedPrefixes.of(LENGTHS, SHARED, DEVICE)
    tokens = len(rows.own)
    sinks = torch.tensor([-2.0, 1.0, 3.5, 6.0] if has_sinks else [-torch.inf] * 4, device=DEVICE)

    def ours(*heads):
        whole = Segments.of(LENGTHS, DEVICE)
        prefixes = rows
        if is_padded:
            shape = GraphShape(None, tokens=1152, rows=16, is_dense=False, policies=(), repeated=1792, longest=560)
            whole, prefixes = padded_prefixes(whole, rows, shape)
            heads = [torch.cat([each, each[: 1152 - tokens]]) for each in heads]
        add_sinks = partial(kernels("torch").attention_sinks.add, sinks=sinks) if has_sinks else None
        return FlashOverPrefixes.apply(*heads, prefixes, whole, kernels("triton").repeats, window, SCALE, add_sinks)

    def eager(q, k, v):
        row = torch.repeat_interleave(torch.tensor(LENGTHS)).to(DEVICE)
        gap = rows.positions[rows.own, None] - rows.positions
        visible = (row[rows.own, None] == row) & (gap >= 0) & (gap < (window or tokens))
        k, v = (each[rows.sources].repeat_interleave(2, dim=1) for each in (k, v))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * SCALE).masked_fill(~visible, -torch.inf)
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, tokens, 1)], dim=2)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], v)

    def through(attention, qkv, grad):
        qkv = qkv.detach().requires_grad_()
        out = attention(*qkv.split([4, 2, 2], dim=1))[:tokens]
        return [out, *torch.autograd.grad(out, qkv, grad)[0].split([4, 2, 2], dim=1)]

    inputs = [random(tokens, heads, head_dim, dtype=dtype) for heads in (8, 4)]
    assert_accurate(through(ours, *inputs), partial(through, eager), *inputs)


@pytest.mark.parametrize(
    ("name", "dtype", "like", "replays"),
    [
        pytest.param("qwen3", "bf16", None, 2, id="flash"),
        pytest.param("qwen3.5", "fp16", "t4", 0, id="memory-efficient"),
        pytest.param("qwen3.5-with-images", "bf16", None, 2, id="delta-rule"),
        pytest.param("gemma2", "bf16", None, 0, id="capped"),
    ],
)
def test_gradients_err_at_most_twice_as_much_as_peft(zoo, name, dtype, like, replays):
    """The first batch runs without a graph, the second is recorded, and the third has other rows in the same graph."""
    base, adapter = zoo(name)
    gpu = like and GpuProfile.named(like)
    model = load_as(gpu, base, init_adapter=adapter, dtype=dtype, max_length=256, recompute=1)
    repeated = []
    model.decoder.register_forward_pre_hook(lambda _, inputs: repeated.append(inputs[0].micro_batch.repeated))
    batches = [
        answers_to(120, [30, 1, 70, 50]),
        answers_to(100, [60, 60, 60, 60], seed=1),
        answers_to(90, [3, 40, 20], seed=2) + answers_to(130, [9, 33], seed=3),
    ]
    for number, rows in enumerate(batches):
        model.trainable.clear_gradient()
        model.forward_backward(rows)
        if number != 1:
            assert_gradients_are_accurate(model, base, adapter, rows)
    assert repeated == [360, 300, 310]
    assert model.decoder.graph_replays == replays


@pytest.mark.parametrize("like", [None, "t4"])
def test_the_planned_peak_covers_the_operators_workspace(tmp_path, like):
    """Attention outweighs all else in this model."""
    base = tiny.write_model(tmp_path, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
    settings = model_settings(base, dtype="fp16", kernels="torch", micro_batch_tokens=4096, recompute="all")
    setup = check_setup(settings, like and GpuProfile.named(like))
    plan = plan_model(setup, of_answers([2048], 1, 8, 256, setup.definition.spec))
    model = load_model(setup, plan, fetch_weights(setup))
    model.decoder.use_graphs(0)
    rows = answers_to(2048, [256] * 8)
    model.forward_backward(rows)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.forward_backward(rows)
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= plan.ranks[0].memory.activations <= 1.35 * peak
