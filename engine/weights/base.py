"""The base model's weight files, read one tensor at a time, by the names that transformers' modules have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.kernels.quant import NF4_BLOCK, SCALE_BLOCK, Int8, Nf4
from engine.weights.files import TensorFile, weight_paths
from engine.weights.renaming import Renaming
from engine.weights.skeleton import advice_on_missing_weights
from engine.weights.spec import ModelSpec

# bitsandbytes stores an NF4 weight's shape and block sizes as JSON, in a tensor with this suffix.
_NF4_STATE = ".quant_state.bitsandbytes__nf4"


class BaseWeights:
    def __init__(self, folder: Path, skeleton: Any) -> None:
        self.folder = folder
        self._skeleton = skeleton
        self.files = {key: file for file in map(TensorFile, weight_paths(folder)) for key in file.shapes}
        self.renaming = Renaming(skeleton, self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.renaming

    def read(self, name: str) -> Tensor:
        if name in self.renaming.keys:
            return self._read_key(self.renaming.keys[name])
        tensor = self.renaming.convert(name, self._read_key)
        if tensor is None:
            raise InputError(
                f"{self.folder}: the weights do not make up the {name} that config.json implies. "
                "Copy or download the whole model again."
            )
        return tensor

    def find_embedding(self, spec: ModelSpec, module: str, rows: int) -> str:
        """The name to read for the embedding or the LM head. A tied weight is stored under either name, or both."""
        name = f"{module}.weight"
        if spec.tied or spec.untied_by_adapter:
            name = self._find_tied(f"{spec.embedding}.weight", f"{spec.head}.weight")
        self.check({name: (rows, spec.hidden)})
        return name

    def encoding(self, name: str) -> str:
        """How a matrix is stored, as a value of the config key `quantize`."""
        if name + _NF4_STATE in self:
            return "nf4"
        return "int8" if _int8_scales_name(name) in self else "none"

    def is_double_quantized(self, name: str) -> bool:
        return name + ".nested_absmax" in self

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor that is stored under one key. For a quantized matrix, the shape that it has when decoded."""
        if self.encoding(name) != "nf4":
            key = self.renaming.keys[name]
            return self.files[key].shapes[key]
        state = self._nf4_state(name)
        if state["blocksize"] != NF4_BLOCK or state.get("nested_blocksize", SCALE_BLOCK) != SCALE_BLOCK:
            raise InputError(f"{self.folder}: {name} is not in blocks of {NF4_BLOCK}. Use the unquantized model.")
        return tuple(state["shape"])

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse weights that lack one of these tensors, or have it in another shape."""
        for name, expected in shapes.items():
            if name not in self:
                advice = advice_on_missing_weights(self._skeleton, self.renaming.keys, len(self.files))
                raise InputError(f"{self.folder}: the weights lack {name}. {advice}")
            if name not in self.renaming.keys:
                continue  # it is made from several keys, and `read` checks the result
            found = self.shape(name)
            if found != expected:
                path = self.files[self.renaming.keys[name]].path
                raise InputError(
                    f"{path}: {name} is {list(found)}, but config.json implies {list(expected)}. "
                    "Use the config that belongs to these weights."
                )

    def read_quantized(self, name: str) -> Nf4 | Int8:
        if self.encoding(name) == "int8":
            return Int8(self.read(name), self.read(_int8_scales_name(name)))
        packed = self.read(name).flatten().view(torch.uint8)
        weight = Nf4(packed, self.read(name + ".quant_map"), self.read(name + ".absmax"))
        if not self.is_double_quantized(name):
            return weight
        return weight._replace(
            scale_code=self.read(name + ".nested_quant_map"),
            scale_scales=self.read(name + ".nested_absmax"),
            offset=torch.tensor([self._nf4_state(name)["nested_offset"]]),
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

    def _read_key(self, key: str) -> Tensor:
        return self.files[key].read(key)

    def _nf4_state(self, name: str) -> dict:
        return json.loads(self.read(name + _NF4_STATE).numpy().tobytes())


def _int8_scales_name(name: str) -> str:
    """bitsandbytes stores the largest magnitude of each row beside an int8 weight."""
    return name.removesuffix("weight") + "SCB"
