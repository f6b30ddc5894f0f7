"""Everything about a model but its weights. Making one checks the settings, so bad input is refused early."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.adapters.lora import PEFT_PREFIX, Lora, adapter_shapes
from engine.adapters.peft_files import StoredAdapter, selects
from engine.adapters.vocabulary import Vocabulary
from engine.config.schema import ModelSettings, check
from engine.config.values import ALL_LINEAR, tokens_to_add
from engine.errors import InputError, suggest
from engine.families.family import block_spec, why_not_fused
from engine.model.generic.spec import GenericSpec, generic_spec
from engine.weights.base import BaseWeights
from engine.weights.source import ModelSource, has_tokenizer, read_tokenizer
from engine.weights.spec import ModelSpec

_TRAINING_NOISE = re.compile(r"(?!summary_|classifier_)\w*(dropout|dropout_prob|pdrop|layerdrop|jitter_noise)")


@dataclass(frozen=True)
class ModelDefinition:
    source: ModelSource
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
    def from_settings(cls, settings: ModelSettings, needs_tokenizer: bool = True) -> "ModelDefinition":
        source = ModelSource.find(settings.model)
        config = source.read_config()
        spec = generic_spec(config, source.name, reason) if (reason := why_not_fused(config)) else block_spec(config)
        stored = StoredAdapter(Path(settings.init_adapter).expanduser(), spec) if settings.init_adapter else None
        quantized = _stored_quantization(config, source.name, settings.quantize)
        quantize = settings.quantize
        if stored and "quantize" not in settings.model_fields_set:
            recorded = stored.file.metadata.get("quantize")
            quantize = check(ModelSettings, {"model": "-", "quantize": recorded}).quantize
        if stored and stored.unties_tables:
            spec = replace(spec, tied=False, untied_by_adapter=True)
        if needs_tokenizer or (settings.add_tokens and has_tokenizer(source.folder)):
            tokenizer, new = _extend_tokenizer(settings, source, stored)
        else:
            tokenizer, new = None, range(spec.vocab, spec.vocab + len(tokens_to_add(settings.add_tokens)))
        vocabulary = _vocabulary(settings, spec, new, stored)
        spec = replace(spec, vocab=vocabulary.size)
        if stored:
            lora, modules = stored.lora(settings.lora_dropout), stored.modules()
            stored.check(adapter_shapes(spec, modules, lora.r), spec, _table_rows(spec, stored) or vocabulary.stored)
        else:
            lora = Lora(settings.lora_r, settings.lora_alpha, settings.lora_dropout, use_rslora=settings.use_rslora)
            modules = _targeted(spec, settings.lora_target_modules)
        targets = dict.fromkeys(module.split(".")[-1] for module in modules) if stored else settings.lora_target_modules
        _check_trained_rows(spec, vocabulary, modules)
        return cls(
            source, config, spec, tokenizer, vocabulary, replace(lora, target_modules=tuple(targets)), modules, stored,
            quantized or quantize, bool(quantized), min(settings.max_length, spec.positions or 1 << 62),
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
        if self.stored and self.quantize != settings.quantize and not self.already_quantized:
            yield f"quantize is {self.quantize}, as it was when init_adapter was trained."
        if self.max_length < settings.max_length:
            yield f"max_length is {self.max_length}, as the model has no more positions."

    def table_reader(self, checkpoint: BaseWeights, module: str) -> Callable[[], Tensor]:
        """Reads the frozen embedding or LM head: the base's, unless the adapter brings its own."""
        key = checkpoint.table_key(self.spec, module, self.vocabulary.stored)
        if self.stored and (name := self.stored.frozen_table(module)):
            return functools.partial(self.stored.file.read, name)
        return functools.partial(checkpoint.read, key)

    def first_rows(self, module: str, base: Tensor) -> Tensor:
        """A table's trained rows before any step, in fp32."""
        is_own = self.stored and self.stored.frozen_table(module)
        values = self.vocabulary.first_values(base, grows_from=len(base) if is_own else 0)
        if self.stored and (saved := self.stored.read_rows(module)) is not None:
            ids = [torch.tensor(rows, device="cpu") for rows in (self.vocabulary.trained, self.stored.trained_rows())]
            for rows, its_values in zip(torch.searchsorted(*ids).split(4096), saved.split(4096), strict=True):
                values[rows] = its_values.float()
        return values

    def frozen_tables_to_save(self) -> dict[str, Tensor]:
        """Those that init_adapter has brought, without which the result would not work."""
        if not self.stored or self.vocabulary.all_trained:
            return {}
        tables = {}
        for module in self.spec.embeddings:
            if name := self.stored.frozen_table(module):
                table = self.stored.file.read(name)
                inner = ".base_layer" if module in self.modules else ""
                inner = ".token_adapter.base_layer" if self.vocabulary.trained else inner
                grown = torch.nn.functional.pad(table, (0, 0, 0, self.vocabulary.size - len(table)))
                tables[f"{PEFT_PREFIX}{module}{inner}.weight"] = grown
        return tables

    def training_too(self, unlearned: Sequence[int]) -> "ModelDefinition":
        """With the rows of these tokens trained as well."""
        if not unlearned:
            return self
        trained = sorted({*self.vocabulary.trained, *unlearned})
        return replace(self, vocabulary=replace(self.vocabulary, trained=trained, unlearned=tuple(unlearned)))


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
        if any(module not in spec.embeddings if target == ALL_LINEAR else selects(target, module) for target in targets)
    ]


