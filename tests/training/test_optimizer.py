import math
from typing import NamedTuple

import pytest
import torch
import transformers

import engine
from engine.training.loss_scaler import LossScaler
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, changes, reference_steps, train_steps


@pytest.fixture
def model(base, adapter):
    return engine.load(base, init_adapter=adapter, dtype="fp32")


def test_sgd_with_clipping(model, base, adapter):
    assert_same_run([train_steps(model)], reference_steps(reference.load(base, adapter)))


@pytest.mark.parametrize(
    "schedule", ["linear", "cosine", "cosine_with_restarts", "polynomial", "constant_with_warmup", "inverse_sqrt"]
)
def test_adamw_with_decay_and_a_schedule(model, base, adapter, schedule):
    start = reference.engine_weights(model)
    peft_model = reference.load(base, adapter)
    settings = {
        "lr_scheduler": schedule,
        "warmup_steps": 0.3,
        "total_steps": 6,
        "weight_decay": 0.5,
        "max_grad_norm": 0,
    }
    optimizer = engine.Optimizer(model, 1e-3, **settings)
    for batch in BATCHES * 2:
        model.forward_backward(batch)
        optimizer.step()
    adamw = torch.optim.AdamW(reference.parameters(peft_model).values(), 1e-3, weight_decay=0.5)
    reference.train(peft_model, BATCHES * 2, adamw, 0, transformers.get_scheduler(schedule, adamw, 2, 6))
    # Adam turns the rounding error of a near-zero gradient into a visible step.
    reference.assert_same(
        changes(reference.engine_weights(model), start), changes(reference.parameters(peft_model), start), 1e-3
    )


class Steps(NamedTuple):
    change: torch.Tensor
    weights: torch.Tensor
    state: dict


def test_8_bit_adamw_follows_adamw_and_its_state_goes_out_and_in(base, adapter):
    def take_steps(name, earlier=None):
        model = engine.load(base, init_adapter=adapter, dtype="fp32")
        optimizer = engine.Optimizer(model, 1e-3, optimizer=name)
        weights = model.adapters.flat.data
        if earlier:
            weights.copy_(earlier.weights)
            optimizer.load_state_dict(earlier.state)
        before = weights.clone()
        for batch in BATCHES:
            model.forward_backward(batch)
            optimizer.step()
        return Steps(weights - before, weights, optimizer.state_dict())

    exact = take_steps("adamw")
    in_8_bits = take_steps("adamw_8bit")
    assert 0 < reference.error(in_8_bits.change, exact.change) < 0.05
    assert {value.dtype for key, value in in_8_bits.state.items() if "exp_avg" in key} == {torch.float32}
    assert reference.error(take_steps("adamw_8bit", in_8_bits).change, take_steps("adamw", in_8_bits).change) < 0.05


def test_load_plans_for_the_optimizer_that_it_is_told_of(base):
    def planned_per_value(**keys):
        model = engine.load(base, **keys)
        return model.plan.ranks[0].memory.training / len(model.adapters.flat)

    assert planned_per_value() == pytest.approx(16, abs=0.1)
    assert planned_per_value(optimizer="adamw_8bit") == pytest.approx(10, abs=0.1)
    with pytest.raises(engine.InputError, match="optimizer"):
        engine.load(base, optimizer="lion")


def test_a_torch_optimizer_on_the_adapter_parameters(model, base, adapter):
    optimizer = torch.optim.SGD(model.adapter_parameters().values(), 0.1)
    start = reference.engine_weights(model)
    for batch in BATCHES:
        optimizer.zero_grad()
        model.forward_backward(batch)
        torch.nn.utils.clip_grad_norm_(model.adapter_parameters().values(), 1.0)
        optimizer.step()
    expected = reference_steps(reference.load(base, adapter))["end"]
    reference.assert_same(changes(reference.engine_weights(model), start), changes(expected, start))


def test_fp16_backs_off_until_the_gradient_fits(base, adapter):
    model = engine.load(base, init_adapter=adapter, dtype="fp16")
    optimizer = engine.Optimizer(model)
    optimizer.load_state_dict(optimizer.state_dict() | {"loss_scale": torch.tensor(2.0**24)})
    norms = []
    while not norms or not math.isfinite(norms[-1]):
        assert len(norms) < 20
        model.forward_backward(BATCHES[0])
        norms.append(optimizer.step())
    overflows = len(norms) - 1
    assert overflows > 0
    assert optimizer.state_dict()["loss_scale"] == 2.0**24 / 4**overflows
    assert norms[-1] == pytest.approx(reference_steps(reference.load(base, adapter))["norms"][0], rel=0.01)


def test_fp16_accumulates_and_skips_no_first_step_even_for_one_token(base, adapter):
    batches = [tiny.make_rows([1]), BATCHES[1]]
    model = engine.load(base, init_adapter=adapter, dtype="fp16")
    for batch in batches:
        model.forward_backward(batch)
    _, first = reference.gradients(reference.load(base, adapter), batches[0])
    _, second = reference.gradients(reference.load(base, adapter), batches[1])
    reference.assert_same(reference.engine_gradients(model), {name: first[name] + second[name] for name in first}, 0.01)


def test_the_loss_scale_grows_after_a_thousand_good_steps():
    scaler = LossScaler(dynamic=True)
    fixed = LossScaler(dynamic=False)
    for finite in [True, False] + [True] * 999:
        scaler.update(finite)
        fixed.update(finite)
    assert scaler.scale == 16
    scaler.update(True)
    assert scaler.scale == 32
    assert fixed.scale == 1


def test_a_decaying_schedule_needs_the_total(model):
    with pytest.raises(engine.InputError, match="total_steps"):
        engine.Optimizer(model, lr_scheduler="cosine")
