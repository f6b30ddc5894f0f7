"""A tiny model of each family in real llama.cpp and real Ollama, against our own model."""

import random

import pytest
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.chat.fallbacks import turn
from engine.errors import InputError
from engine.families.served.differences import check_computable, model_differences
from tests.support import convertible, published, tiny
from tests.support.served import EXACT, GELU, MESSAGES, adapter_server, assert_as_ours, ollama_error
from tests.support.servers import llama_server, needs_llama_cpp, needs_ollama, ollama_create
from tests.support.zoo import FUSED

HALF_CACHE = 1e-2  # Ollama keeps keys and values in 16 bits

_PIECES = {"tokenizer_class": "LlamaTokenizer"}
_QWEN = {"tokenizer_class": "Qwen2Tokenizer", "tie_word_embeddings": True}
_GEMMA = {"tokenizer_class": "GemmaTokenizer", "template": "{{ bos_token }}" + tiny.CHATML}
_GEMMA_4 = {
    "tokenizer_class": "GemmaTokenizer",
    "tokens": ["<|turn>", "<turn|>"],
    "template": (
        "{{ bos_token }}{% for m in messages %}{{ '<|turn>' + m.role.replace('assistant', 'model') + '\\n' }}"
        "{{ m.content + '<turn|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"
    ),
}
_DELTA_NET = {
    "attention_bias": False,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 32,
    "rope_parameters": FUSED["qwen3.5"]["rope_parameters"] | {"mrope_section": [2, 1, 1]},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 512}
_MINISTRAL_ROPE = _YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
_LONG = {"max_position_embeddings": 4096}
_WIDE_WINDOW = {"sliding_window": 256}  # for the families whose window is one token too wide in Ollama
_UNIFIED = {key: value for key, value in FUSED["gemma4-unified"].items() if key not in ("family", "attention_bias")}

# llama.cpp takes some things for granted that hold for the real models, such as the order of the kinds of layers.
MODELS = {
    "llama": FUSED["llama"] | _PIECES,
    "mistral": _PIECES | {"family": "mistral"},
    "ministral": FUSED["ministral"] | _PIECES | {"sliding_window": 256},
    "ministral3": FUSED["ministral3"] | _LONG | {"rope_parameters": _MINISTRAL_ROPE},
    "qwen2": _QWEN | {"family": "qwen2"},
    "qwen3": {"family": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3.5": FUSED["qwen3.5"] | _DELTA_NET,
    "phi3": FUSED["phi3"] | _PIECES | {"sliding_window": 2047},
    "phi4": FUSED["phi4"] | {"original_max_position_embeddings": 4096, "max_position_embeddings": 16384},
    "gemma": _GEMMA | {"family": "gemma", "head_dim": 32},
    "gemma2": FUSED["gemma2"] | _GEMMA | {"query_pre_attn_scalar": 32},
    "gemma3": FUSED["gemma3"]
    | _GEMMA
    | _WIDE_WINDOW
    | {
        "query_pre_attn_scalar": 32,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "gemma4": FUSED["gemma4"] | _GEMMA_4 | _WIDE_WINDOW,
    "gemma4-unified": _GEMMA_4 | {"family": "gemma4_unified", "text_config": _UNIFIED | _WIDE_WINDOW},
    "granite": FUSED["granite"] | {"attention_bias": False, "mlp_bias": False},
    "smollm3": {"family": "smollm3", "pad_token_id": 1, "num_hidden_layers": 4},
    "olmo3": FUSED["olmo3"]
    | _LONG
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": _YARN},
    },
    "mixtral": _PIECES | {"family": "mixtral", "num_local_experts": 5},
    "qwen3-moe": {"family": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen3.5-moe": FUSED["qwen3.5-moe"] | _DELTA_NET | _QWEN,
    "gpt-oss": FUSED["gpt-oss"] | _LONG | _WIDE_WINDOW | {"rope_parameters": _YARN},
    "granite-moe": FUSED["granite-moe"] | {"attention_bias": False},
    "glm4-moe": FUSED["glm4-moe"]
    | {
        "tokens": ["[gMASK]", "<|user|>", "<|observation|>"],
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
    },
    "gemma4-moe": FUSED["gemma4-moe"] | _GEMMA_4 | _WIDE_WINDOW,
}


def write_run(folder, fields):
    base = convertible.write_model(folder / "base", **fields)
    adapter = tiny.write_adapter(base, folder / "adapter")
    return adapter, engine.load(base, init_adapter=adapter, dtype="fp32")


def tolerance_of(name):
    return GELU if name.startswith("gemma") else EXACT


def assert_both_as_ours(export, ollama, adapter, model, tolerance=EXACT, messages=MESSAGES):
    gguf = export(adapter, adapter.with_name("merged.gguf"), "--type", "f32")
    ollama_create(ollama, "merged", adapter.with_name("Modelfile"))
    with llama_server(gguf) as llama:
        assert_as_ours(llama, model, tolerance, messages)
        assert ollama_error(ollama, "merged", model, llama, messages) < HALF_CACHE


@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_probabilities_are_ours(name, export, ollama, tmp_path):
    assert_both_as_ours(export, ollama, *write_run(tmp_path, MODELS[name]), tolerance_of(name))


@needs_llama_cpp
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt-oss"])
def test_llama_cpp_past_the_window(name, export, tmp_path, said):
    adapter, model = write_run(tmp_path, MODELS[name] | {"sliding_window": 5})
    with llama_server(export(adapter, tmp_path / "merged.gguf", "--type", "f32")) as server:
        assert_as_ours(server, model, tolerance_of(name))
    assert "Ollama's sliding window is one token too wide" in said.text


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3.5", "gemma3"])
def test_an_adapter_beside_its_base(name, export, tmp_path):
    adapter, model = write_run(tmp_path, MODELS[name])
    with adapter_server(export, adapter, tmp_path) as server:
        assert_as_ours(server, model, tolerance_of(name))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "reason"),
    [("gemma4", "may ignore the adapter on per_layer_model_projection"), ("mixtral", "adapters on experts")],
)
def test_adapters_that_work_only_merged(name, reason, export, tmp_path):
    adapter, _ = write_run(tmp_path, MODELS[name])
    with pytest.raises(InputError, match=f"{reason}.* to export the merged model"):
        export(adapter, tmp_path / "a.gguf", "--adapter_only")


