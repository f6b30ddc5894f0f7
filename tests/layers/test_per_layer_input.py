"""Per-layer inputs, and the other tensors that layers share, against transformers + peft."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import engine
from engine.weights.base import BaseWeights
from tests.support import reference, tiny
from tests.support.halves import assert_16_bits_are_accurate
from tests.support.layouts import merged
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same, engine_gradients
from tests.support.zoo import FUSED

ROWS = tiny.make_rows([3, 19, 9, 27])


def gradients(base, adapter, settings):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", **settings)
    model.forward_backward(ROWS)
    return engine_gradients(model)


def expected_gradients(base, adapter, quantize="none"):
    return reference.gradients(reference.load(base, adapter, quantize), ROWS)[1]


def with_each_policy(base, adapter, mode):
    settings = {"parallel": mode, "micro_batch_tokens": 40}
    return [gradients(base, adapter, settings | {"recompute": recompute}) for recompute in ("none", "offload")]


@pytest.mark.parametrize(("mode", "ranks"), [("ddp", 1), ("fsdp", 3), ("zero3", 2), ("pipeline", 4)])
def test_each_mode_and_policy(zoo, mode, ranks):
    """With four stages, keys and values cross one that does not read them."""
    model = zoo("gemma4")
    expected = expected_gradients(*model)
    for by_rank in zip(*run_ranks(ranks, with_each_policy, *model, mode), strict=True):
        assert_same(merged(by_rank), expected)


def test_all_linear_means_what_it_does_in_peft(zoo):
    base = zoo("gemma4")[0]
    stock = peft.get_peft_model(tiny.load_model(base), peft.LoraConfig(target_modules="all-linear"))
    assert engine.load(base).adapter_parameters().keys() == reference.parameters(stock).keys()


@pytest.mark.parametrize(
    "targets", [["per_layer_model_projection"], ["k_proj"], ["embed_tokens", "per_layer_projection"]]
)
def test_some_of_the_adapters(zoo, targets, tmp_path):
    base = zoo("gemma4")[0]
    adapter = tiny.write_adapter(base, tmp_path, target_modules=targets)
    assert_same(gradients(base, adapter, {}), expected_gradients(base, adapter))


def test_dropout_does_not_depend_on_chunks_or_on_recompute(zoo, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 16)
    with_dropout = {"lora": engine.Lora(dropout=0.3)}
    kept = gradients(*zoo("gemma4"), with_dropout | {"recompute": "none"})
    assert_same(gradients(*zoo("gemma4"), with_dropout | {"recompute": "all", "micro_batch_tokens": 40}), kept)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-large"])
def test_changing_one_packed_row_moves_no_other(zoo, name):
    base, adapter = zoo(name)
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    other = engine.Example((ROWS[1].input_ids + 1) % tiny.VOCAB, ROWS[1].labels)
    before = model.logprobs(ROWS)
    after = model.logprobs([ROWS[0], other, *ROWS[2:]])
    assert list(map(torch.equal, before, after)) == [True, False, True, True]


def test_the_wrapper_looks_image_and_audio_tokens_up_as_padding(zoo):
    base, adapter = zoo("gemma4-with-images")
    tokens = [FUSED["gemma4-with-images"][f"{kind}_token_id"] for kind in ("image", "video", "audio")]
    row = engine.Example([9, *tokens, 11, 12])
    (logprobs,) = engine.load(base, init_adapter=adapter, dtype="fp32").logprobs([row])
    assert reference.error(logprobs, reference.logprobs(reference.load(base, adapter), row)) < 1e-5


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_quantized(zoo, quantize):
    model = zoo("gemma4")
    assert_same(gradients(*model, {"quantize": quantize, "recompute": 2}), expected_gradients(*model, quantize))


def test_a_checkpoint_that_bitsandbytes_has_quantized(zoo, tmp_path):
    base, adapter = zoo("gemma4")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "dtype": torch.float32, "device_map": {"": reference.DEVICE}}
    tiny.load_model(base, **options).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert "model.per_layer_model_projection.weight.absmax" in load_file(tmp_path / "model.safetensors")
    assert_same(gradients(tmp_path, adapter, {}), expected_gradients(base, adapter, "nf4"))


def test_in_fp16(zoo):
    assert_16_bits_are_accurate(*zoo("gemma4"), "fp16", (40, 60, 7), recompute=2)


def test_the_table_is_read_in_one_pass_of_a_few_rows_at_a_time(tmp_path, monkeypatch):
    # Its rows beyond the vocabulary are never looked up.
    base = tiny.write_model(tmp_path / "base", **FUSED["gemma4"] | {"vocab_size_per_layer_input": 500})
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    reads = []
    read = BaseWeights.read
    monkeypatch.setattr(BaseWeights, "read", lambda base, name: reads.append(name) or read(base, name))
    monkeypatch.setattr("engine.weights.table.VALUES_AT_A_TIME", 100 * 5 * 16)
    assert_same(gradients(base, adapter, {}), expected_gradients(base, adapter))
    assert reads.count("model.embed_tokens_per_layer.weight") == 4


def test_dpo_starts_from_its_own_reference_and_learns(zoo, tmp_path):
    base, adapter = zoo("gemma4")
    pairs = [{"prompt": "say", "chosen": "hello there", "rejected": "one two three"}]
    config = {"model": base, "init_adapter": adapter, "data": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)}
    first, second = engine.train(config | {"output_dir": tmp_path / "run", "max_steps": 2, "dtype": "fp32"})
    assert first["reward_margin"] == pytest.approx(0, abs=1e-5)
    assert second["reward_margin"] > 1e-3
