"""Everything about a model but its weights. Making one checks the settings, so bad input is refused early."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.config.schema import ModelSettings
from engine.config.values import ALL_LINEAR
from engine.errors import InputError, suggest
from engine.model.adapters import Lora, adapter_shapes
from engine.model.families import block_spec, why_not_fused
from engine.model.generic_spec import GenericSpec, generic_spec
from engine.model.peft_folder import StoredAdapter, selects
from engine.model.source import Source, has_tokenizer, read_tokenizer
from engine.model.spec import ModelSpec
from engine.model.table import Vocabulary
from engine.text import read_text

_TRAINING_NOISE = re.compile(r"(?!summary_|classifier_)\w*(dropout|dropout_prob|pdrop|layerdrop|jitter_noise)")


@dataclass(frozen=True)
class Blueprint:
    source: Source
    config: Any
    spec: ModelSpec  # its vocabulary includes the added tokens
    tokenizer: Any  # None only in a plan that is made from config.json alone
    vocabulary: Vocabulary
    lora: Lora
    modules: list[str]  # those with an adapter
    stored: StoredAdapter | None
    quantize: str
    already_quantized: bool
    max_length: int

    @classmethod
    def draw(cls, settings: ModelSettings, needs_tokenizer: bool = True) -> "Blueprint":
        source = Source.find(settings.model)
        config = source.read_config()
        quantized = _stored_quantization(config, source.name, settings.quantize)
        spec = generic_spec(config, source.name, reason) if (reason := why_not_fused(config)) else block_spec(config)
        stored = StoredAdapter(Path(settings.init_adapter).expanduser(), spec) if settings.init_adapter else None
        if needs_tokenizer or (settings.add_tokens and has_tokenizer(source.folder)):
            tokenizer, new = _extend_tokenizer(settings, source, stored)
        else:
            tokenizer, new = None, range(spec.vocab, spec.vocab + len(_tokens_to_add(settings.add_tokens)))
        vocabulary = _vocabulary(settings, spec, new, stored)
        spec = replace(spec, vocab=vocabulary.size)
        if stored:
            lora, modules = stored.lora(settings.lora_dropout), stored.modules()
            stored.check(adapter_shapes(spec, modules, lora.r), spec)
        else:
            lora = Lora(settings.lora_r, settings.lora_alpha, settings.lora_dropout, use_rslora=settings.use_rslora)
            modules = _targeted(spec, settings.lora_target_modules)
        targets = dict.fromkeys(module.split(".")[-1] for module in modules) if stored else settings.lora_target_modules
        _check_trained_rows(spec, vocabulary, modules)
        return cls(
            source, config, spec, tokenizer, vocabulary, replace(lora, target_modules=tuple(targets)), modules, stored,
            quantized or settings.quantize, bool(quantized), min(settings.max_length, spec.positions or 1 << 62),
        )  # fmt: skip

    def notes(self, settings: ModelSettings) -> Iterator[str]:
        """Where the run differs from what the settings and config.json might lead one to expect."""
        if isinstance(self.spec, GenericSpec):
            yield f"The model takes the generic path, which is slower than the fused block: {self.spec.reason}."
        fields = self.config.get_text_config().to_dict()
        if noise := [f"{key} = {value}" for key, value in fields.items() if value and _TRAINING_NOISE.fullmatch(key)]:
            yield (
                f"The frozen model's own dropout is off ({', '.join(noise)}), so that the run is the same on any "
                "layout. lora_dropout drops the adapters' input."
            )
        if fields.get("output_router_logits"):
            yield "output_router_logits has no effect: the loss has no term that balances the experts."
        if self.max_length < settings.max_length:
            yield f"max_length is {self.max_length}, as the model has no more positions."

    def first_rows(self, module: str, base: Tensor) -> Tensor:
        """A table's trained rows before any step, in fp32."""
        values = self.vocabulary.first_values(base, self.vocabulary.trained)
        if self.stored and (saved := self.stored.read_rows(module)) is not None:
            start = self.stored.trained_rows().start - self.vocabulary.trained.start
            values[start : start + len(saved)] = saved
        return values


