"""The generic path against transformers + peft."""

import pytest
import torch
import transformers

import engine
from engine.data.packing import NO_SHARING
from engine.hardware.profile import GpuProfile
from engine.model.generic.layer import GenericLayer
from tests.support import reference, tiny
from tests.support.halves import assert_16_bits_are_accurate
from tests.support.layouts import BATCHES, assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same, engine_gradients
from tests.support.zoo import GENERIC

ROWS = tiny.make_rows([3, 19, 9, 27])
MAIN = ["gpt2", "gpt-neox", "olmoe"]
GPT2 = "openai-community/gpt2"


def check(base, adapter, rows=ROWS, quantize="none", **settings):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize=quantize, **settings)
    assert all(isinstance(layer, GenericLayer) for layer in model.decoder.layers)
    loss = model.forward_backward(rows)
    expected_loss, expected = reference.gradients(reference.load(base, adapter, quantize), rows)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-5)
    assert_same(engine_gradients(model), expected)


@pytest.mark.parametrize("name", GENERIC)
def test_alone(zoo, name):
    check(*zoo(name), recompute=2)


def test_on_the_kernels(zoo):
    check(*zoo("gpt2"), tiny.make_rows([2, 3], longest_prompt=1), kernels="triton")


@pytest.mark.parametrize(("name", "quantize"), [("gpt2", "nf4"), ("gpt-neox", "int8"), ("olmoe", "nf4")])
def test_quantized(zoo, name, quantize):
    check(*zoo(name), quantize=quantize, recompute=1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_in_16_bits(zoo, name, dtype, tmp_path):
    if dtype == "bf16" and not GpuProfile.detect(reference.DEVICE).bf16:
        pytest.skip("this GPU lacks bf16")
    base, adapter = zoo(name)
    if name == "gpt2":
        # At the zoo's rank of 4, its errors have so few degrees of freedom that their ratio to PEFT's is mostly chance.
        adapter = tiny.write_adapter(base, tmp_path, r=16, lora_alpha=32)
    assert_16_bits_are_accurate(base, adapter, dtype, (40, 300, 7), recompute=1)


@pytest.mark.parametrize("name", ["gpt2", "olmoe", "mamba"])
def test_rows_do_not_see_each_other(zoo, name):
    model = engine.load(zoo(name)[0], init_adapter=zoo(name)[1], dtype="fp32")
    first, second = tiny.make_rows([19, 9])
    changed = engine.Example((first.input_ids + 1) % tiny.VOCAB, first.labels)
    [micro_batches] = model.mode.split([first, second], model.recovery.current.budget, NO_SHARING)
    assert len(micro_batches) == 1
    before = model.logprobs([first, second])
    after = model.logprobs([changed, second])
    assert not torch.allclose(before[0], after[0])
    assert reference.error(after[1], before[1]) < 1e-6


def in_mode(models, mode):
    results = []
    for base, adapter in models:
        settings = {
            "init_adapter": adapter,
            "dtype": "fp32",
            "parallel": mode,
            "recompute": 1,
            "micro_batch_tokens": 24,
        }
        results.append(train_steps(model := engine.load(base, **settings), max_grad_norm=0.3))
        held = [
            getattr(u.frozen, "ds_tensor", getattr(u.frozen, "_local_tensor", u.frozen)) for u in model.decoder.units()
        ]
        whole = sum(unit.layout.bytes for unit in model.decoder.units())
        assert sum(each.nbytes for each in held) < whole * (0.51 if mode in ("fsdp", "zero3") else 1.01)
    return results


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_three_steps_on_two_ranks(zoo, mode):
    names = MAIN[:1] if mode in ("zero1", "zero2") else MAIN
    models = [zoo(name) for name in names]
    for model, results in zip(models, zip(*run_ranks(2, in_mode, models, mode), strict=True), strict=True):
        assert_same_run(results, reference_steps(reference.load(*model), BATCHES, 0.3))


def test_dropout_does_not_depend_on_the_micro_batches_or_on_recompute(zoo):
    def gradients(dropout, **settings):
        base, adapter = zoo("gpt-neox")
        model = engine.load(base, init_adapter=adapter, lora=engine.Lora(dropout=dropout), dtype="fp32", **settings)
        model.forward_backward(ROWS)
        return engine_gradients(model)

    together = gradients(0.3, recompute="none")
    without = gradients(0.0)
    assert_same(gradients(0.3, recompute="all", micro_batch_tokens=1), together)
    assert all(reference.error(together[name], without[name]) > 0.1 for name in without)


@pytest.mark.parametrize(
    ("name", "keys"), [("gpt2", {"add_tokens": ["<new>"]}), ("gpt-neox", {"train_embeddings": "all"})]
)
def test_stock_peft_loads_a_run_with_trained_rows(zoo, name, keys, tmp_path):
    model = engine.load(zoo(name)[0], dtype="fp32", **keys)
    rows = [engine.Example([5, len(model.tokenizer) - 1, 7, len(model.tokenizer) - 1])]
    start = model.trainable.rows.detach().clone()
    train_steps(model, [rows] * 2)
    assert not torch.equal(model.trainable.rows, start)
    model.save_adapter(tmp_path)
    loaded = reference.load(zoo(name)[0], tmp_path, vocab=len(model.tokenizer))
    assert reference.error(model.logprobs(rows)[0], reference.logprobs(loaded, rows[0])) < 1e-5


def test_rows_are_held_to_the_positions_that_the_model_has(tmp_path, said):
    base = tiny.write_model(tmp_path / "base", "gpt2", max_position_embeddings=16)
    (line,) = engine.train(
        {"model": base, "data": tiny.write_jsonl(tmp_path / "rows", ROWS[3:]), "output_dir": tmp_path / "run"}
    )
    assert line["tokens"] == 16
    assert "max_length is 16" in said.text
    with pytest.raises(engine.InputError, match="only 16 positions"):
        engine.load(base).forward_backward(ROWS)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {"parallel": "pipeline"}, "its type is gpt2. Use ddp, fsdp or a ZeRO mode"),
        ("gpt2", {"recompute": "offload"}, "Use recompute: all"),
        ("gpt2", {"lora": engine.Lora(target_modules="q_proj")}, "Choose from wte, c_attn, c_proj, c_fc, lm_head"),
        ("phi3", {"lora": engine.Lora(target_modules="q_proj,o_proj")}, "Choose from embed_tokens, qkv_proj"),
        ("phi", {"add_tokens": ["<new>"]}, "head has a bias"),
        ("bert", {}, "is not causal"),
        ("t5", {}, "not a causal language model"),
    ],
)
def test_what_cannot_work_is_refused_without_weights(family, settings, message, tmp_path):
    transformers.AutoConfig.for_model(family, vocab_size=tiny.VOCAB, pad_token_id=0).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(engine.InputError, match=message):
        engine.load(tmp_path, **settings)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [("bert-generation", {}, "see those after them"), ("gpt2", {"add_cross_attention": True}, r"never calls \S+cross")],
)
def test_the_trial_run_refuses_what_would_train_wrongly(family, fields, message, tmp_path):
    with pytest.raises(engine.InputError, match=message):
        engine.load(tiny.write_model(tmp_path, family, **fields))


@pytest.mark.slow
def test_real_gpt2_on_two_ranks(tmp_path):
    try:
        adapter = tiny.write_adapter(GPT2, tmp_path / "adapter")
    except OSError:
        pytest.skip(f"needs {GPT2}")
    texts = [
        "The harbour froze in 1873.",
        "Who knows why?",
        "Ships waited for spring, and so did the mail.",
        "It came.",
    ]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    config = {
        "model": GPT2,
        "init_adapter": adapter,
        "data": data,
        "output_dir": tmp_path / "run",
        "global_batch_size": 2,
        "shuffle": False,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler": "constant",
        "dtype": "fp32",
        "max_length": 64,
    }
    rows = engine.read_examples(data, transformers.AutoTokenizer.from_pretrained(GPT2))
    expected = reference_steps(reference.load(GPT2, adapter), [rows[:2], rows[2:]])
    for metrics in run_ranks(2, engine.train, config):
        assert [line["loss"] for line in metrics] == pytest.approx(expected["losses"], rel=1e-5)
        assert [line["grad_norm"] for line in metrics] == pytest.approx(expected["norms"], rel=1e-4)
