"""Everything about a model but its weights. Making one checks the settings, so bad input is refused early."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.model.adapters import Lora, adapter_shapes
from engine.model.peft_folder import StoredAdapter
from engine.model.source import Source, has_tokenizer, read_tokenizer
from engine.model.spec import EMBEDDING, HEAD, ModelSpec
from engine.model.table import Vocabulary
from engine.text import read_text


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
    nf4: bool
    already_quantized: bool

    @classmethod
    def draw(cls, settings: ModelSettings, needs_tokenizer: bool = True) -> "Blueprint":
        source = Source.find(settings.model)
        config = source.read_config()
        spec = ModelSpec.from_config(config, source.name)
        stored = StoredAdapter(Path(settings.init_adapter).expanduser()) if settings.init_adapter else None
        if needs_tokenizer or (settings.add_tokens and has_tokenizer(source.folder)):
            tokenizer, new = _extend_tokenizer(settings, source, stored)
        else:
            tokenizer, new = None, range(spec.vocab, spec.vocab + len(_tokens_to_add(settings.add_tokens)))
        vocabulary = _vocabulary(settings, spec, new, stored)
        spec = replace(spec, vocab=vocabulary.size)
        if stored:
            lora, modules = stored.lora(settings.lora_dropout), stored.modules(spec)
            stored.check(adapter_shapes(spec, modules, lora.r), spec)
        else:
            lora = Lora(settings.lora_r, settings.lora_alpha, settings.lora_dropout, use_rslora=settings.use_rslora)
            modules = [module for module in spec.modules() if module.split(".")[-1] in settings.lora_target_modules]
        lora = replace(lora, target_modules=tuple(dict.fromkeys(module.split(".")[-1] for module in modules)))
        if vocabulary.trained and (EMBEDDING in modules or HEAD in modules):
            raise InputError(
                "lora_target_modules: PEFT cannot store an adapter on embed_tokens or lm_head together with trained "
                "rows. Take those two out of the targets; train_embeddings: all trains them whole."
            )
        quantized = _is_quantized(config, source.name)
        nf4 = quantized or settings.quantize == "nf4"
        return cls(source, config, spec, tokenizer, vocabulary, lora, modules, stored, nf4, quantized)


def _is_quantized(config: Any, name: str) -> bool:
    found = getattr(config, "quantization_config", None)
    if found and not (found.get("load_in_4bit") and found.get("bnb_4bit_quant_type") == "nf4"):
        raise InputError(
            f"model {name} is quantized ({found.get('quant_method')}), but not to bitsandbytes' NF4. "
            "Use its 16-bit version, with quantize: nf4 if memory is short."
        )
    return bool(found)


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
