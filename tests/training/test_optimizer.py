import math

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
    start, peft_model = reference.engine_weights(model), reference.load(base, adapter)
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


def test_8_bit_adamw_follows_adamw_and_its_state_goes_out_and_in(base, adapter):
    def run(name, state=None, start=None):
        model = engine.load(base, init_adapter=adapter, dtype="fp32")
        optimizer = engine.Optimizer(model, 1e-3, optimizer=name)
        if state:
            model.adapters.flat.data.copy_(start)
            optimizer.load_state_dict(state)
        before = model.adapters.flat.data.clone()
        for batch in BATCHES:
            model.forward_backward(batch)
            optimizer.step()
        return model.adapters.flat.data - before, optimizer.state_dict(), model.adapters.flat.data

    exact, rough = run("adamw"), run("adamw_8bit")
    assert 0 < reference.error(rough[0], exact[0]) < 0.05
    assert {value.dtype for key, value in rough[1].items() if "exp_avg" in key} == {torch.float32}
    assert reference.error(run("adamw_8bit", *rough[1:])[0], run("adamw", *rough[1:])[0]) < 0.05


def test_a_torch_optimizer_on_the_adapter_parameters(model, base, adapter):
    optimizer, start = torch.optim.SGD(model.adapter_parameters().values(), 0.1), reference.engine_weights(model)
    for batch in BATCHES:
        optimizer.zero_grad()
        model.forward_backward(batch)
        torch.nn.utils.clip_grad_norm_(model.adapter_parameters().values(), 1.0)
        optimizer.step()
    expected = reference_steps(reference.load(base, adapter))["end"]
    reference.assert_same(changes(reference.engine_weights(model), start), changes(expected, start))


def test_fp16_backs_off_until_the_gradient_fits(base, adapter):
    model = engine.load(base, init_adapter=adapter, dtype="fp16")
    model.trainable._scaler.scale, optimizer, norms = 2.0**24, engine.Optimizer(model), []
    while not norms or not math.isfinite(norms[-1]):
        assert len(norms) < 20
        model.forward_backward(BATCHES[0])
        norms.append(optimizer.step())
    assert model.trainable._scaler.scale == 2.0 ** (26 - 2 * len(norms)) < 2.0**24
    assert norms[-1] == pytest.approx(reference_steps(reference.load(base, adapter))["norms"][0], rel=0.01)


def test_fp16_accumulates_and_skips_no_first_step_even_for_one_token(base, adapter):
    batches, model = [tiny.make_rows([1]), BATCHES[1]], engine.load(base, init_adapter=adapter, dtype="fp16")
    for batch in batches:
        model.forward_backward(batch)
    first, second = (reference.gradients(reference.load(base, adapter), batch)[1] for batch in batches)
    reference.assert_same(reference.engine_gradients(model), {name: first[name] + second[name] for name in first}, 0.01)


def test_the_loss_scale_grows_after_a_thousand_good_steps():
    scaler, fixed = LossScaler(dynamic=True), LossScaler(dynamic=False)
    for finite in [True, False] + [True] * 999:
        scaler.update(finite)
        fixed.update(finite)
    assert scaler.scale == 16
    scaler.update(True)
    assert (scaler.scale, fixed.scale) == (32, 1)


def test_a_decaying_schedule_needs_the_total(model):
    with pytest.raises(engine.InputError, match="total_steps"):
        engine.Optimizer(model, lr_scheduler="cosine")