def _check_trained_rows(spec: ModelSpec, vocabulary: Vocabulary, modules: Sequence[str]) -> None:
    if vocabulary.trained and (adapted := [table for table in spec.embeddings if table in modules]):
        raise InputError(
            f"lora_target_modules: PEFT cannot store an adapter on {adapted[0].split('.')[-1]} together with trained "
            "rows. Take it out of the targets; train_embeddings: all trains the tables whole."
        )
    if vocabulary.trained and spec.head_bias:
        raise InputError(
            "add_tokens and train_embeddings: this model's head has a bias, which cannot grow or train. "
            f"Leave them out; lora_target_modules may name {spec.head}."
        )


def _extend_tokenizer(settings: ModelSettings, source: ModelSource, stored: StoredAdapter | None) -> tuple[Any, range]:
    """Also returns the added tokens' ids. An adapter's own tokenizer has the template and end token of its training."""
    tokenizer = read_tokenizer(source.folder)
    first_new = len(tokenizer)
    if stored and has_tokenizer(stored.folder):
        own = read_tokenizer(stored.folder)
        own.chat_template = own.chat_template or tokenizer.chat_template
        # Tokens for which the adapter has no rows were never trained, so they are not taken over.
        if len(own) == first_new or stored.trained_rows() or _table_rows(stored.spec, stored):
            tokenizer = own
        else:
            tokenizer.chat_template = own.chat_template
            if own.eos_token in tokenizer.get_vocab():
                tokenizer.eos_token = own.eos_token
    tokenizer.add_tokens(tokens_to_add(settings.add_tokens))
    return tokenizer, range(first_new, len(tokenizer))


def _table_rows(spec: ModelSpec, stored: StoredAdapter | None) -> int:
    """Of the whole frozen tables that an adapter has, or 0."""
    names = [stored.frozen_table(module) for module in spec.embeddings] if stored else []
    return max((stored.file.shapes[name][0] for name in names if stored and name), default=0)


def _vocabulary(settings: ModelSettings, spec: ModelSpec, new: range, stored: StoredAdapter | None) -> Vocabulary:
    stored_rows = stored.trained_rows() if stored else []
    brought = _table_rows(spec, stored)
    size = max(spec.vocab, brought, new.stop if new else 0, max(stored_rows, default=0) + 1)
    # Rows between the checkpoint's last and the first added one exist nowhere else, so they train too.
    trained = {*stored_rows, *(id_ for id_ in new if id_ >= brought), *range(max(spec.vocab, brought), size)}
    if settings.train_embeddings == "none" and trained:
        cause = "added tokens would all keep one embedding" if not stored_rows else "init_adapter has trained rows"
        raise InputError(f"train_embeddings: none, but {cause}. Use new or all.")
    if settings.train_embeddings == "new" and not trained:
        raise InputError("train_embeddings: new, but add_tokens adds no token that is new. List some, or use all.")
    if settings.train_embeddings == "all" or len(trained) == size:
        return Vocabulary(size, spec.vocab, new, range(size))
    return Vocabulary(size, spec.vocab, new, sorted(trained))
