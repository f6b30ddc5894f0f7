"""Models and adapters as other runs and programs leave them."""

import io
import json
import os
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.cli import merge
from tests.support import reference, tiny
from tests.support.rows import chat

ROWS = tiny.make_rows([12])


def test_init_adapter_brings_its_template_end_token_and_quantization(short_base, tmp_path):
    template = tiny.CHATML.replace("m.role", "m.role | upper").replace("assistant", "ASSISTANT")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("q", "a")}])
    config = {"model": short_base, "data": data, "dtype": "fp32", "learning_rate": 0}
    own = {"chat_template": template, "eos_token": "<|im_end|>", "quantize": "int8"}
    (first,) = engine.train(config | own | {"output_dir": tmp_path / "first"})
    config |= {"init_adapter": tmp_path / "first"}
    (second,) = engine.train(config | {"output_dir": tmp_path / "second"})
    assert second["loss"] == first["loss"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "second").eos_token == "<|im_end|>"
    (changed,) = engine.train(config | {"output_dir": tmp_path / "changed", "quantize": "none"})
    assert changed["loss"] != first["loss"]
    model = engine.load(short_base, init_adapter=tmp_path / "first", dtype="fp32")
    assert model.forward_backward(engine.read_examples(data, model.tokenizer)).item() == pytest.approx(first["loss"])


def test_of_two_sets_of_weights_only_a_whole_one_counts(short_base, tmp_path):
    both = tiny.write_model(tmp_path, shard_size="100KB", num_hidden_layers=2, initializer_range=0.05)
    shutil.copy(short_base / "model.safetensors", both)
    with pytest.raises(engine.InputError, match="two sets of weights"):
        engine.load(both)
    expected = engine.load(short_base).logprobs(ROWS)[0]
    os.truncate(both / "model.safetensors", 5000)
    assert not torch.equal(engine.load(both).logprobs(ROWS)[0], expected)
    shutil.copy(short_base / "model.safetensors", both)
    first_shard, *_, last_shard = sorted(both.glob("model-*"))
    for shard in (first_shard, last_shard):
        shard.unlink()
        assert torch.equal(engine.load(both).logprobs(ROWS)[0], expected)


def assert_equals_peft(base, adapter, tmp_path):
    """When it is loaded, saved again, and merged."""
    expected = reference.logprobs(reference.load(base, adapter), ROWS[0])
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    assert reference.error(model.logprobs(ROWS)[0], expected) < 1e-5
    model.save_adapter(tmp_path / "again")
    assert reference.error(reference.logprobs(reference.load(base, tmp_path / "again"), ROWS[0]), expected) < 1e-5
    merge.run([str(adapter), str(tmp_path / "merged")])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert reference.error(reference.logprobs(merged, ROWS[0]), expected) < 1e-5


def with_changed_embeddings(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    keys = [key for key, tensor in tensors.items() if tensor.shape == (tiny.VOCAB, 64)]
    assert keys
    torch.manual_seed(0)
    changed = {key: 0.1 * torch.randn(tiny.VOCAB, 64) for key in keys}
    save_file(tensors | changed, adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("targets", [["embed_tokens", "lm_head"], ["lm_head"]], ids="+".join)
def test_a_peft_adapter_with_its_own_frozen_embeddings(base, tied_base, tmp_path, tied, targets):
    base = tied_base if tied else base
    adapter = tiny.write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", *targets])
    assert_equals_peft(base, with_changed_embeddings(adapter), tmp_path)


@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], ["lm_head"], ["embed_tokens"]], ids="+".join)
def test_a_peft_adapter_that_has_untied_the_embeddings(tied_base, tmp_path, saved):
    adapter = tiny.write_adapter(tied_base, tmp_path / "adapter", modules_to_save=saved)
    assert_equals_peft(tied_base, with_changed_embeddings(adapter), tmp_path)


@pytest.mark.parametrize(("key", "value"), [("ensure_weight_tying", True), ("modules_to_save", ["lm_head"])])
def test_other_uses_of_the_embeddings_are_refused_with_a_way_out(tied_base, tmp_path, key, value):
    tiny.write_adapter(tied_base, tmp_path, target_modules=["q_proj", "embed_tokens"], **{key: value})
    with pytest.raises(engine.InputError, match=f"has {key} = .*merge_and_unload"):
        engine.load(tied_base, init_adapter=tmp_path)


def test_a_model_with_only_a_sentencepiece_file_is_read_and_merged_with_it(tmp_path):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=1)
    (base / "tokenizer.json").unlink()
    (base / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one two three four"]),
        model_writer=pieces,
        vocab_size=20,
        model_type="bpe",
        minloglevel=2,
    )
    (base / "tokenizer.model").write_bytes(pieces.getvalue())
    model = engine.load(base)
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode("one four")
    assert model.tokenizer("one four", add_special_tokens=False)["input_ids"] == expected
    model.save_adapter(tmp_path / "adapter")
    merge.run([str(tmp_path / "adapter"), str(tmp_path / "merged")])
    assert (tmp_path / "merged/tokenizer.model").read_bytes() == pieces.getvalue()
