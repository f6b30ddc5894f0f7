"""Exported files in real llama.cpp, against the tokens and log-probabilities of our own model."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import engine
from engine.chat.encoder import ChatEncoder
from engine.errors import InputError
from tests.support import convertible, tiny
from tests.support.servers import llama_likeliest, llama_prompt, llama_server, needs_llama_cpp
from tests.support.zoo import FUSED

pytestmark = needs_llama_cpp

MESSAGES = [{"role": "user", "content": "what is the capital of France? say one two three"}]
EXACT = 1e-4
GELU = 5e-3  # llama.cpp looks GELU up in a table of 16-bit values
_WITH_BOS = {"tokenizer_class": "GemmaTokenizer", "template": "{{ bos_token }}" + tiny.CHATML}
# llama.cpp takes some things for granted that hold for the real models, such as the order of the kinds of layers.
MODELS = {
    "llama": ({"tokenizer_class": "LlamaTokenizer", **FUSED["llama"]}, EXACT),
    "qwen3": ({"family": "qwen3", "head_dim": 32, "tie_word_embeddings": True}, EXACT),
    "qwen3.5": (
        FUSED["qwen3.5"]
        | {
            "attention_bias": False,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "linear_key_head_dim": 32,
            "rope_parameters": FUSED["qwen3.5"]["rope_parameters"] | {"mrope_section": [2, 1, 1]},
        },
        EXACT,
    ),
    "gemma3": (
        FUSED["gemma3"]
        | _WITH_BOS
        | {
            "query_pre_attn_scalar": 32,
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        },
        GELU,
    ),
    "gemma4": (FUSED["gemma4"] | _WITH_BOS, GELU),
    "mixtral": ({"tokenizer_class": "LlamaTokenizer", "family": "mixtral", "num_local_experts": 5}, EXACT),
}
ONLY_MERGED = {"gemma4": "may ignore the adapter on per_layer_model_projection", "mixtral": "adapters on experts"}


def largest_error(server, model, messages=MESSAGES):
    """Over the eight likeliest tokens, at each of four steps of a greedy answer."""
    ids = ChatEncoder(model.tokenizer).encode_prompt(messages, "messages")
    assert llama_prompt(server, messages) == ids
    rows = []
    theirs = []
    for _ in range(4):
        likeliest = llama_likeliest(server, ids, 8)
        rows += [engine.Example(np.array([*ids, id_]), np.array([-100] * len(ids) + [id_])) for id_ in likeliest]
        theirs += likeliest.values()
        ids = [*ids, max(likeliest, key=likeliest.get)]
    assert len(rows) == 32
    return max(abs(ours.item() - logprob) for ours, logprob in zip(model.logprobs(rows), theirs, strict=True))


def assert_as_ours(server, model, tolerance=EXACT, messages=MESSAGES):
    assert largest_error(server, model, messages) < tolerance
    with model.adapters_disabled():
        assert largest_error(server, model, messages) > 10 * GELU


def adapter_server(export, run, folder):
    adapter = export(run, folder / "a.gguf", "--adapter_only", "--type", "f32")
    return llama_server(export(run, folder / "a-base.gguf", "--base", "--type", "f32"), "--lora", adapter)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_probabilities_are_ours(name, export, tmp_path):
    fields, tolerance = MODELS[name]
    base = convertible.write_model(tmp_path / "base", **fields)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    with llama_server(export(adapter, tmp_path / "merged.gguf", "--type", "f32")) as server:
        assert_as_ours(server, model, tolerance)
    if name in ONLY_MERGED:
        with pytest.raises(InputError, match=f"{ONLY_MERGED[name]}.* to export the merged model"):
            export(adapter, tmp_path / "a.gguf", "--adapter_only")
        return
    with adapter_server(export, adapter, tmp_path) as server:
        assert_as_ours(server, model, tolerance)


def test_an_adapter_with_rslora_patterns_and_both_embeddings(pieces_base, export, tmp_path):
    adapter = tiny.write_adapter(
        pieces_base,
        tmp_path / "adapter",
        use_rslora=True,
        rank_pattern={"k_proj": 2},
        alpha_pattern={"down_proj": 3},
        target_modules=["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"],
    )
    # PEFT saves the frozen embeddings beside adapters on them. Ours does not.
    path = adapter / "adapter_model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if "lora_" in key}, path)
    with adapter_server(export, adapter, tmp_path) as server:
        assert_as_ours(server, engine.load(pieces_base, init_adapter=adapter, dtype="fp32"))


def test_a_base_that_was_quantized_in_training(pieces_base, pieces_adapter, export, tmp_path, said):
    model = engine.load(pieces_base, init_adapter=pieces_adapter, dtype="fp32", quantize="nf4")
    model.save_adapter(tmp_path / "run")
    with llama_server(export(tmp_path / "run", tmp_path / "merged.gguf", "--type", "f32")) as server:
        assert_as_ours(server, model)
    with adapter_server(export, tmp_path / "run", tmp_path) as server:
        assert_as_ours(server, model)
    assert "learned to correct the base in NF4" in said.text


def test_added_tokens(pieces_base, export, tmp_path):
    model = engine.load(pieces_base, add_tokens=["<ticket>", "SKU7"], dtype="fp32")
    rows = tiny.make_rows([9, 9], vocab=len(model.tokenizer))
    optimizer = engine.Optimizer(model, learning_rate=1e-2)
    for _ in range(2):
        model.forward_backward([*rows, engine.Example(np.array([5, 384, 385, 6]))])
        optimizer.step()
    model.save_adapter(tmp_path / "run")
    messages = [{"role": "user", "content": "<ticket>SKU7 one"}]
    with llama_server(export(tmp_path / "run", tmp_path / "merged.gguf", "--type", "f32")) as server:
        assert {384, 385} < set(llama_prompt(server, messages))
        assert_as_ours(server, model, messages=messages)


def test_the_quantizer_makes_the_smaller_types(pieces_base, pieces_adapter, pieces_gguf, export, tmp_path):
    out = export(pieces_adapter, tmp_path / "small.gguf", "--type", "Q6_K")
    assert out.stat().st_size < pieces_gguf.stat().st_size / 3
    model = engine.load(pieces_base, init_adapter=pieces_adapter, dtype="fp32")
    with llama_server(out) as server:
        error = largest_error(server, model)
        with model.adapters_disabled():
            assert error < largest_error(server, model) / 4
    assert str(tmp_path).encode() not in out.read_bytes()


def test_an_lm_head_that_llama_cpp_would_drop_is_refused(export, tmp_path):
    base = convertible.write_model(tmp_path / "base", family="gemma", head_dim=32, **_WITH_BOS)
    adapter = tiny.write_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    with pytest.raises(InputError, match="keeps only one of them"):
        export(adapter, tmp_path / "merged.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
