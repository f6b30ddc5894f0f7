"""The forms that an adapter's keys take for one and the same text model.

A key holds its module's path, and that depends on the class which the adapter was trained on: `model.layers.0` in the
text model's own class is `model.language_model.layers.0` in a multimodal wrapper. Given keys of another form, PEFT
loads nothing and only warns. The engine always uses its skeleton's names, and translates when it reads or writes keys.

PEFT's key for an adapter on stacked experts does not name the parameter. PEFT wraps the experts' module once for each
adapted parameter, and the key has a `base_layer` for each wrapper outside its own. The engine's key has the name.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

from engine.adapters.lora import PEFT_PREFIX
from engine.weights import multimodal
from engine.weights.skeleton import build_with_class, module_name
from engine.weights.spec import ModelSpec


class TextPaths(NamedTuple):
    """Where one class keeps the text model."""

    decoder: str  # the prefix of the embedding and the layers, with its last dot
    head: str


_TEXT_CLASS = TextPaths("model.", "lm_head")
_USUAL_WRAPPER = TextPaths("model.language_model.", "lm_head")
_OLD_WRAPPER = TextPaths("language_model.model.", "language_model.lm_head")  # before transformers 4.52


@dataclass(frozen=True)
class KeyForm:
    auto_class: str  # the class of transformers that loads the base for this adapter
    in_engine: TextPaths
    in_files: TextPaths
    in_auto_class: TextPaths
    wrappers: Mapping[str, str] = field(default_factory=dict)  # the path of PEFT's wrapper, for each adapted stack

    @classmethod
    def default(cls, config: Any, spec: ModelSpec) -> "KeyForm":
        """The skeleton's own names."""
        pairs = zip(spec.embedding.split(".")[:-1], spec.stack.split("."), strict=False)
        decoder = "".join(f"{part}." for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        paths = TextPaths(decoder, spec.head)
        return cls(multimodal.default_class_name(config.model_type), paths, paths, paths)

    @classmethod
    def of_keys(cls, config: Any, spec: ModelSpec, keys: Collection[str]) -> "KeyForm":
        """The form that explains the most of an adapter's keys."""
        default = cls.default(config, spec)
        if not default.foreign_keys(spec, keys):
            return default
        return min(cls.every(config, spec), key=lambda form: len(form.foreign_keys(spec, keys)))

    @classmethod
    def every(cls, config: Any, spec: ModelSpec) -> list["KeyForm"]:
        """The default comes first."""
        default = cls.default(config, spec)
        return [default, *_other_forms(default, config, spec)]

    def for_targets(self, spec: ModelSpec, targets: Collection[str]) -> "KeyForm":
        """A copy for an adapter on these targets. A module's last parameter gets the outermost wrapper."""
        wrappers: dict[str, str] = {}
        for stack in reversed(spec.all_stacks):
            if stack in targets:
                path = stack.rpartition(".")[0]
                while path in wrappers.values():
                    path += ".base_layer"
                wrappers[stack] = path
        return replace(self, wrappers=wrappers)

    def name_in_files(self, module: str) -> str:
        return _move(module, self.in_engine, self.in_files)

    def name_in_auto_class(self, module: str) -> str:
        return _move(module, self.in_engine, self.in_auto_class)

    def key_in_files(self, key: str) -> str:
        name = _with_path(key.removeprefix(PEFT_PREFIX), self.wrappers)
        return PEFT_PREFIX + _move(name, self.in_engine, self.in_files)

    def key_in_engine(self, key: str) -> str:
        name = _move(key.removeprefix(PEFT_PREFIX), self.in_files, self.in_engine)
        return PEFT_PREFIX + _with_path(name, {wrapper: stack for stack, wrapper in self.wrappers.items()})

    def foreign_keys(self, spec: ModelSpec, keys: Collection[str]) -> list[str]:
        """Those of a file's keys that are not of the text model's layers or its other modules."""
        modules = (spec.stack, *spec.modules_beside_layers, *spec.embeddings)
        prefixes = tuple(f"{PEFT_PREFIX}{self.name_in_files(module)}." for module in modules)
        return [key for key in keys if not key.startswith(prefixes)]

    @property
    def is_of_old_transformers(self) -> bool:
        """PEFT renames such keys by itself when it loads them, but not the names in target_modules."""
        return self.in_files == _OLD_WRAPPER and self.in_auto_class != _OLD_WRAPPER

    def key_mapping(self) -> dict[str, str]:
        """The `key_mapping` that PEFT needs to load the files onto `auto_class`. The decoder's entry is the first."""
        return {
            f"^{re.escape(in_files)}": in_auto_class
            for in_files, in_auto_class in zip(self.in_files, self.in_auto_class, strict=True)
            if in_files != in_auto_class
        }


def _other_forms(default: KeyForm, config: Any, spec: ModelSpec) -> Iterator[KeyForm]:
    in_engine = default.in_engine
    wrapper_class = multimodal.wrapper_class_name(config.model_type)
    if wrapper_class and wrapper_class != default.auto_class:
        wrapper = build_with_class(wrapper_class, config)
        embedding = module_name(wrapper, wrapper.get_input_embeddings())
        decoder = embedding.removesuffix(spec.embedding.removeprefix(in_engine.decoder))
        in_wrapper = TextPaths(decoder, module_name(wrapper, wrapper.get_output_embeddings()))
        yield KeyForm(wrapper_class, in_engine, in_wrapper, in_wrapper)
    # No class loads this base under these names, so PEFT needs a key_mapping for them.
    for in_files in (_TEXT_CLASS, _USUAL_WRAPPER, _OLD_WRAPPER):
        yield KeyForm(default.auto_class, in_engine, in_files, in_engine)


def _with_path(name: str, new_paths: Mapping[str, str]) -> str:
    """The name of an A or a B, with its target's path replaced if that is listed."""
    path, separator, matrix = name.partition(".lora_")
    return new_paths.get(path, path) + separator + matrix


def _move(name: str, source: TextPaths, target: TextPaths) -> str:
    """The name of a module or of one of its tensors, as another class has it."""
    if f"{name}.".startswith(f"{source.head}."):
        return target.head + name.removeprefix(source.head)
    if name.startswith(source.decoder):
        return target.decoder + name.removeprefix(source.decoder)
    return name
