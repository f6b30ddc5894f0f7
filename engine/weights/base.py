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
from engine.weights.spec import ModelSpec

_NF4_STATE = ".quant_state.bitsandbytes__nf4"


class BaseWeights:
    def __init__(self, folder: Path, skeleton: Any) -> None:
        self.folder = folder
        self.files = {key: file for file in map(TensorFile, weight_paths(folder)) for key in file.shapes}
        self.renaming = Renaming(skeleton, self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.renaming.keys or name in self.renaming.converted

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

    def table_key(self, spec: ModelSpec, module: str, rows: int) -> str:
        """A tied table is saved under either name, or under both."""
        is_tied = spec.tied or spec.untied_by_adapter
        key = f"{spec.embedding if is_tied else module}.weight"
        other = f"{spec.head}.weight"
        if is_tied and other in self and key not in self:
            key = other
        elif is_tied and other in self and not torch.equal(self.read(key), self.read(other)):
            raise InputError(
                f"{self.folder}: config.json ties {key} to {other}, but they differ. "
                "Set tie_word_embeddings to false there."
            )
        self.check({key: (rows, spec.hidden)})
        return key

    def encoding(self, name: str) -> str:
        """As a value of the key `quantize`."""
        return "nf4" if name + _NF4_STATE in self else "int8" if _int8_peaks(name) in self else "none"

    def is_double_quantized(self, name: str) -> bool:
        return name + ".nested_absmax" in self

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            if name not in self:
                raise InputError(f"{self.folder}: the weights lack {name}. Copy or download the whole model again.")
            if (key := self.renaming.keys.get(name)) is None:
                continue  # it is checked once it has been put together
            found = self._nf4_shape(name) if self.encoding(name) == "nf4" else self.files[key].shapes[key]
            if found != shape:
                raise InputError(
                    f"{self.files[key].path}: {name} is {list(found)}, but config.json implies {list(shape)}. "
                    "Use the config that belongs to these weights."
                )

    def read_quantized(self, name: str) -> Nf4 | Int8:
        if self.encoding(name) == "int8":
            return Int8(self.read(name), self.read(_int8_peaks(name)))
        packed = self.read(name).flatten().view(torch.uint8)
        weight = Nf4(packed, self.read(name + ".quant_map"), self.read(name + ".absmax"))
        if not self.is_double_quantized(name):
            return weight
        return weight._replace(
            scale_code=self.read(name + ".nested_quant_map"),
            scale_scales=self.read(name + ".nested_absmax"),
            offset=torch.tensor([self._nf4_state(name)["nested_offset"]]),
        )

    def _read_key(self, key: str) -> Tensor:
        return self.files[key].read(key)

    def _nf4_state(self, name: str) -> dict:
        return json.loads(self.read(name + _NF4_STATE).numpy().tobytes())

    def _nf4_shape(self, name: str) -> tuple[int, ...]:
        state = self._nf4_state(name)
        if (state["blocksize"], state.get("nested_blocksize", SCALE_BLOCK)) != (NF4_BLOCK, SCALE_BLOCK):
            raise InputError(f"{self.folder}: {name} is not in blocks of {NF4_BLOCK}. Use the unquantized model.")
        return tuple(state["shape"])


def _int8_peaks(name: str) -> str:
    return name.removesuffix("weight") + "SCB"
