"""The base model's weight files, read one tensor at a time, by the names that transformers' modules have."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.kernels.quant import Quantized
from engine.weights.files import TensorFile, read_tensors, weight_paths
from engine.weights.prequantized.keys import QuantizedKeys
from engine.weights.renaming import Renaming
from engine.weights.skeleton import advice_on_missing_weights
from engine.weights.spec import ModelSpec

# A stack is read through mappings of about this many values, since a mapping holds every page that was read.
_MAPPED_VALUES = 1 << 26


class BaseWeights:
    def __init__(self, folder: Path, skeleton: Any) -> None:
        self.folder = folder
        self._skeleton = skeleton
        self.files = {key: file for file in map(TensorFile, weight_paths(folder)) for key in file.shapes}
        self.quantized = QuantizedKeys(folder, self.files)
        of_quantized = {each for key in self.quantized.encodings for each in self.quantized.stored_keys(key)}
        # One for each tensor of the unquantized model.
        self.keys = [*(key for key in self.files if key not in of_quantized), *self.quantized.encodings]
        self.renaming = Renaming(skeleton, self.keys)

    def __contains__(self, name: str) -> bool:
        return name in self.renaming

    def read(self, name: str) -> Tensor:
        """A quantized tensor is dequantized to fp32."""
        keys = self.renaming.keys_of(name)
        tensors = self.read_keys(keys)
        if name in self.renaming.keys:
            return tensors[keys[0]]
        tensor = self.renaming.convert(name, tensors.__getitem__)
        if tensor is None:
            raise self._incomplete(name)
        return tensor

    def read_keys(self, keys: list[str], decoded_dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """As `read`, by the checkpoint's keys."""
        decoded = self.quantized.decode([key for key in keys if key in self.quantized], decoded_dtype)
        return decoded | read_tensors(self.files, [key for key in keys if key not in decoded])

    def parts(self, name: str) -> Iterator[Tensor]:
        """A stack as matrices that lie one above the other. Only a few are in memory at a time."""
        if self.renaming.expert_keys(name):
            for keys in self.batches_of_keys(name):
                tensors = self.read_keys(keys)
                yield from (tensors[key] for key in keys)
        elif name in self.renaming.keys and self.encoding(name) == "none":
            experts, rows, columns = self.shape(name)
            step = max(_MAPPED_VALUES // (rows * columns), 1)
            yield from (self.read(name)[start : start + step].flatten(0, 1) for start in range(0, experts, step))
        else:
            yield self.read(name).flatten(0, 1)

    def quantized_parts(self, name: str) -> Iterator[Quantized]:
        """As `parts`, for a matrix or a stack that is stored quantized. They are not decoded."""
        for keys in self.batches_of_keys(name):
            yield from self.quantized.read(keys)

    def batches_of_keys(self, name: str) -> Iterator[list[str]]:
        """A parameter's keys in the order of their rows, as many at a time as should be mapped together."""
        experts = self.renaming.expert_keys(name)
        keys = [key for its_keys in experts for key in its_keys] if experts else [self.renaming.keys[name]]
        step = max(_MAPPED_VALUES // math.prod(self.shapes_of_keys(keys[:1])[0]), 1)
        return (keys[start : start + step] for start in range(0, len(keys), step))

    def find_embedding(self, spec: ModelSpec, module: str, rows: int) -> str:
        """The name to read for the embedding or the LM head. A tied weight is stored under either name, or both."""
        name = f"{module}.weight"
        if spec.tied or spec.untied_by_adapter:
            name = self._find_tied(f"{spec.embedding}.weight", f"{spec.head}.weight")
        self.check({name: (rows, spec.hidden)})
        return name

    def encoding(self, name: str) -> str:
        """The name of the format in which a parameter is stored."""
        encodings = {self.quantized.encodings.get(key, "none") for key in self.renaming.keys_of(name)} or {"none"}
        if len(encodings) > 1:
            raise InputError(f"{self.folder}: only some parts of {name} are quantized. Use the unquantized model.")
        return encodings.pop()

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor that is stored under one key, after dequantizing it if need be."""
        return self.shapes_of_keys([self.renaming.keys[name]])[0]

    def shapes_of_keys(self, keys: list[str]) -> list[tuple[int, ...]]:
        quantized = [key for key in keys if key in self.quantized]
        decoded = dict(zip(quantized, self.quantized.shapes(quantized), strict=True))
        return [decoded[key] if key in decoded else self.files[key].shapes[key] for key in keys]

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse weights that lack one of these tensors, or have it in another shape."""
        for name, expected in shapes.items():
            if name not in self:
                raise InputError(f"{self.folder}: the weights lack {name}. {self._advice_on_missing(name)}")
            if name in self.renaming.keys:
                self._check_key(name, expected)
            elif (experts := self.renaming.expert_keys(name)) is not None:
                self._check_experts(name, experts, expected)
            # Otherwise `read` checks what the keys are converted to.

    def _advice_on_missing(self, name: str) -> str:
        """Some tools rebuild a layer's experts from linear modules of their own, to quantize them."""
        expected = self._skeleton.state_dict()
        layer = re.match(r".*?\.\d+\.", name)
        for other, key in self.renaming.keys.items():
            if layer and other.startswith(layer[0]) and key in self.quantized and other not in expected:
                return f"They have {key}, which transformers' class for the model does not. Use the original model."
        return advice_on_missing_weights(self._skeleton, self.renaming.keys, len(self.files))

    def _check_key(self, name: str, expected: tuple[int, ...]) -> None:
        found = self.shape(name)
        if found != expected:
            file = self.files.get(self.renaming.keys[name])
            raise InputError(
                f"{file.path if file else self.folder}: {name} is {list(found)}, but config.json implies "
                f"{list(expected)}. Use the config that belongs to these weights."
            )

    def _check_experts(self, name: str, experts: list[list[str]], expected: tuple[int, ...]) -> None:
        shapes = set(self.shapes_of_keys([key for keys in experts for key in keys]))
        stacked = {(len(experts), len(experts[0]) * shape[0], *shape[1:]) for shape in shapes}
        if stacked != {expected}:
            raise self._incomplete(name)

    def _incomplete(self, name: str) -> InputError:
        return InputError(
            f"{self.folder}: the weights do not make up the {name} that config.json implies. "
            "Copy or download the whole model again."
        )

    def _find_tied(self, embedding: str, head: str) -> str:
        if head not in self:
            return embedding
        if embedding not in self:
            return head
        if not torch.equal(self.read(embedding), self.read(head)):
            raise InputError(
                f"{self.folder}: config.json ties {embedding} to {head}, but they differ. "
                "Set tie_word_embeddings to false there."
            )
        return embedding
