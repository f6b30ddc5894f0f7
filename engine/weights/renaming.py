"""From a checkpoint's keys to its modules' parameters, by transformers' own rules.

Most keys are the parameters' names. Some lack a prefix or have an older name, and experts are stored one by one but
run stacked.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


class Renaming:
    def __init__(self, skeleton: Any, keys: Iterable[str]) -> None:
        self._skeleton, self._expected = skeleton, skeleton.state_dict()
        rules = get_model_conversion_mapping(skeleton)
        renamings, converters = (
            [r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self.keys: dict[str, str] = {}  # for each name that is stored as it is
        self.converted: dict[str, list[tuple[str, str]]] = {}  # for each of the others, its keys and their patterns
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, self._expected)
            if key in self._expected and name not in self._expected:
                name, pattern = key, None
            if pattern is None:
                self.keys[name] = key
                continue
            first, *others = self._converters[pattern].target_patterns
            for made in (name, *(name.replace(first, other) for other in others)):
                self.converted.setdefault(made, []).append((key, pattern))

    def convert(self, name: str, read: Callable[[str], Tensor]) -> Tensor | None:
        """None if the parts do not fit together."""
        parts = self.converted[name]
        converter = copy.deepcopy(self._converters[parts[0][1]])
        first = next(other for other, its_parts in self.converted.items() if its_parts == parts)
        for key, pattern in parts:
            converter.add_tensor(first, key, pattern, functools.partial(read, key))
        try:
            made = converter.convert(first, model=self._skeleton, config=self._skeleton.config)[name]
        except RuntimeError:
            return None
        tensor = made[0] if isinstance(made, list) else made
        return tensor if tensor.shape == self._expected[name].shape else None
