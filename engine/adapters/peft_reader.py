"""Reading a PEFT adapter's folder, and refusing one that would mean something else here than in PEFT."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.adapters.key_forms import KeyForm
from engine.adapters.lora import Lora, a_name, adapter_shapes
from engine.adapters.peft_conversion import ConvertedFile, refuse_swapped_layout
from engine.adapters.peft_files import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    trained_rows_key,
    weight_under_lora_key,
    weight_under_rows_key,
    whole_weight_key,
)
from engine.adapters.peft_targets import TARGET_KEYS, Reading, StoredTargets
from engine.adapters.targets import selects
from engine.config.schema import check_value
from engine.errors import InputError
from engine.text import read_json_object
from engine.weights.files import TensorFile
from engine.weights.multimodal import is_multimodal
from engine.weights.prequantized.config import as_quantize_key
from engine.weights.spec import ModelSpec

# Keys that may have any value. Any other key that is set is assumed to change the maths, and is refused.
_UNDERSTOOD_KEYS = {
    *TARGET_KEYS,
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "fan_in_fan_out",
    "inference_mode",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "task_type",
    "trainable_token_indices",
    "use_rslora",
}
_MERGE_FIRST = "Merge that adapter into its base with PEFT's merge_and_unload(), and use the result."
_HARMLESS_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "orthogonal"],
}


class StoredAdapter:
    """An `init_adapter`. Its methods take and give the engine's names, whatever form the keys have in its `file`."""

    def __init__(self, folder: Path, model_config: Any, spec: ModelSpec) -> None:
        self.folder = folder
        self._base_spec = spec
        paths = [path for path in (folder / WEIGHTS_FILE, folder / "adapter_model.bin") if path.exists()]
        if not paths or not (folder / CONFIG_FILE).exists():
            raise InputError(
                f"init_adapter: {folder} is not a folder with {CONFIG_FILE} and {WEIGHTS_FILE}. Check the path."
            )
        self.config = read_json_object(folder / CONFIG_FILE)
        self.file = TensorFile(paths[0])
        self.key_form = KeyForm.of_keys(model_config, spec, self.file.shapes)

        for key, value in self.config.items():
            if value and key not in _UNDERSTOOD_KEYS and value not in _HARMLESS_VALUES.get(key, ()):
                raise self._unsupported(key)
        if not all(self._selects(name, *spec.embeddings) for name in self._modules_to_save):
            raise self._unsupported("modules_to_save")
        foreign_keys = self.key_form.foreign_keys(spec, self.file.shapes)
        if foreign_keys and is_multimodal(model_config):
            raise InputError(
                f"init_adapter: {self.file.path} has weights outside the text model, such as {foreign_keys[0]}. Only "
                f"the text model is loaded, so those of a vision or audio tower would be lost. {_MERGE_FIRST}"
            )
        readings = list(StoredTargets(folder / CONFIG_FILE, self.config, model_config, spec, self.key_form).readings())
        self._tensors: TensorFile | ConvertedFile = self.file
        # A file whose keys do not fit may have three linear modules for each expert.
        if any(spec.stacks) and all(self._count_misfits(reading)[0] for reading in readings):
            self._tensors = ConvertedFile(self.file, self.config, model_config)
        self._reading = min(readings, key=self._count_misfits)
        self.key_form = self.key_form.for_targets(spec, self.targets)
        if self._tensors is self.file:
            stacks = {
                self.key_form.key_in_files(a_name(name)): stack
                for name, stack in spec.all_stacks.items()
                if name in self.targets
            }
            refuse_swapped_layout(self.file, self.config, stacks)

    def __contains__(self, key: str) -> bool:
        return self.key_form.key_in_files(key) in self._tensors.shapes

    def read(self, key: str) -> Tensor:
        return self._tensors.read(self.key_form.key_in_files(key))

    @property
    def targets(self) -> list[str]:
        """The modules and the stacks of experts that have an adapter."""
        return self._reading.targets

    def lora(self, dropout: float) -> Lora:
        return replace(self._reading.lora, dropout=dropout)

    def quantize(self) -> str:
        """How the base was stored when lorafleet trained this adapter. For any other, the default."""
        return check_value("quantize", as_quantize_key(self.file.metadata.get("quantize")))

    def trained_rows(self) -> Sequence[int]:
        """The ids of the embedding rows that this adapter has trained, in the order in which it stores them."""
        if self._modules_to_save:
            return range(max(self._count_rows(whole_weight_key(module)) for module in self._base_spec.embeddings))
        indices = self.config.get("trainable_token_indices") or []
        ids, *others = indices.values() if isinstance(indices, dict) else [indices]
        are_ids = isinstance(ids, list) and all(isinstance(id_, int) and id_ >= 0 for id_ in ids)
        if not are_ids or len(set(ids)) < len(ids) or any(other != ids for other in others):
            raise self._unsupported("trainable_token_indices")
        return ids

    def read_rows(self, module: str) -> Tensor | None:
        """The trained rows of the embedding or the LM head, if it has any."""
        key = self._rows_key(module)
        return self.read(key) if key in self else None

    @property
    def unties_embeddings(self) -> bool:
        """PEFT trains a separate copy of each module in modules_to_save, even of tied ones."""
        return self._base_spec.tied and bool(self._modules_to_save) and not self.config.get("ensure_weight_tying")

    def frozen_weight_key(self, module: str) -> str | None:
        """PEFT may save a frozen embedding or LM head with its adapter, which then takes the place of the base's."""
        is_shared = self._base_spec.tied and not self.unties_embeddings
        # Of two tied modules, the head is loaded last, so its values win.
        candidates = reversed(self._base_spec.embeddings) if is_shared else [module]
        for candidate in candidates:
            for key in _frozen_weight_keys(candidate):
                if key in self and key != self._rows_key(candidate):
                    return key
        return None

    def count_frozen_rows(self) -> int:
        """The rows of the frozen embedding and LM head that it stores, or 0 if it stores neither."""
        keys = [self.frozen_weight_key(module) for module in self._base_spec.embeddings]
        return max((self._count_rows(key) for key in keys if key), default=0)

    def check_tensors(self, spec: ModelSpec, modules: Sequence[str], lora: Lora) -> None:
        """The file must hold exactly the adapters of these modules: a missing one would silently train from scratch.

        `spec` is that of the run, so with added tokens, and untied if this adapter unties the embeddings.
        """
        if self.trained_rows() and any(module in modules for module in spec.embeddings):
            raise self._unsupported("modules_to_save" if self._modules_to_save else "target_modules")
        if spec.tied and spec.embedding in modules and self.config.get("ensure_weight_tying"):
            raise self._unsupported("ensure_weight_tying")
        if problems := list(self._find_problems(spec, adapter_shapes(spec, modules, lora))):
            self._check_target_parameters()
            raise InputError(
                f"init_adapter: {self.file.path} does not fit this model and its {CONFIG_FILE}: "
                f"{'; '.join(problems)}. Use the base model that it was trained on, or fix the key."
            )

    def _check_target_parameters(self) -> None:
        """A name that matches nothing here is the likely cause of tensors that do not fit."""
        spec = self._base_spec
        names = self.config.get("target_parameters")
        if names and spec.has_experts and not any(spec.stacks):
            raise InputError(
                f"init_adapter: {self.folder / CONFIG_FILE} has target_parameters. They need the fused layers, which "
                f"this model does not run on. {_MERGE_FIRST}"
            )
        in_files = [self.key_form.name_in_files(parameter) for parameter in spec.parameter_targets.values()]
        if not all(selects(name, *in_files) for name in names or ()):
            raise self._unsupported("target_parameters")

    def _find_problems(self, spec: ModelSpec, lora_shapes: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
        """The first problem of each kind, in the file's own names."""
        in_files = self.key_form.key_in_files
        found = self._tensors.shapes
        allowed = {in_files(key): shape for key, shape in {**self._embedding_shapes(), **lora_shapes}.items()}
        if unknown := [key for key in found if key not in allowed]:
            yield f"it has the unknown key {unknown[0]}"
        if missing := [key for key in lora_shapes if key not in self]:
            yield f"it lacks {in_files(missing[0])}"
        for module in self._modules_with_trained_rows(spec):
            if self._rows_key(module) not in self:
                yield f"it lacks the rows of {self.key_form.name_in_files(module)}"
        if misshapen := [key for key in found if key in allowed and found[key] != allowed[key]]:
            key = misshapen[0]
            yield f"{key} is {list(found[key])}, not {list(allowed[key])}"

    def _embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the file may have for the embedding and the LM head."""
        spec = self._base_spec
        frozen_rows = self.count_frozen_rows() or spec.vocab
        shapes: dict[str, tuple[int, ...]] = {}
        for module in spec.embeddings:
            shapes |= dict.fromkeys(_frozen_weight_keys(module), (frozen_rows, spec.hidden))
            if rows := self.trained_rows():
                shapes[self._rows_key(module)] = (len(rows), spec.hidden)
        return shapes

    def _modules_with_trained_rows(self, spec: ModelSpec) -> list[str]:
        """The embedding or the LM head or both, as far as the config says that their rows are stored."""
        indices = self.config.get("trainable_token_indices")
        if self._modules_to_save or isinstance(indices, dict):
            names = self._modules_to_save or list(indices or ())
            modules = [module for module in spec.embeddings if any(self._selects(name, module) for name in names)]
        else:
            modules = [spec.embedding] if indices else []
        return [spec.embedding] if spec.tied and modules else modules

    @property
    def _modules_to_save(self) -> list[str]:
        return self.config.get("modules_to_save") or []

    def _count_misfits(self, reading: Reading) -> tuple[int, int]:
        """How many As and Bs the file has too many or too few for this reading, and how many in another shape."""
        key_form = self.key_form.for_targets(self._base_spec, reading.targets)
        shapes = adapter_shapes(self._base_spec, reading.targets, reading.lora)
        expected = {key_form.key_in_files(key): shape for key, shape in shapes.items()}
        found = {key: shape for key, shape in self._tensors.shapes.items() if ".lora_" in key}
        misshapen = [key for key in expected.keys() & found.keys() if expected[key] != found[key]]
        return len(expected.keys() ^ found.keys()), len(misshapen)

    def _rows_key(self, module: str) -> str:
        is_listed = any(self._selects(name, module) for name in self._modules_to_save)
        is_tied_to_listed = self._modules_to_save and self.config.get("ensure_weight_tying")
        return whole_weight_key(module) if is_listed or is_tied_to_listed else trained_rows_key(module)

    def _count_rows(self, key: str) -> int:
        return self.file.shapes[self.key_form.key_in_files(key)][0] if key in self else 0

    def _selects(self, name_in_config: str, *modules: str) -> bool:
        return selects(name_in_config, *map(self.key_form.name_in_files, modules))

    def _unsupported(self, key: str) -> InputError:
        return InputError(
            f"init_adapter: {self.folder / CONFIG_FILE} has {key} = {str(self.config[key])[:80]}, which is not "
            f"supported. {_MERGE_FIRST}"
        )


def recorded_revision(folder: Path, base: str) -> str | None:
    """The revision in an adapter's config, or None if the adapter was trained on another base than `base`."""
    path = folder / CONFIG_FILE
    config = read_json_object(path) if path.is_file() else {}
    if str(config.get("base_model_name_or_path")).lower() != base.lower():
        return None
    return check_value("revision", config.get("revision") or None, f"{path}, revision")


def _frozen_weight_keys(module: str) -> list[str]:
    return [weight_under_lora_key(module), weight_under_rows_key(module), whole_weight_key(module)]
