"""Loss and every adapter gradient against transformers + peft."""

from itertools import product

import pytest
import torch

import engine
from engine.data.packing import NO_SHARING
from engine.hardware.profile import GpuProfile
from engine.kernels.dropout import Dropout
from engine.layers.mlp import Mlp
from tests.support import reference, tiny
from tests.support.halves import assert_16_bits_are_accurate
from tests.support.reference import assert_same, engine_gradients, error

BOTH = pytest.mark.parametrize("kernels", ["torch", "triton"])
SHORT = {"max_position_embeddings": 16}
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "biases-without-pre-norms": {"family": "olmo3", "attention_bias": True},
    "window": {"family": "mistral", "sliding_window": 5},
    "odd-shapes": {"hidden_size": 72, "intermediate_size": 88, "head_dim": 24, "num_key_value_heads": 1},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "dynamic-rope": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, **SHORT},
    "yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 16,
        },
        "max_position_embeddings": 64,
    },
    "llama3-rope": {
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "rope_theta": 5e5,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
    },
}
ADAPTERS = {
    "q-and-v": {"target_modules": ["q_proj", "v_proj"]},
    "up-only": {"target_modules": ["up_proj"], "r": 1},
    "o-and-down": {"target_modules": ["o_proj", "down_proj"], "r": 16},
    "rank-3-rslora": {"r": 3, "use_rslora": True},
    "too-wide-to-fold": {
        "r": 200,
        "lora_alpha": 50,
        "layers_to_transform": [1],
        "target_modules": ["v_proj", "down_proj"],
    },
    "one-layer": {"layers_to_transform": [1]},
    "pattern": {"target_modules": r".*\.[02]\..*\.(k|gate)_proj"},
}


def check(base, adapter, rows=None, quantize="none", **settings):
    rows = rows or tiny.make_rows()
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize=quantize, **settings)
    loss = model.forward_backward(rows)
    expected_loss, expected = reference.gradients(reference.load(base, adapter, quantize), rows)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-5)
    assert_same(engine_gradients(model), expected)


# Tying, the window and RoPE's tables are outside the kernels.
@pytest.mark.parametrize(
    ("name", "kernels"),
    [(name, "torch") for name in MODELS] + [(name, "triton") for name in ("biases", "odd-shapes")],
)
def test_models(tmp_path, name, kernels):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=2, **MODELS[name])
    rows = tiny.make_rows([3, 19]) if kernels == "torch" else tiny.make_rows([1, 3], longest_prompt=2)
    check(base, tiny.write_adapter(base, tmp_path / "adapter"), rows, kernels=kernels)


# Which layers have adapters is decided outside the kernels.
@pytest.mark.parametrize(("name", "kernels"), [*product(ADAPTERS, ["torch"]), *product(list(ADAPTERS)[:5], ["triton"])])
def test_adapters(base, short_base, tmp_path, name, kernels):
    base = short_base if kernels == "triton" else base
    check(
        base,
        tiny.write_adapter(base, tmp_path, **ADAPTERS[name]),
        tiny.make_rows([2, 4], longest_prompt=2),
        kernels=kernels,
    )


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_quantized(base, adapter, quantize, recompute):
    check(base, adapter, quantize=quantize, recompute=recompute)


@pytest.mark.slow
def test_int8_on_the_kernels(short_base, short_adapter):
    check(short_base, short_adapter, tiny.make_rows([3], longest_prompt=1), quantize="int8", kernels="triton")


def test_nf4_layers_with_different_targets_share_a_scratch(base, tmp_path):
    targets = r".*\.0\..*\.q_proj|.*\.1\..*\.(k|v)_proj"
    check(base, tiny.write_adapter(base, tmp_path, target_modules=targets), quantize="nf4")


@pytest.mark.parametrize("recompute", ["all", 2, "offload"])
@pytest.mark.parametrize("budget", [1, 20, 40])
def test_any_split_into_micro_batches(base, adapter, budget, recompute):
    check(base, adapter, micro_batch_tokens=budget, recompute=recompute)


@BOTH
def test_the_mlp_in_token_chunks(short_base, short_adapter, kernels, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 3)
    chunks = []
    gate_and_up = Mlp._gate_and_up
    monkeypatch.setattr(Mlp, "_gate_and_up", lambda mlp, x, *rest: chunks.append(len(x)) or gate_and_up(mlp, x, *rest))
    rows = [engine.Example(range(1, 6))]
    check(short_base, short_adapter, rows, kernels=kernels, recompute=1)
    assert chunks == [3, 2, 5, 3, 2]


def test_logits_in_several_chunks(base, adapter):
    rows = tiny.make_rows()
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    model.decoder.head.chunk_rows = 7
    model.forward_backward(rows)
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter), rows)[1])


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_frozen_weights_may_be_freed_between_forward_and_backward(base, adapter, quantize):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize=quantize, recompute=1)
    restored = []

    def free_until_backward(layer, inputs, outputs):
        copy = layer.frozen.data.clone()
        # Any reference that the layer has kept now reads NaN.
        layer.frozen.data.fill_(torch.nan)
        layer.frozen.data = copy.new_empty(0)

        def restore(grad):
            layer.frozen.data = copy
            restored.append(layer)

        outputs[0].register_hook(restore)

    for layer in model.decoder.layers:
        layer.register_forward_hook(free_until_backward)
    rows = tiny.make_rows([2, 5])
    model.forward_backward(rows)
    assert len(restored) == 3
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter, quantize), rows)[1])


