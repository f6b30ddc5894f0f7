"""From a checkpoint's keys to the names of its modules' parameters, by transformers' own conversion rules.

Most keys are the parameters' names. Some lack a prefix or have an older name, and experts are stored one by one but
run stacked.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


class SourceKey(NamedTuple):
    """One of the checkpoint's keys that a converted parameter is made from."""

    key: str
    pattern: str  # the converter's source pattern that matches the key


class Renaming:
    def __init__(self, skeleton: Any, keys: Iterable[str]) -> None:
        self._skeleton = skeleton
        self._expected = skeleton.state_dict()
        rules = get_model_conversion_mapping(skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}

        # By parameter name: the key of each that is stored as it is, and the keys that each of the others is made from.
        self.keys: dict[str, str] = {}
        self.converted: dict[str, list[SourceKey]] = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, self._expected)
            if key in self._expected and name not in self._expected:
                self.keys[key] = key
            elif pattern is None:
                self.keys[name] = key
            else:
                # A converter that splits a tensor has several targets, and `name` has the first of them.
                first, *others = self._converters[pattern].target_patterns
                for target in (name, *(name.replace(first, other) for other in others)):
                    self.converted.setdefault(target, []).append(SourceKey(key, pattern))

    def __contains__(self, name: str) -> bool:
        return name in self.keys or name in self.converted

    def keys_of(self, name: str) -> list[str]:
        """The checkpoint's keys that a parameter is stored under."""
        return [self.keys[name]] if name in self.keys else [source.key for source in self.converted.get(name, ())]

    def expert_keys(self, name: str) -> list[list[str]] | None:
        """If a stack is stored an expert at a time: each expert's keys, whose matrices lie one above the other.

        The list is empty if some experts have only a part of their keys.
        """
        if name in self.keys or name not in self.converted:
            return None
        sources = self.converted[name]
        converter = self._converters[sources[0].pattern]
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        patterns = converter.source_patterns
        stacking = [(MergeModulelist, 0)] if len(patterns) == 1 else [(MergeModulelist, 0), (Concatenate, 1)]
        if steps != stacking or len(converter.target_patterns) > 1:
            return None
        by_pattern = [[source.key for source in sources if source.pattern == pattern] for pattern in patterns]
        if len(set(map(len, by_pattern))) > 1:
            return []
        return [list(keys) for keys in zip(*by_pattern, strict=True)]

    def convert(self, name: str, read: Callable[[str], Tensor]) -> Tensor | None:
        """Make a converted parameter from its keys. None if they do not give a tensor of its shape."""
        sources = self.converted[name]
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        first_target = next(target for target, its_sources in self.converted.items() if its_sources == sources)
        for key, pattern in sources:
            converter.add_tensor(first_target, key, pattern, functools.partial(read, key))
        try:
            result = converter.convert(first_target, model=self._skeleton, config=self._skeleton.config)[name]
        except RuntimeError:
            return None
        tensor = result[0] if isinstance(result, list) else result
        return tensor if tensor.shape == self._expected[name].shape else None
