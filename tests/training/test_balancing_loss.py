"""The routers' balancing loss, against transformers + peft on each step's rows as one padded batch."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import engine
from engine.layers.experts.balance import BalancingLoss
from engine.layers.experts.router import Router
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, LEARNING_RATE, assert_same_run, train_steps
from tests.support.ranks import run_ranks
from tests.support.zoo import MIXTURES

# Large, so that the balancing loss makes much of the gradient.
COEFFICIENT = 2.0
ROWS = BATCHES[0]


@pytest.fixture(scope="module")
def balanced(zoo, tmp_path_factory):
    """As `zoo`, with a config.json that asks for the loss."""

    @functools.cache
    def write(name):
        base, adapter = zoo(name)
        base = shutil.copytree(base, tmp_path_factory.mktemp(name) / "base")
        fields = json.loads((base / "config.json").read_text())
        fields.get("text_config", fields).update(output_router_logits=True, router_aux_loss_coef=COEFFICIENT)
        (base / "config.json").write_text(json.dumps(fields))
        return base, adapter

    return write


def padded_output(peft_model, rows):
    def padded(sequences, value):
        return pad_sequence([torch.tensor(each).long() for each in sequences], batch_first=True, padding_value=value)

    return peft_model(
        input_ids=padded([row.input_ids for row in rows], 0),
        attention_mask=padded([[1] * len(row) for row in rows], 0),
        labels=padded([row.labels for row in rows], -100),
    )


def gradients_of(loss, peft_model):
    parameters = reference.parameters(peft_model)
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def assert_as_transformers(model, loss, peft_model, expected_loss, tolerance=1e-4):
    assert loss.item() == pytest.approx(expected_loss.item(), rel=tolerance / 10)
    reference.assert_same(reference.engine_gradients(model), gradients_of(expected_loss, peft_model), tolerance)


@pytest.mark.parametrize("name", MIXTURES)
def test_each_family_adds_it_where_transformers_does(balanced, name, said, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 8)
    base, adapter = balanced(name)
    peft_model = reference.load(base, adapter)
    if peft_model.config.model_type == "granitemoe" and "router_logits" not in peft_model.can_record_outputs:
        pytest.skip(f"transformers {transformers.__version__} means to add it, but records no logits of these routers")
    output = padded_output(peft_model, ROWS)
    model = engine.load(base, init_adapter=adapter, dtype="fp32", recompute=2, micro_batch_tokens=40)
    assert_as_transformers(model, model.forward_backward(ROWS), peft_model, output.loss)
    if getattr(output, "aux_loss", None) is None:
        assert "output_router_logits has no effect" in said.text
    else:
        assert "includes 2 times the routers' balancing loss" in said.text


def test_without_output_router_logits_there_is_one_forward_pass(zoo):
    model = engine.load(zoo("mixtral")[0], recompute="none")
    model.forward_backward(ROWS)
    assert model.decoder.passes_run() == 2 * len(model.decoder.layers)


def run_out_of_memory_in(calls):
    forward = Router.forward
    counter = iter(range(1 << 30))

    def failing(*arguments):
        result = forward(*arguments)
        if next(counter) in calls:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    Router.forward = failing


def steps_in(base, adapter, mode, keys):
    if mode == "ddp" and join().rank == 1:
        # The model has two routers, so these are the second while counting, and then the second of the real pass.
        run_out_of_memory_in(calls={1, 5})
    model = engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode, **keys)
    return train_steps(model) | {"has_retried": model.recovery.current != model.plan.ranks[join().rank]}


@pytest.mark.parametrize(
    ("ranks", "mode", "keys"),
    [
        (2, "ddp", {}),
        (2, "fsdp", {}),
        (2, "fsdp", {"context_parallel": 2, "micro_batch_tokens": 12}),
        (3, "pipeline", {}),
        pytest.param(2, "zero3", {}, marks=pytest.mark.slow),
    ],
)
def test_it_is_the_same_on_any_layout(balanced, ranks, mode, keys):
    """The last batch leaves some ranks only a filler, and the pipeline's middle stage has no router."""
    base, adapter = balanced("qwen3-moe")
    peft_model = reference.load(base, adapter)
    parameters = reference.parameters(peft_model)
    start = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    expected = {"losses": [], "norms": [], "start": start, "end": parameters}
    optimizer = torch.optim.SGD(parameters.values(), LEARNING_RATE)
    for batch in BATCHES:
        optimizer.zero_grad()
        loss = padded_output(peft_model, batch).loss
        loss.backward()
        expected["losses"].append(loss.item())
        expected["norms"].append(torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item())
        optimizer.step()
    results = run_ranks(ranks, steps_in, base, adapter, mode, keys)
    assert_same_run(results, expected)
    assert results[1]["has_retried"] == (mode == "ddp")


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 0.05)])
def test_neither_the_divisor_nor_the_loss_scale_changes_its_weight(balanced, dtype, tolerance):
    base, adapter = balanced("mixtral")
    model = engine.load(base, init_adapter=adapter, dtype=dtype)
    loss = model.forward_backward(ROWS, lambda logprobs, row: 0 * logprobs.sum(), divisor=7)
    peft_model = reference.load(base, adapter)
    expected = COEFFICIENT * padded_output(peft_model, ROWS).aux_loss
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    # No router comes after the last layer's experts.
    found = {name: gradient for name, gradient in reference.engine_gradients(model).items() if gradient.any()}
    expected.backward()
    parameters = reference.parameters(peft_model)
    reached = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    reference.assert_same(found, reached, tolerance)


