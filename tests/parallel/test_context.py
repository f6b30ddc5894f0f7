"""Rows that several ranks share."""

import functools

import pytest

import engine
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, in_groups, reference_steps, train_steps
from tests.support.ranks import run_ranks
from tests.support.zoo import FUSED

# The last has no targets, and too few tokens to split.
ROWS = [*tiny.make_rows([1, 3, 9, 27, 14]), engine.Example([7])]
# Of one family, one is enough. The other has a single head of keys.
FAMILIES = [name for name in FUSED if not name.endswith("-with-images")]
LIMIT = 0.1  # of the gradient's norm, so that every step is clipped


def gradients_of_each(models, keys):
    results = []
    for base, adapter in models:
        model = engine.load(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=28, recompute=2, **keys)
        loss = in_groups(model, 2).forward_backward(ROWS).item()
        results.append((loss, reference.engine_gradients(model)))
    return results


def test_every_family_with_shared_rows_in_groups_on_streamed_weights(zoo):
    models = [zoo(name) for name in FAMILIES]
    by_rank = run_ranks(2, gradients_of_each, models, {"context_parallel": 2, "offload_weights": "all"})
    for name, model, *results in zip(FAMILIES, models, *by_rank, strict=True):
        expected_loss, expected = reference.gradients(reference.load(*model), ROWS[:-1])
        for loss, gradients in results:
            assert loss == pytest.approx(expected_loss, rel=1e-5), name
            assert max(reference.error(gradients[key], expected[key]) for key in expected) <= 1e-4, name


def in_triton(base, adapter, rows):
    keys = {"context_parallel": 2, "offload_weights": "all", "kernels": "triton", "micro_batch_tokens": 9}
    model = in_groups(engine.load(base, init_adapter=adapter, dtype="fp32", **keys), 2)
    model.forward_backward(rows)
    return reference.engine_gradients(model)


@pytest.mark.parametrize(
    "fields",
    [
        FUSED["gpt-oss"] | {"num_local_experts": 2},
        FUSED["qwen3.5"] | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2},
    ],
    ids=["sinks-in-a-window", "deltanet"],
)
def test_the_triton_kernels_take_a_share_of_the_heads(fields, tmp_path):
    two_layers = {"num_hidden_layers": 2, "layer_types": fields["layer_types"][:2]}
    base = tiny.write_model(tmp_path / "base", **fields | two_layers)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    rows = tiny.make_rows([7, 3], longest_prompt=2)
    expected = reference.gradients(reference.load(base, adapter), rows)[1]
    for gradients in run_ranks(2, in_triton, base, adapter, rows):
        reference.assert_same(gradients, expected)


def three_steps(base, adapter, keys):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=20, **keys)
    model.check_memory()
    return train_steps(model, max_grad_norm=LIMIT) | {"logprobs": model.logprobs(ROWS)}


@pytest.mark.parametrize(
    ("ranks", "keys", "heads"),
    [
        (4, {"parallel": "fsdp", "context_parallel": 2}, {"num_attention_heads": 4, "num_key_value_heads": 1}),
        (3, {"parallel": "ddp", "context_parallel": 3}, {"num_attention_heads": 6, "num_key_value_heads": 2}),
        (2, {"parallel": "zero3", "context_parallel": 2}, {"num_attention_heads": 4, "num_key_value_heads": 4}),
    ],
    ids=["two-pairs", "groups-of-heads-that-are-cut", "zero3"],
)
def test_three_steps_equal_transformers(ranks, keys, heads, tmp_path):
    base = tiny.write_model(tmp_path / "base", "mistral", sliding_window=5, head_dim=16, **heads)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    results = run_ranks(ranks, three_steps, base, adapter, keys)
    trained = reference.load(base, adapter)
    assert_same_run(results, reference_steps(trained, BATCHES, LIMIT))
    for result in results:
        for row, logprobs in zip(ROWS[:-1], result["logprobs"], strict=False):
            assert reference.error(logprobs, reference.logprobs(trained, row)) < 1e-4
        assert len(result["logprobs"][-1]) == 0


def with_unlike_gpus(base, adapter):
    """The first rank has room for all activations, and the second for none."""
    load = functools.partial(engine.load, base, init_adapter=adapter, dtype="fp32", context_parallel=2, parallel="ddp")
    least = load(recompute="all", micro_batch_tokens=2048).plan.ranks[1]
    model = load(
        gpu_memory=[10, (least.memory.peak + least.placement.gpu.context + 1) / 2**30], micro_batch_tokens=2048
    )
    model.forward_backward(tiny.make_rows([2000]))
    return [rank.usual.kept for rank in model.plan.ranks], reference.engine_gradients(model)


def test_ranks_with_unlike_gpus_recompute_the_same_layers(base, adapter):
    expected = reference.gradients(reference.load(base, adapter), tiny.make_rows([2000]))[1]
    for (roomy, tight), gradients in run_ranks(2, with_unlike_gpus, base, adapter, timeout=100):
        assert roomy > tight
        reference.assert_same(gradients, expected)