@needs_llama_cpp
def test_a_layer_that_only_drafts_tokens_is_left_out(export, tmp_path):
    adapter, model = write_run(tmp_path, MODELS["glm4-moe"])
    weights = tmp_path / "base/model.safetensors"
    tensors = load_file(weights)
    draft = {key.replace(".2.", ".3.", 1): value.clone() for key, value in tensors.items() if "layers.2." in key}
    save_file(tensors | draft, weights)
    with llama_server(export(adapter, tmp_path / "merged.gguf", "--type", "f32")) as server:
        assert_as_ours(server, model)


@needs_llama_cpp
def test_gemma_4s_control_tokens_are_not_printed(export, tmp_path):
    adapter, model = write_run(tmp_path, MODELS["gemma4"])
    start_of_turn = model.tokenizer.convert_tokens_to_ids("<|turn>")
    with llama_server(export(adapter, tmp_path / "merged.gguf")) as server:
        answer = server.call("/completion", prompt="a", n_predict=1, logit_bias=[[start_of_turn, 1000]])
    assert (answer["tokens_predicted"], answer["content"]) == (1, "")


_TEXT_FIRST = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@needs_llama_cpp
@needs_ollama
def test_sentencepiece_without_its_file_and_with_a_prompt_that_starts_with_text(export, ollama, tmp_path):
    adapter, model = write_run(tmp_path, _PIECES | {"template": _TEXT_FIRST})
    (tmp_path / "base/tokenizer.model").unlink()
    # In these words, it matters which two parts are joined first.
    words = "".join(random.Random(0).choices(["in", "er", "an", "he", "re", "is", "ne", "t", "s", " "], k=100))
    messages = [turn("system", "think first"), turn("user", words), turn("assistant", "ten"), *MESSAGES]
    assert_both_as_ours(export, ollama, adapter, model, messages=messages)


@needs_llama_cpp
@needs_ollama
@pytest.mark.parametrize("strips", [False, True])
def test_white_space_after_control_tokens_is_dropped_as_in_training(strips, export, ollama, tmp_path):
    """llama.cpp drops it if the model's name has "phi3" in it."""
    names = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    tokens = [transformers.AddedToken(name, rstrip=strips, special=True, normalized=False) for name in names]
    base = convertible.write_model(tmp_path / ("base" if strips else "phi3"), tokens=tokens, **MODELS["phi3"])
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    assert_both_as_ours(export, ollama, adapter, engine.load(base, init_adapter=adapter, dtype="fp32"))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("gemma2", "query_pre_attn_scalar"),
        ("gemma3", "layer_types"),
        ("olmo3", "layer_types"),
        ("smollm3", "no_rope_layers"),
        ("qwen3-moe", "norm_topk_prob"),
    ],
)
def test_a_config_that_llama_cpp_would_misread_is_refused(name, field, zoo, export, tmp_path):
    with pytest.raises(InputError, match=f"llama.cpp ignores `{field}`.* `lorafleet merge`"):
        export(zoo(name)[1], tmp_path / "merged.gguf")


def test_published_models_are_not_refused_and_their_differences_are_named():
    said = {}
    for name, fields in published.MIXTURES.items():
        config = transformers.AutoConfig.for_model(**fields).get_text_config()
        check_computable(config, name)
        said[name] = " ".join(model_differences(config))
    assert "YaRN" in said["gpt-oss-20b"]
    assert not said["Qwen3-30B-A3B"]
