"""Everything about a model but its weights. Making one checks the settings, so bad input is refused early."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.adapters.added_tokens import extend_tokenizer
from engine.adapters.key_forms import KeyForm
from engine.adapters.lora import Lora, count_values
from engine.adapters.peft_reader import StoredAdapter, recorded_revision
from engine.adapters.peft_writer import AdapterWriter
from engine.adapters.targets import parameter_names
from engine.adapters.trained_rows import check_rows_can_train, choose_trained_rows, initial_rows
from engine.adapters.vocabulary import Vocabulary
from engine.config.schema import ModelSettings
from engine.config.values import tokens_to_add
from engine.errors import InputError
from engine.model.choose_adapters import choose_adapters
from engine.model.paths import spec_of
from engine.model.spec import DecoderSpec
from engine.text import read_json_object
from engine.weights.base import BaseWeights
from engine.weights.files import TensorFile
from engine.weights.format_choice import FP8_MIN_SIZE, is_too_small_for_fp8, saved_fp8_min_size
from engine.weights.formats import FORMATS
from engine.weights.multimodal import is_multimodal
from engine.weights.prequantized.config import stored_quantization
from engine.weights.source import ModelSource, has_tokenizer

# The fields of a config that make the frozen model random in training. Classification heads are never run.
_DROPOUT_FIELD = re.compile(r"(?!summary_|classifier_)\w*(dropout|dropout_prob|pdrop|layerdrop|jitter_noise)")


@dataclass(frozen=True)
class ModelDefinition:
    source: ModelSource
    config: Any  # transformers' config; that of the whole model, if it is multimodal
    spec: DecoderSpec  # its vocabulary includes the added tokens
    tokenizer: Any  # None only in a plan that is made from config.json alone
    vocabulary: Vocabulary
    lora: Lora
    modules: list[str]  # those with an adapter, and after them the stacks of experts and the routers with one
    stored: StoredAdapter | None  # init_adapter
    key_form: KeyForm  # of the adapter that is saved
    quantize: str
    already_quantized: bool  # whether the checkpoint is stored in that format
    quantized_parameters: frozenset[str] | None  # of such a checkpoint, if its keys are known
    max_length: int
    fp8_min_size: int = FP8_MIN_SIZE  # smaller matrices stay in 16 bits under quantize: fp8
    balancing_override: float | None = None  # the balancing loss's weight, if it is not config.json's

    @property
    def shares_prefixes(self) -> bool:
        """In training. Dropout gives each row masks of its own, and the balancing loss counts each row's tokens."""
        return bool(self.spec.longest_sharing_row) and not self.lora.dropout and not self.balancing_coefficient

    @classmethod
    def from_settings(cls, settings: ModelSettings, needs_tokenizer: bool = True) -> "ModelDefinition":
        adapter_folder = Path(settings.init_adapter).expanduser() if settings.init_adapter else None
        revision = settings.revision
        if adapter_folder and not revision:
            revision = recorded_revision(adapter_folder, settings.model)
        source = ModelSource.find(settings.model, revision)
        config = source.read_config()
        spec = spec_of(config, source.name)
        stored = None
        if adapter_folder:
            stored = StoredAdapter(adapter_folder, config, spec)
            if stored.unties_embeddings:
                spec = replace(spec, tied=False, untied_by_adapter=True)

        checkpoint_format = stored_quantization(config, settings.quantize)
        quantize: str = settings.quantize
        if stored and "quantize" not in settings.model_fields_set:
            quantize = stored.quantize()

        added_tokens = tokens_to_add(settings.add_tokens)
        if needs_tokenizer or (settings.add_tokens and has_tokenizer(source.folder)):
            tokenizer, new_ids = extend_tokenizer(source.folder, added_tokens, stored)
        else:
            tokenizer = None
            new_ids = range(spec.vocab, spec.vocab + len(added_tokens))
        vocabulary = choose_trained_rows(settings.train_embeddings, spec.vocab, new_ids, stored)
        spec = replace(spec, vocab=vocabulary.size)

        without_adapters = cls(
            source=source,
            config=config,
            spec=spec,
            tokenizer=tokenizer,
            vocabulary=vocabulary,
            lora=Lora(),
            modules=[],
            stored=stored,
            key_form=stored.key_form if stored else KeyForm.default(config, spec),
            quantize=checkpoint_format or quantize,
            already_quantized=checkpoint_format is not None,
            quantized_parameters=source.quantized_parameters(config) if checkpoint_format else None,
            max_length=min(settings.max_length, spec.positions or settings.max_length),
            fp8_min_size=saved_fp8_min_size(stored.file.metadata if stored else {}),
            balancing_override=_balancing_override(settings, config, spec),
        )
        return without_adapters.with_adapters(settings)

    def with_adapters(self, settings: ModelSettings) -> "ModelDefinition":
        """The same base, tokenizer and vocabulary, with the adapters that these settings ask for."""
        lora, modules = choose_adapters(settings, self.config, self.spec, self.stored)
        if self.vocabulary.trained:
            check_rows_can_train(self.spec, modules)
        return replace(self, lora=lora, modules=modules, key_form=self.key_form.for_targets(self.spec, modules))

    @property
    def kernel_names(self) -> frozenset[str]:
        storage_format = FORMATS[self.quantize]
        of_stacks = [storage_format.for_stack(stack) for layer in self.spec.stacks for stack in layer.values()]
        return self.spec.kernel_names.union(*(each.kernel_names for each in (storage_format, *of_stacks)))

    @property
    def balancing_coefficient(self) -> float:
        """Of the routers' balancing loss, or 0."""
        if self.balancing_override is not None:
            return self.balancing_override
        return _balancing_in_config(self.config, self.spec)

    def describe_trained(self) -> Iterator[str]:
        """How many parameters train, and whether the experts are among them."""
        spec = self.spec
        row_values = len(self.vocabulary.trained) * spec.hidden * len(spec.embedding_owners)
        total = count_values(spec, self.modules, self.lora) + row_values
        stacks = [stack for stack in spec.all_stacks if stack in self.modules]
        if stacks:
            yield f"Trainable parameters: {total:,}, with {count_values(spec, stacks, self.lora):,} on the experts."
            return
        yield f"Trainable parameters: {total:,}."
        if spec.all_stacks and self.stored:
            yield "The experts stay frozen, as init_adapter has no adapters on them."
        elif spec.all_stacks:
            names = ",".join(parameter_names(spec, spec.all_stacks))
            yield f"The experts stay frozen. To train them, set lora_target_parameters: {names}"
        elif spec.has_experts:
            yield "The experts stay frozen. Only the fused path can train them."

    def notes(self, settings: ModelSettings) -> Iterator[str]:
        """Where the run differs from what the settings and config.json might lead one to expect."""
        if self.spec.why_generic:
            yield (
                "The model runs on transformers' own layers (the generic path), which is slower: "
                f"{self.spec.why_generic}."
            )
        if is_multimodal(self.config):
            yield "The model is multimodal. Only its text model trains; its image and audio encoders get no adapter."
            says_tied = read_json_object(self.source.folder / "config.json").get("tie_word_embeddings")
            if says_tied and not self.config.tie_word_embeddings:
                yield "config.json ties the LM head to the embedding, but the stored head is used instead."
        fields = self.config.get_text_config().to_dict()
        if dropouts := [f"{key} = {value}" for key, value in fields.items() if value and _DROPOUT_FIELD.fullmatch(key)]:
            yield (
                f"The frozen model's own dropout is off ({', '.join(dropouts)}), so that the run is the same on any "
                "layout. lora_dropout drops the adapters' input."
            )
        if self.balancing_coefficient:
            asked_by = "the config asks" if self.balancing_override else "config.json sets output_router_logits"
            yield (
                f"The training loss includes {self.balancing_coefficient:g} times the routers' balancing loss, as "
                f"{asked_by}. That takes a second forward pass in each step."
            )
        elif fields.get("output_router_logits") and self.balancing_override is None:
            yield "output_router_logits has no effect: the loss has no term that balances the experts."
        if settings.revision and not self.source.on_hub:
            yield "revision has no effect, as model is a folder."
        if self.stored and self.quantize != settings.quantize and not self.already_quantized:
            yield f"quantize is {self.quantize}, as it was when init_adapter was trained."
        if self.quantize == "fp8" and not self.already_quantized:
            linears = [linear for layer in self.spec.linears for linear in layer.values() if not linear.is_bare]
            if small := sum(is_too_small_for_fp8(linear, self.fp8_min_size) for linear in linears):
                yield f"{small} of {len(linears)} matrices are too small to gain from FP8, and stay in 16 bits."
        skipped = [name for name in settings.lora_target_modules if name not in self.lora.target_modules]
        if skipped and not self.stored:
            yield f"lora_target_modules: this model has no {', '.join(skipped)}. As in PEFT, only the others train."
        if self.max_length < settings.max_length:
            yield f"max_length is {self.max_length}, as the model has no more positions."

    def embedding_reader(self, base: BaseWeights, module: str) -> Callable[[], Tensor]:
        """A call that reads the frozen embedding or LM head: the base's, unless init_adapter brings its own."""
        name_in_base = base.find_embedding(self.spec, module, self.vocabulary.stored)
        if self.stored and (key := self.stored.frozen_weight_key(module)):
            return functools.partial(self.stored.read, key)
        return functools.partial(base.read, name_in_base)

    def first_rows(self, module: str, frozen: Tensor) -> Tensor:
        """The trained rows of the embedding or the LM head before any step, in fp32."""
        return initial_rows(self.vocabulary, self.stored, module, frozen)

    def with_unlearned_rows(self, unlearned: Sequence[int]) -> "ModelDefinition":
        """A copy in which the rows of these tokens, which the base model has not learned, train as well."""
        if not unlearned:
            return self
        trained = sorted({*self.vocabulary.trained, *unlearned})
        return replace(self, vocabulary=replace(self.vocabulary, trained=trained, unlearned=tuple(unlearned)))

    def with_fp8_of(self, adapter_file: Path) -> "ModelDefinition":
        """A run resumes with the base that it began on."""
        return replace(self, fp8_min_size=saved_fp8_min_size(TensorFile(adapter_file).metadata))

    def base_options(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` needs beside the base's name, to load the model that was trained."""
        options: dict[str, Any] = {"revision": self.source.revision} if self.source.revision else {}
        # A wrapper's config may tie a head that the checkpoint stores. PEFT, or resizing, would then tie it after all.
        can_tie = is_multimodal(self.config) and hasattr(self.config, "tie_word_embeddings")
        if can_tie and not self.spec.tied and not self.spec.untied_by_adapter:
            options["tie_word_embeddings"] = False
        return options

    def key_form_of(self, adapter_file: Path) -> KeyForm:
        """A custom loop may load a checkpoint without the init_adapter whose form of keys it has kept."""
        key_form = KeyForm.of_keys(self.config, self.spec, TensorFile(adapter_file).shapes)
        return key_form.for_targets(self.spec, self.modules)

    def write_adapter(self, folder: Path, trained: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """Write PEFT's two files. `trained` has all the tensors that train, by the engine's keys."""
        writer = AdapterWriter(
            base_name=self.source.name,
            base_revision=self.source.revision,
            spec=self.spec,
            lora=self.lora,
            modules=self.modules,
            vocabulary=self.vocabulary,
            key_form=self.key_form,
            init_adapter=self.stored,
        )
        if self.quantize == "fp8":
            metadata = {**metadata, "fp8_min_size": str(self.fp8_min_size)}
        writer.write(folder, trained, metadata)


def _has_balancing_loss(config: Any, spec: DecoderSpec) -> bool:
    """transformers adds it only where the config's class has this field."""
    return any(spec.stacks) and hasattr(type(config.get_text_config()), "router_aux_loss_coef")


def _balancing_in_config(config: Any, spec: DecoderSpec) -> float:
    text = config.get_text_config()
    is_on = _has_balancing_loss(config, spec) and text.output_router_logits
    return (text.router_aux_loss_coef or 0.0) if is_on else 0.0


def _balancing_override(settings: ModelSettings, config: Any, spec: DecoderSpec) -> float | None:
    weight = settings.router_aux_loss_coef
    if settings.output_router_logits is False or weight == 0:
        weight = 0.0
    elif not weight and not settings.output_router_logits:
        return None
    elif not _has_balancing_loss(config, spec):
        key = "router_aux_loss_coef" if weight else "output_router_logits"
        reason = "this model has no balancing loss"
        if spec.has_experts and spec.why_generic:
            reason = f"only the fused layers have the balancing loss, and {spec.why_generic}"
        raise InputError(f"{key}: {reason}. Leave the key out.")
    elif weight is None:
        weight = config.get_text_config().router_aux_loss_coef or 0.0
    return None if weight == _balancing_in_config(config, spec) else weight
