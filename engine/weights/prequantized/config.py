"""What the `quantization_config` of a checkpoint that is quantized already says of its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex

from engine.errors import InputError
from engine.text import read_json_object

# The formats that only a checkpoint can bring. The key `quantize` has no such value.
ONLY_IN_CHECKPOINTS = ("block_fp8", "mxfp4")
_LABELS = {"block_fp8": "FP8 with its own scales", "mxfp4": "MXFP4"}
_MOST_SECONDS = 2  # to match one name; some regular expressions would backtrack for years
_LISTS_OF_DENSE_MODULES = ("llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers", "ignore")


def quantization_of(config: Any) -> Mapping[str, Any]:
    """Empty if the model is not quantized. A multimodal model may have it in its text config."""
    in_text_config = getattr(config.get_text_config(), "quantization_config", None)
    return getattr(config, "quantization_config", None) or in_text_config or {}


def quantization_in(folder: Path) -> Mapping[str, Any]:
    """As `quantization_of`, from the file."""
    fields = read_json_object(folder / "config.json")
    return fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config") or {}


def stored_quantization(config: Any, wanted: str) -> str | None:
    """The format of a checkpoint that is quantized already. `wanted` is the config key `quantize`."""
    quantization = quantization_of(config)
    if not quantization:
        return None
    stored = _format_name(quantization)
    if stored is None:
        raise InputError(
            f"model {config.name_or_path} is quantized ({quantization.get('quant_method')}), but not to bitsandbytes' "
            "NF4 or int8, to FP8 or to MXFP4. Use its 16-bit version, with quantize: nf4 if memory is short."
        )
    if wanted not in ("none", stored):
        raise InputError(
            f"quantize: {wanted}, but model {config.name_or_path} is stored in {_LABELS.get(stored, stored)}. "
            "Leave quantize out, or use the model's 16-bit version."
        )
    return stored


def as_quantize_key(storage_format: str | None) -> str | None:
    """The value of the key `quantize` that gives a run in this format again, on the same checkpoint."""
    return "none" if storage_format in ONLY_IN_CHECKPOINTS else storage_format


def fp8_block(quantization: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale. None if whole rows or matrices do."""
    by_default = (128, 128) if quantization.get("quant_method") == "fp8" else None
    sizes = [
        quantization.get("weight_block_size", by_default),
        *(each.get("block_structure") for each in _schemes(quantization)),
    ]
    block = next((size for size in sizes if size), None)
    if block is None:
        return None
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(isinstance(n, int) and n > 0 for n in block):
        raise InputError(f"config.json: the size of an FP8 block is {block}, and not two counts. Fix that file.")
    return block[0], block[1]


def is_left_dense(quantization: Mapping[str, Any], name: str) -> bool:
    """Whether the config leaves this parameter's module, or a parent of it, unquantized."""
    # The list has the names of the class that the model was saved from, which may be a multimodal wrapper.
    names = (name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}")
    patterns = [pattern for key in _LISTS_OF_DENSE_MODULES for pattern in quantization.get(key) or ()]
    return any(_names_module(str(pattern), each) for pattern in patterns for each in names)


def _names_module(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return _matches(pattern.removeprefix("re:"), name.rpartition(".")[0])
    if "*" in pattern:
        return _matches(".*".join(map(regex.escape, regex.split(r"\.?\*", pattern))) + r"(\.|$)", name)
    return f".{pattern}." in f".{name}."


def _matches(expression: str, name: str) -> bool:
    try:
        return bool(regex.match(expression, name, timeout=_MOST_SECONDS))
    except (regex.error, TimeoutError):
        raise InputError(
            f"config.json: {expression[:80]!r} in quantization_config is not a regular expression, or takes too long "
            "to match. Fix that file."
        ) from None


def _format_name(quantization: Mapping[str, Any]) -> str | None:
    if quantization.get("load_in_4bit") and quantization.get("bnb_4bit_quant_type") == "nf4":
        return "nf4"
    if quantization.get("load_in_8bit"):
        return "int8"
    method = quantization.get("quant_method")
    if method == "fp8" or (method == "compressed-tensors" and _is_plain_fp8(quantization)):
        return "block_fp8"
    return "mxfp4" if method == "mxfp4" else None


def _is_plain_fp8(quantization: Mapping[str, Any]) -> bool:
    """compressed-tensors also stores integers, 4-bit floats, and weights that are rotated or sparse."""
    schemes = _schemes(quantization)
    is_sparse = (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if not schemes or is_sparse or quantization.get("transform_config"):
        return False
    return all(
        scheme.get("type") == "float"
        and scheme.get("num_bits") == 8
        and scheme.get("symmetric", True)
        and scheme.get("strategy") in ("tensor", "channel", "block")
        for scheme in schemes
    )


def _schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How compressed-tensors has quantized the weights of each group of modules."""
    groups = (quantization.get("config_groups") or {}).values()
    return [group.get("weights") or {} for group in groups if isinstance(group, Mapping)]
