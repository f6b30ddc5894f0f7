"""PEFT's adapter folders: adapter_config.json and adapter_model.safetensors."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.adapters.lora import PEFT_PREFIX, Lora
from engine.adapters.vocabulary import Vocabulary
from engine.config.schema import ModelSettings, check
from engine.errors import InputError, first_line
from engine.families.family import BlockSpec
from engine.text import read_json_object
from engine.weights.files import TensorFile, save_tensors
from engine.weights.spec import ModelSpec

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# Any other key that is set changes the maths in a way that we do not implement.
_UNDERSTOOD = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "exclude_modules", "inference_mode",
    "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save",
    "peft_version", "qalora_group_size", "r", "revision", "runtime_config", "target_modules", "task_type",
    "trainable_token_indices", "use_rslora", "fan_in_fan_out",
}  # fmt: skip
_HARMLESS: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "orthogonal"],
}


class StoredAdapter:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.folder, self.spec = folder, spec
        files = [path for path in (folder / WEIGHTS_FILE, folder / "adapter_model.bin") if path.exists()]
        if not files or not (folder / CONFIG_FILE).exists():
            raise InputError(
                f"init_adapter: {folder} is not a folder with {CONFIG_FILE} and {WEIGHTS_FILE}. Check the path."
            )
        self.config, self.file = read_json_object(folder / CONFIG_FILE), TensorFile(files[0])
        for key, value in self.config.items():
            if value and key not in _UNDERSTOOD and value not in _HARMLESS.get(key, ()):
                raise self._unsupported(key)
        if not all(selects(name, *spec.embeddings) for name in self.config.get("modules_to_save") or ()):
            raise self._unsupported("modules_to_save")

    def lora(self, dropout: float) -> Lora:
        keys = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora"}
        # PEFT's own defaults, for keys that the file lacks.
        config = {"r": 8, "lora_alpha": 8, "use_rslora": False} | self.config
        places = {ours: f"{self.folder / CONFIG_FILE}, {theirs}" for ours, theirs in keys.items()}
        found = check(ModelSettings, {"model": "-"} | {ours: config[theirs] for ours, theirs in keys.items()}, places)
        return Lora(found.lora_r, found.lora_alpha, dropout, use_rslora=found.use_rslora)

    def modules(self) -> list[str]:
        from peft import LoraConfig  # slow to import, and only this needs it
        from peft.tuners.tuners_utils import check_target_module_exists

        keys = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save")
        if self.config.get("target_modules") == "all-linear":
            return [module for module in self.spec.modules() if module not in self.spec.embeddings]
        try:
            config = LoraConfig(**{key: self.config.get(key) for key in keys})
            return [module for module in self.spec.modules() if check_target_module_exists(config, module)]
        except (ValueError, TypeError, re.error) as error:
            raise InputError(f"{self.folder / CONFIG_FILE}: {first_line(error)}. Fix target_modules.") from None

    def trained_rows(self) -> Sequence[int]:
        """The embedding rows that this adapter holds, in the order of its tensors."""
        if self.config.get("modules_to_save"):
            sizes = [self.file.shapes.get(f"{PEFT_PREFIX}{module}.weight", (0,))[0] for module in self.spec.embeddings]
            return range(max(sizes))
        indices = self.config.get("trainable_token_indices") or []
        lists = list(indices.values()) if isinstance(indices, dict) else [indices]
        is_valid = isinstance(lists[0], list) and all(isinstance(id_, int) and id_ >= 0 for id_ in lists[0])
        if not is_valid or any(ids != lists[0] for ids in lists) or len(set(lists[0])) < len(lists[0]):
            raise self._unsupported("trainable_token_indices")
        return lists[0]

    @property
    def unties_tables(self) -> bool:
        """PEFT trains a copy of each table in modules_to_save."""
        return (
            self.spec.tied and bool(self.config.get("modules_to_save")) and not self.config.get("ensure_weight_tying")
        )

    def read_rows(self, module: str) -> Tensor | None:
        name = self._rows_name(module)
        return self.file.read(name) if name in self.file.shapes else None

    def frozen_table(self, module: str) -> str | None:
        """PEFT may save a whole table beside its adapter, which then takes the place of the base's."""
        is_shared = self.spec.tied and not self.unties_tables
        for table in reversed(self.spec.embeddings) if is_shared else [module]:
            for name in _frozen_names(table):
                if name in self.file.shapes and name != self._rows_name(table):
                    return name
        return None

    def _rows_name(self, module: str) -> str:
        saved = self.config.get("modules_to_save") or ()
        is_whole = any(selects(name, module) for name in saved) or (saved and self.config.get("ensure_weight_tying"))
        return PEFT_PREFIX + module + (".weight" if is_whole else ".token_adapter.trainable_tokens_delta")

    def check(self, shapes: Mapping[str, tuple[int, ...]], spec: ModelSpec, table_rows: int) -> None:
        """The file must hold exactly these adapters: one that is skipped would silently train from scratch."""
        if adapted := [table for table in spec.embeddings if any(f".{table}." in name for name in shapes)]:
            if self.trained_rows():
                raise self._unsupported("modules_to_save" if self.config.get("modules_to_save") else "target_modules")
            if spec.tied and self.config.get("ensure_weight_tying") and spec.embedding in adapted:
                raise self._unsupported("ensure_weight_tying")
        optional: dict[str, tuple[int, ...]] = {}
        for module in spec.embeddings:
            optional |= dict.fromkeys(_frozen_names(module), (table_rows, spec.hidden))
            if rows := self.trained_rows():
                optional[self._rows_name(module)] = (len(rows), spec.hidden)
        found, expected = self.file.shapes, {**optional, **shapes}
        problems = [f"it has the unknown key {name}" for name in found if name not in expected][:1]
        problems += [f"it lacks {name}" for name in shapes if name not in found][:1]
        problems += [
            f"it lacks the rows of {name}" for name in self._tables(spec) if self._rows_name(name) not in found
        ]
        problems += [
            f"{name} is {list(shape)}, not {list(expected[name])}"
            for name, shape in found.items()
            if shape != expected.get(name, shape)
        ][:1]
        if problems:
            raise InputError(
                f"init_adapter: {self.file.path} does not fit this model and its {CONFIG_FILE}: "
                f"{'; '.join(problems)}. Use the base model that it was trained on, or fix the key."
            )

    def _tables(self, spec: ModelSpec) -> list[str]:
        """Those whose rows the config says are stored."""
        saved, indices = self.config.get("modules_to_save"), self.config.get("trainable_token_indices")
        names = saved or (indices if isinstance(indices, dict) else [spec.embedding] * bool(indices))
        tables = [table for table in spec.embeddings if any(selects(name, table) for name in names)]
        return [spec.embedding] if spec.tied and tables else tables

    def _unsupported(self, key: str) -> InputError:
        return InputError(
            f"init_adapter: {self.folder / CONFIG_FILE} has {key} = {str(self.config[key])[:80]}, which is not "
            "supported. Merge that adapter into its base with PEFT's merge_and_unload(), and use the result."
        )