def test_both_passes_drop_the_same_inputs(balanced, monkeypatch):
    seen = {"count": [], "add_gradient": []}
    for method, calls in seen.items():
        monkeypatch.setattr(BalancingLoss, method, lambda _, logits, other, calls=calls: calls.append(logits.clone()))
    base, adapter = balanced("mixtral")
    model = engine.load(base, init_adapter=adapter, dtype="fp32", lora=engine.Lora(dropout=0.5))
    model.forward_backward(ROWS)
    assert len(seen["count"]) == 3
    for counted, in_backward in zip(seen["count"], reversed(seen["add_gradient"]), strict=True):
        assert reference.error(counted, in_backward) < 1e-6


def test_the_held_out_loss_is_plain_cross_entropy(balanced, zoo, tmp_path):
    base, adapter = balanced("mixtral")
    config = {"model": base, "init_adapter": adapter, "dtype": "fp32", "max_steps": 1, "output_dir": tmp_path / "run"}
    config["data"] = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config["eval_data"] = tiny.write_jsonl(tmp_path / "held-out.jsonl", BATCHES[1])
    (line,) = engine.train(config)
    assert line["loss"] == pytest.approx(padded_output(reference.load(base, adapter), ROWS).loss.item(), rel=1e-5)
    trained = reference.load(zoo("mixtral")[0], tmp_path / "run")
    assert line["eval_loss"] == pytest.approx(reference.loss(trained, BATCHES[1]).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("in_config", "keys", "expected"),
    [
        (False, {"router_aux_loss_coef": COEFFICIENT}, True),
        (False, {"router_aux_loss_coef": COEFFICIENT, "output_router_logits": False}, False),
        (True, {"output_router_logits": False}, False),
    ],
)
def test_keys_take_the_place_of_config_json(zoo, balanced, tmp_path, in_config, keys, expected):
    def first_loss(is_balanced, folder, **keys):
        base, adapter = (balanced if is_balanced else zoo)("mixtral")
        config = {"model": base, "init_adapter": adapter, "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}
        return engine.train(config | keys | {"output_dir": tmp_path / folder})[0]["loss"]

    assert first_loss(in_config, "keys", **keys) == first_loss(expected, "config")
    with pytest.raises(engine.InputError, match="router_aux_loss_coef: it was"):
        first_loss(in_config, "keys", router_aux_loss_coef=0.5, output_router_logits=True)


def test_a_model_without_the_loss_refuses_the_keys(base):
    with pytest.raises(engine.InputError, match="output_router_logits: this model has no balancing loss"):
        engine.train({"model": base, "data": "rows.jsonl", "output_router_logits": True})