def test_loss_fn_over_rows_and_pairs(base, adapter):
    def loss_fn(logprobs, rows):
        if isinstance(rows, tuple):
            return -torch.nn.functional.logsigmoid(0.1 * (logprobs[0].sum() - logprobs[1].sum()))
        return logprobs.square().sum() / len(rows)

    a, b, c, d, e = tiny.make_rows([1, 3, 4, 6, 2], longest_prompt=3)
    model = engine.load(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=12)
    loss = model.forward_backward([(d, c), e, (a, b)], loss_fn=loss_fn, divisor=3)
    peft_model = reference.load(base, adapter)
    of = {row: reference.logprobs(peft_model, row) for row in (a, b, c, d, e)}
    expected = (loss_fn((of[d], of[c]), (d, c)) + loss_fn(of[e], e) + loss_fn((of[a], of[b]), (a, b))) / 3
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same(engine_gradients(model), {name: p.grad for name, p in reference.parameters(peft_model).items()})


@BOTH
def test_dropout_equals_peft_given_the_same_masks(short_base, short_adapter, kernels, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 4)
    (row,) = tiny.make_rows([6], longest_prompt=1)
    base = short_base
    adapter = short_adapter
    lora = engine.Lora(dropout=0.3)
    model = engine.load(base, init_adapter=adapter, lora=lora, dtype="fp32", kernels=kernels, recompute=1)
    seen = []
    model.decoder.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].dropout_keys.cpu()))
    model.forward_backward([row])
    peft_model = reference.load(base, adapter)
    dropouts = [module for name, module in peft_model.named_modules() if name.endswith("lora_dropout.default")]
    for stream, module in enumerate(dropouts, start=1):
        masks = Dropout(0.3, seen[0], stream)
        module.register_forward_hook(lambda _, __, x, masks=masks: x * masks.mask(0, x.shape[-1]) / 0.7)
    assert_same(engine_gradients(model), reference.gradients(peft_model, [row])[1])


def test_dropout_changes_with_the_step_and_the_row_and_is_off_in_logprobs(base, adapter):
    (row,) = tiny.make_rows([20])
    model = engine.load(base, init_adapter=adapter, lora=engine.Lora(dropout=0.3), dtype="fp32")
    sums = []
    for _ in range(2):
        model.forward_backward([row, row], loss_fn=lambda logprobs, _: sums.append(logprobs.sum()) or sums[-1])
    assert len({value.item() for value in sums}) == 4
    assert error(model.logprobs([row])[0], reference.logprobs(reference.load(base, adapter), row)) < 1e-5


def test_packed_rows_do_not_see_each_other(base, adapter):
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    first, second = tiny.make_rows([9, 9])
    changed = engine.Example((first.input_ids + 1) % tiny.VOCAB, first.labels)
    [micro_batches] = model.mode.split([first, second], model.recovery.current.budget, NO_SHARING)
    assert len(micro_batches) == 1
    before = model.logprobs([first, second])
    after = model.logprobs([changed, second])
    assert not torch.allclose(before[0], after[0])
    assert torch.equal(before[1], after[1])


def test_a_row_without_targets_adds_nothing(base, adapter):
    rows = [*tiny.make_rows([4]), engine.Example([5, 6, 7], [-100] * 3), engine.Example([5])]
    model = engine.load(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=1)
    model.forward_backward(rows)
    assert [len(values) for values in model.logprobs(rows)] == [4, 0, 0]
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter), rows[:1])[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "like"), [("bf16", None), ("fp16", None), ("fp16", "gtx1070"), ("bf16", "rtx3090")], ids=str
)
@pytest.mark.parametrize("lengths", [(256, 256), (40, 300, 7)], ids=str)
@pytest.mark.parametrize("quantize", ["none", "nf4", "int8"])
def test_16_bits_err_at_most_twice_as_much_as_peft(base, adapter, dtype, like, lengths, quantize):
    if dtype == "bf16" and not GpuProfile.detect(reference.DEVICE).bf16:
        pytest.skip("this GPU lacks bf16")
    gpu = like and GpuProfile.named(like)
    assert_16_bits_are_accurate(base, adapter, dtype, lengths, quantize, gpu)


@pytest.mark.gpu
def test_a_full_width_layer_on_the_benchmarked_path(tmp_path):
    if not GpuProfile.detect(reference.DEVICE).bf16 or torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs bf16 and 12 GiB")
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        base = tiny.write_model(tmp_path / "base", num_hidden_layers=1, initializer_range=0.02, **shape)
    adapter = tiny.write_adapter(base, tmp_path / "adapter", r=16)
    assert_16_bits_are_accurate(base, adapter, "bf16", (2048, 2048))
