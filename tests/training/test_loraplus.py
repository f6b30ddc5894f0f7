"""LoRA+ and Adam's betas and epsilon, against PEFT's optimizer."""

import pytest
import torch
from peft.optimizers import create_loraplus_optimizer

import engine
from engine.weights.bnb import import_bitsandbytes
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, changes, merged, steps_through, with_state_on_host
from tests.support.ranks import run_ranks

# Each has another way to share the flat buffer.
MODES = ["fsdp", "zero2", "pipeline"]
RATE = 1e-3
# Its B is of order 1, so a smaller change would drown in fp32's rounding.
EMBEDDING_RATE = 3e-3
KEYS = {
    "loraplus_lr_ratio": 8,
    "loraplus_lr_embedding": EMBEDDING_RATE,
    "weight_decay": 0.5,
    "adam_beta1": 0.5,
    "adam_beta2": 0.7,
    "adam_epsilon": 1e-3,
}
ADAM_OPTIONS = {"betas": (0.5, 0.7), "eps": 1e-3}


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """With this rank, the rates change inside the 8-bit optimizer's blocks."""
    targets = ["embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"]
    return tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"), r=3, target_modules=targets)


def peft_changes(base, adapter, optimizer_class, **options):
    model = reference.load(base, adapter)
    start = {name: parameter.detach().clone() for name, parameter in reference.parameters(model).items()}
    optimizer = create_loraplus_optimizer(
        model,
        optimizer_class,
        lr=RATE,
        loraplus_lr_ratio=8,
        loraplus_lr_embedding=EMBEDDING_RATE,
        loraplus_weight_decay=0.5,
        **options,
    )
    reference.train(model, BATCHES, optimizer)
    return changes(reference.parameters(model), start)


def engine_changes(base, adapter, layout, checkpoints=None, on_host=False, **keys):
    """With `checkpoints`, a new optimizer takes each step."""
    model = engine.load(base, init_adapter=adapter, dtype="fp32", **layout)
    start = reference.engine_weights(model)
    if on_host:
        with_state_on_host(model)
    steps_through(checkpoints, lambda: (model, engine.Optimizer(model, RATE, **KEYS | keys)))
    return changes(reference.engine_weights(model), start)


def in_each_mode(base, adapter, folder):
    return {mode: engine_changes(base, adapter, {"parallel": mode}, folder / mode) for mode in MODES}


def test_on_two_ranks_through_checkpoints(base, adapter, tmp_path):
    expected = peft_changes(base, adapter, torch.optim.AdamW, **ADAM_OPTIONS)
    results = run_ranks(2, in_each_mode, base, adapter, tmp_path)
    for mode in MODES:
        reference.assert_same(merged(each[mode] for each in results), expected)


def test_sgd(base, adapter):
    expected = peft_changes(base, adapter, torch.optim.SGD)
    reference.assert_same(engine_changes(base, adapter, {}, optimizer="sgd"), expected)


def test_8_bit_state_on_the_host_and_through_checkpoints(base, adapter, tmp_path):
    plain = engine_changes(base, adapter, {}, optimizer="adamw_8bit")
    reference.assert_same(engine_changes(base, adapter, {}, tmp_path, True, optimizer="adamw_8bit"), plain)
    # These tensors are so small that bitsandbytes keeps their state in fp32, which leaves the error of our 8 bits.
    expected = peft_changes(base, adapter, import_bitsandbytes().optim.AdamW8bit, **ADAM_OPTIONS)
    assert all(0 < reference.error(plain[name], expected[name]) < 0.05 for name in expected)


def test_a_run_goes_on_with_its_own_values_and_refuses_others(base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    config = {"model": base, "data": data, "lr_scheduler": "constant", "output_dir": tmp_path / "run"}
    unbroken = engine.train(config | KEYS | {"max_steps": 3, "output_dir": tmp_path / "unbroken"})
    engine.train(config | KEYS | {"max_steps": 1})
    with pytest.raises(engine.InputError, match=r"adam_beta2: it was 0\.7, and is now 0\.9"):
        engine.train(config | {"max_steps": 3, "adam_beta2": 0.9})
    assert [line["loss"] for line in engine.train(config | {"max_steps": 3})] == [line["loss"] for line in unbroken]
