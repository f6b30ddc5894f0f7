"""The base model's weight files, read one tensor at a time, by the names that transformers' modules have."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from engine.errors import InputError, first_line
from engine.kernels.quant import NF4_BLOCK, SCALE_BLOCK, Int8, Nf4
from engine.model.renaming import Renaming
from engine.model.spec import ModelSpec
from engine.text import read_json_object

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_NF4_STATE = ".quant_state.bitsandbytes__nf4"


def weight_files(folder: Path, single: str) -> list[str]:
    """The files that hold one format: those that its index lists, or the single one."""
    index = folder / f"{single}.index.json"
    if not index.exists():
        return [single]
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise InputError(f"{index} has no weight_map. Copy or download the file again.")
    return sorted({str(file) for file in files.values()})


def weight_paths(folder: Path) -> list[Path]:
    """Saving into a folder leaves the files of an earlier layout there, so only a whole set counts."""
    begun = []
    for single in WEIGHT_FILES:
        listed = [folder / file for file in weight_files(folder, single)]
        has_single = (folder / single).exists()
        if all(path.exists() for path in listed):
            if has_single and folder / single not in listed and _are_whole([folder / single]):
                if not _are_whole(listed):
                    return [folder / single]
                raise InputError(
                    f"{folder} holds two sets of weights: {single}, and the shards that {single}.index.json lists. "
                    "Remove the one that is out of date."
                )
            return listed
        if has_single:
            return [folder / single]
        begun += [listed] if any(path.exists() for path in listed) else []
    if not begun:
        raise InputError(f"{folder} has no {' or '.join(WEIGHT_FILES)}. Copy or download the model's weights.")
    return begun[0]  # reading them names the one that is missing


def _are_whole(paths: Iterable[Path]) -> bool:
    try:
        return all(TensorFile(path).shapes for path in paths)
    except InputError:
        return False


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt", **metadata})
    with suppress(OSError):  # not every file system has them
        path.chmod(mode)


class TensorFile:
    """A safetensors or torch file. It is mapped anew for each read, so that pages already read are let go."""

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, dict[str, str]()
        with self._named_errors():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    self.metadata = file.metadata() or {}
                    self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            else:
                self.shapes = {name: tuple(tensor.shape) for name, tensor in self._load_pickled().items()}

    def read(self, name: str) -> Tensor:
        with self._named_errors():
            if self.path.suffix != ".safetensors":
                return self._load_pickled()[name]
            with safe_open(self.path, "pt") as file:
                return file.get_tensor(name)

    def first_values(self, names: Iterable[str], count: int) -> dict[str, list[float]]:
        # An old torch file is read whole, so only once.
        with self._named_errors():
            read = self.read if self.path.suffix == ".safetensors" else self._load_pickled().__getitem__
        return {name: read(name).flatten()[:count].double().tolist() for name in names}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Mapped, so that only the pages that are looked at are read."""
        with self._named_errors():
            if self.path.suffix != ".safetensors":
                yield from self._load_pickled().items()
                return
            with safe_open(self.path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in self.shapes)

    def _load_pickled(self) -> dict[str, Tensor]:
        loaded = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        return {name: value for name, value in loaded.items() if isinstance(value, Tensor)}

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError:
            raise InputError(
                f"{self.path} is damaged, or holds more than tensors and could run code. Use safetensors weights."
            ) from None
        except (SafetensorError, OSError, RuntimeError, EOFError, AttributeError) as error:
            raise InputError(f"{self.path} cannot be read ({first_line(error)}). Copy or download it again.") from None


class Checkpoint:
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