def _stored_quantization(config: Any, name: str, wanted: str) -> str | None:
    if not (found := getattr(config, "quantization_config", None)):
        return None
    is_nf4 = found.get("load_in_4bit") and found.get("bnb_4bit_quant_type") == "nf4"
    if not (stored := "nf4" if is_nf4 else "int8" if found.get("load_in_8bit") else None):
        raise InputError(
            f"model {name} is quantized ({found.get('quant_method')}), but not to bitsandbytes' NF4 or int8. "
            "Use its 16-bit version, with quantize: nf4 if memory is short."
        )
    if wanted not in ("none", stored):
        raise InputError(f"quantize: {wanted}, but model {name} is stored in {stored}. Leave quantize out.")
    return stored


def _targeted(spec: ModelSpec, targets: Sequence[str]) -> list[str]:
    """PEFT skips a name that matches nothing, and the run would silently train less than was asked for."""
    modules = list(spec.modules())
    known = list(dict.fromkeys(module.split(".")[-1] for module in modules))
    for target in targets:
        if target != ALL_LINEAR and not selects(target, *modules):
            raise InputError(
                f"lora_target_modules: this model has no module {target!r} that takes an adapter."
                f"{suggest(target, known)} Choose from {', '.join(known)}, or {ALL_LINEAR}."
            )
    return [
        module
        for module in modules
        if any(module not in spec.tables if target == ALL_LINEAR else selects(target, module) for target in targets)
    ]


def _check_trained_rows(spec: ModelSpec, vocabulary: Vocabulary, modules: Sequence[str]) -> None:
    if vocabulary.trained and (adapted := [table for table in spec.tables if table in modules]):
        raise InputError(
            f"lora_target_modules: PEFT cannot store an adapter on {adapted[0].split('.')[-1]} together with trained "
            "rows. Take it out of the targets; train_embeddings: all trains the tables whole."
        )
    if vocabulary.trained and isinstance(spec, GenericSpec) and spec.head_bias:
        raise InputError(
            "add_tokens and train_embeddings: this model's head has a bias, which cannot grow or train. "
            f"Leave them out; lora_target_modules may name {spec.head}."
        )


def _extend_tokenizer(settings: ModelSettings, source: Source, stored: StoredAdapter | None) -> tuple[Any, range]:
    """Also returns the added tokens' ids."""
    tokenizer = read_tokenizer(source.folder)
    first_new = len(tokenizer)
    if stored and stored.trained_rows() and (stored.folder / "tokenizer_config.json").exists():
        tokenizer = read_tokenizer(stored.folder)
    tokenizer.add_tokens(_tokens_to_add(settings.add_tokens))
    return tokenizer, range(first_new, len(tokenizer))


def _vocabulary(settings: ModelSettings, spec: ModelSpec, new: range, stored: StoredAdapter | None) -> Vocabulary:
    stored_rows = stored.trained_rows() if stored else range(0)
    size = max(spec.vocab, new.stop if new else 0, stored_rows.stop)
    spans = [rows for rows in (new, stored_rows) if rows]
    if settings.train_embeddings == "all":
        trained = range(size)
    elif settings.train_embeddings == "none" and spans:
        cause = "added tokens would all keep one embedding" if not stored_rows else "init_adapter has trained rows"
        raise InputError(f"train_embeddings: none, but {cause}. Use new or all.")
    elif settings.train_embeddings == "new" and not spans:
        raise InputError("train_embeddings: new, but add_tokens adds no token that is new. List some, or use all.")
    else:
        # Rows between the checkpoint's last and the first added one exist nowhere else, so they train too.
        starts = [spec.vocab, *(rows.start for rows in spans)]
        trained = range(min(starts), max(rows.stop for rows in spans)) if spans else range(0)
    return Vocabulary(size, spec.vocab, new, trained)


def _tokens_to_add(setting: tuple[str, ...] | str) -> list[str]:
    if not isinstance(setting, str):
        return [token for token in setting if token]
    path = Path(setting).expanduser()
    if not path.is_file() and setting.startswith("[") and setting.endswith("]") and "," in setting:
        setting = setting[1:-1]
    if path.is_file() or ("," not in setting and not setting.startswith(("<", "["))):
        return [line.strip() for line in read_text(path).split("\n") if line.strip()]
    return [token.strip().strip("'\"") for token in setting.split(",") if token.strip()]
