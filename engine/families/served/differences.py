"""Where llama.cpp and Ollama would compute another model than training did, without a word of their own.

They take some things for granted that a config can set otherwise. These are those of llama.cpp 9222 and Ollama 0.24.
"""

from collections.abc import Iterator
from typing import Any

from engine.errors import InputError

# In llama.cpp, every layer of these has a window, but for the last of each so many.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2, "olmo3": 4}
_WINDOW_IS_IGNORED = ("mistral", "ministral", "ministral3", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3")
_WINDOW_IS_WIDER_IN_OLLAMA = ("gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss")
# llama.cpp knows the 27B models, which scale their attention scores in another way, by their number of layers.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def check_computable(config: Any, model_name: str) -> None:
    """Refuse a model that would differ for every prompt. `config` is that of the text model, here and below."""
    for field, assumed in _assumed_fields(config):
        if getattr(config, field) != assumed:
            raise InputError(
                f"llama.cpp ignores `{field}` in the config of {model_name}, and would compute another model. "
                "Use `lorafleet merge` and another server."
            )


def _assumed_fields(config: Any) -> Iterator[tuple[str, Any]]:
    family = config.model_type
    if period := _WINDOW_PERIODS.get(family):
        if family == "gemma3_text" and getattr(config, "sliding_window_pattern", None) == 1:
            period = 1  # the only other one that the converter passes on
        numbers = range(1, config.num_hidden_layers + 1)
        yield "layer_types", ["sliding_attention" if number % period else "full_attention" for number in numbers]
    if family in _LAYERS_OF_27B:
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[family]
        yield "query_pre_attn_scalar", config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    if family == "smollm3":
        # The list may be longer than the model.
        yield "no_rope_layers", [int(layer % 4 != 3) for layer in range(len(config.no_rope_layers))]
    if family == "qwen3_moe":
        yield "norm_topk_prob", True


def model_differences(config: Any) -> Iterator[str]:
    """A line for each difference that is small, or that only some prompts meet. Published models have these."""
    family = config.model_type
    window = _window(config)
    if window and family in _WINDOW_IS_IGNORED and window < config.max_position_embeddings:
        yield f"llama.cpp and Ollama ignore this model's sliding window, so answers may differ past {window:,} tokens."
    if window and family in _WINDOW_IS_WIDER_IN_OLLAMA:
        yield f"Ollama's sliding window is one token too wide, so answers may differ a little past {window:,} tokens."
    if _rope(config).get("truncate") is False:
        yield "llama.cpp and Ollama round the range of this model's YaRN, so answers may differ a little."
    if context := short_context(config):
        yield (
            f"With a context of more than {context:,} tokens, llama.cpp and Ollama use LongRoPE's long factors even "
            "for short prompts, which training did not. Raise -c or num_ctx past that only for prompts that long."
        )


def keys_for_ollama(config: Any) -> dict[str, float]:
    """Ollama reads these under other names than the converter writes. Without them, it takes defaults of its own."""
    rope = _rope(config)
    if config.model_type == "ministral3":
        return {
            "mistral3.rope.scaling.mscale": rope.get("mscale", 0),
            "mistral3.rope.scaling.mscale_all_dim": rope.get("mscale_all_dim", 0),
            "mistral3.rope.scaling_beta": rope["llama_4_scaling_beta"],
        }
    if config.model_type == "gemma3_text" and rope["sliding_attention"]["rope_theta"] != 10_000:
        return {"gemma3.rope.local.freq_base": rope["sliding_attention"]["rope_theta"]}
    return {}


def short_context(config: Any) -> int | None:
    """The largest context with which a server gives short prompts the RoPE of training, if not all do."""
    rope = _rope(config)
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}


def _window(config: Any) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "sliding_attention" not in layer_types:
        return None
    return getattr(config, "sliding_window", None)
