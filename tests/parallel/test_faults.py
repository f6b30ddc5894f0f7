"""What breaks distributed trainers, in every mode. One set of processes serves several checks, to save start-ups."""

import math

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.layouts import (
    BATCHES,
    MODES,
    assert_same_run,
    layouts,
    merged,
    reference_steps,
    train_steps,
)
from tests.support.ranks import run_ranks

EVAL_ROWS = tiny.make_rows([2, 30, 1, 8, 13], seed=3)


def squared(logprobs, row):
    return logprobs.square().sum()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def dropout_gradients(base, adapter, **settings):
    model = engine.load(base, init_adapter=adapter, lora=engine.Lora(dropout=0.1), dtype="fp32", **settings)
    model.forward_backward(BATCHES[1])
    return reference.engine_gradients(model)


def numbers(base, adapter, layout):
    torch.manual_seed(join().rank)
    model = engine.load(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=12, **layout)
    result = {"logprobs": model.logprobs(EVAL_ROWS), "one_by_one": [model.logprobs([row])[0] for row in EVAL_ROWS]}
    result["custom_loss"] = sum(model.forward_backward(batch, squared, divisor=2).item() for batch in BATCHES[:2])
    result["custom_gradients"] = reference.engine_gradients(model)
    torch.optim.SGD(model.adapter_parameters().values()).zero_grad()
    result |= train_steps(model)
    result["dropout"] = {kind: dropout_gradients(base, adapter, recompute=kind, **layout) for kind in ("none", "all")}
    result["fresh"] = reference.engine_weights(engine.load(base, seed=7, **layout))
    return result


@layouts()
def test_numbers_do_not_depend_on_the_layout(base, adapter, ranks, layout):
    results = run_ranks(ranks, numbers, base, adapter, layout)
    peft_model = reference.load(base, adapter)

    expected = dict(enumerate(reference.logprobs(peft_model, row) for row in EVAL_ROWS))
    for result in results:
        reference.assert_same(dict(enumerate(result["logprobs"])), expected)
        reference.assert_same(dict(enumerate(result["one_by_one"])), expected)

    # A custom loss, accumulated over two calls.
    loss = sum(squared(reference.logprobs(peft_model, row), row) for row in BATCHES[0] + BATCHES[1]) / 2
    loss.backward()
    assert [result["custom_loss"] for result in results] == pytest.approx([loss.item()] * ranks, rel=1e-5)
    gradients = {name: parameter.grad for name, parameter in reference.parameters(peft_model).items()}
    reference.assert_same(merged(result["custom_gradients"] for result in results), gradients)

    assert_same_run(results, reference_steps(peft_model))

    alone = dropout_gradients(base, adapter)
    for kind in ("none", "all"):
        reference.assert_same(merged(result["dropout"][kind] for result in results), alone)

    fresh = reference.engine_weights(engine.load(base, seed=7))
    assert_identical(merged(result["fresh"] for result in results), fresh)


def overflow_on_one_rank(base, adapter, layout):
    model = engine.load(base, init_adapter=adapter, dtype="fp16", **layout)
    optimizer = engine.Optimizer(model)
    start = reference.engine_weights(model)

    def poison(decoder, inputs):
        if model.ranks.rank == 1:
            model.adapters.gradient[0] = math.inf

    hook = model.decoder.register_forward_pre_hook(poison)
    model.forward_backward(BATCHES[0])
    hook.remove()
    result = {"norm": optimizer.step(), "scale": optimizer.counters()["loss_scale"]}
    assert_identical(reference.engine_weights(model), start)
    model.forward_backward(BATCHES[0])
    result |= {"next_norm": optimizer.step(), "weights": reference.engine_weights(model)}
    assert not any(torch.equal(start[name], result["weights"][name]) for name in start)
    return result


@layouts(counts=[2])
def test_an_overflow_on_one_rank_makes_all_skip(base, adapter, ranks, layout):
    results = run_ranks(ranks, overflow_on_one_rank, base, adapter, layout)
    peft_model = reference.load(base, adapter)
    _, expected_norms = reference.train(peft_model, BATCHES[:1], torch.optim.SGD(peft_model.parameters()))
    for result in results:
        assert not math.isfinite(result["norm"])
        assert result["scale"] == 8
        assert result["next_norm"] == pytest.approx(expected_norms[0], rel=0.01)
    merged(result["weights"] for result in results)  # asserts that the ranks agree


def save_sharded_nf4(base, adapter, layout, folder):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize="nf4", **layout)
    train_steps(model, BATCHES[:1])
    decode = model.kernels.quant.decode
    decoded = []
    model.kernels.quant.decode = lambda *arguments: decoded.append(decode(*arguments))

    def gathers_and_decodes(action):
        decoded.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            action()
        return sum("allgather_base" in event.name for event in profile.events()), len(decoded)

    assert gathers_and_decodes(lambda: model.save_adapter(folder)) == (0, 0)
    gathers, decodes = gathers_and_decodes(lambda: model.logprobs(EVAL_ROWS))
    assert decodes > 0
    assert (gathers > 0) == (layout["parallel"] in ("fsdp", "zero3"))
    return model.logprobs(EVAL_ROWS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_stock_peft_loads_what_any_mode_saves(base, tmp_path, mode):
    start = tiny.write_adapter(base, tmp_path / "start", r=3)
    live = run_ranks(2, save_sharded_nf4, base, start, {"parallel": mode}, tmp_path / "saved")[0]
    saved = load_file(tmp_path / "saved/adapter_model.safetensors")
    theirs = load_file(start / "adapter_model.safetensors")
    assert {key: value.shape for key, value in saved.items()} == {key: value.shape for key, value in theirs.items()}
    loaded = reference.load(base, tmp_path / "saved", "nf4")
    reference.assert_same(
        dict(enumerate(live)), {n: reference.logprobs(loaded, row) for n, row in enumerate(EVAL_ROWS)}
    )


def continue_from(base, adapter, layout, folder, state, batches):
    model = engine.load(base, init_adapter=adapter, lora=engine.Lora(dropout=0.1), dtype="fp32", **layout)
    optimizer = engine.Optimizer(model, 1e-2, lr_scheduler="cosine", total_steps=4)
    if state:
        optimizer.load_state_dict(state)
    for batch in batches:
        model.forward_backward(batch)
        optimizer.step()
    model.save_adapter(folder)
    return optimizer.state_dict()


def test_named_state_moves_between_layouts(base, adapter, tmp_path):
    state = None
    start = adapter
    for batch, (ranks, mode) in zip(BATCHES, [(2, "zero2"), (3, "pipeline"), (3, "zero3")], strict=True):
        state = run_ranks(ranks, continue_from, base, start, {"parallel": mode}, tmp_path / mode, state, [batch])[0]
        start = tmp_path / mode
    unbroken = continue_from(base, adapter, {}, tmp_path / "unbroken", None, BATCHES)
    assert state.keys() == unbroken.keys()
    assert state["steps"] == state["updates"] == 3
    moments = [key for key in state if key.endswith(("exp_avg", "exp_avg_sq"))]
    assert len(moments) == 2 * 2 * 7 * 3  # moments, A and B, modules, layers
    reference.assert_same({key: state[key] for key in moments}, {key: unbroken[key] for key in moments})
