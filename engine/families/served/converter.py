"""What llama.cpp's converter wants of some families' files, beyond what transformers saves."""

from typing import Any

# For these, it reads tokenizer.model if that is there.
READ_AS_SENTENCEPIECE = ("llama", "mistral", "ministral", "mixtral", "phi3", "gemma", "gemma2", "gemma3_text")


def adapt_config(config: dict[str, Any]) -> None:
    """`config` is what config.json holds."""
    if config["model_type"] == "ministral":
        config["architectures"] = ["MistralForCausalLM"]  # it knows the model only under its earlier class
    if config["model_type"] == "gemma4_unified":
        config["text_config"].setdefault("moe_intermediate_size", None)  # there are no experts, but the key is read


def tokenizer_fields(family: str, is_sentencepiece: bool) -> dict[str, Any]:
    """For tokenizer_config.json."""
    if family == "phi3" and not is_sentencepiece:
        # It tells Phi-4 from Phi-3 by this name. transformers saves another, and ignores it in this family.
        return {"tokenizer_class": "GPT2Tokenizer"}
    return {}
