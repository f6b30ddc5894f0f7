"""The kinds of adapters, bases and files, in real llama.cpp."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import engine
from engine.errors import InputError
from tests.support import convertible, tiny
from tests.support.served import adapter_server, assert_as_ours, largest_error
from tests.support.servers import llama_prompt, llama_server, needs_llama_cpp

pytestmark = needs_llama_cpp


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
    with adapter_server(export, tmp_path / "run", tmp_path, "--revision", "v2") as server:
        assert_as_ours(server, model)
    assert "trained on a base model in NF4" in said.text
    assert "a-base.gguf --base --revision v2" in said.text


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
    base = convertible.write_model(tmp_path / "base", family="gemma", head_dim=32, tokenizer_class="GemmaTokenizer")
    adapter = tiny.write_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    with pytest.raises(InputError, match="keeps only one of them"):
        export(adapter, tmp_path / "merged.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