def selects(target: str, *modules: str) -> bool:
    """Whether a name in one of PEFT's lists means any of these modules."""
    return any(f".{module}".endswith(f".{target}") for module in modules)


def _frozen_names(module: str) -> list[str]:
    return [f"{PEFT_PREFIX}{module}{inner}.weight" for inner in (".base_layer", ".token_adapter.base_layer", "")]


def write_adapter(
    folder: Path, tensors: dict[str, Tensor], base: str, lora: Lora, modules: Sequence[str], spec: ModelSpec,
    vocabulary: Vocabulary, metadata: dict[str, str],
) -> None:  # fmt: skip
    """The config has only the keys in use, so that older versions of PEFT read it too."""
    short_names = sorted({module.split(".")[-1] for module in modules})
    # A short name may also mean a module that we do not know, such as one that sees images, or stacked experts.
    all_known = isinstance(spec, BlockSpec) and spec.stack == ModelSpec.stack
    same = all_known and [module for module in spec.modules() if module.split(".")[-1] in short_names] == list(modules)
    tables = [table.split(".")[-1] if all_known else table for table in spec.embeddings]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": lora.r,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.use_rslora,
        "bias": "none",
        "target_modules": short_names if same else list(modules),
    }
    if any(joined.transposed for joined in spec.linears[0].values()):
        config["fan_in_fan_out"] = True
    if vocabulary.all_trained:
        config["modules_to_save"] = tables
        if spec.tied:
            config["ensure_weight_tying"] = True
            tensors = tensors | {vocabulary.rows_name(spec.head): tensors[vocabulary.rows_name(spec.embedding)].clone()}
    elif vocabulary.trained:
        ids = list(vocabulary.trained)
        config["trainable_token_indices"] = ids if spec.tied else dict.fromkeys(tables, ids)
    save_tensors(tensors, folder / WEIGHTS_FILE, **metadata)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
