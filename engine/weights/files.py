"""Files of tensors: finding a model's, reading them, and writing them."""

import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from engine.errors import InputError, first_line
from engine.text import read_json_object

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# How the names of 8-bit floats with a mantissa begin, in safetensors and in torch.
_FP8_TYPES = ("F8_E4", "F8_E5", "torch.float8_e4", "torch.float8_e5")


def weight_files(folder: Path, single: str) -> list[str]:
    """The files of the format whose unsharded file is named `single`: the shards that its index lists, or that file."""
    return sorted({str(file) for file in _read_index(folder, single).values()}) or [single]


def stored_keys(folder: Path) -> list[str] | None:
    """The names of a model's tensors. An index gives them before the weights are downloaded; without one, None."""
    if any((folder / single).exists() for single in WEIGHT_FILES):
        return [key for path in weight_paths(folder) for key in TensorFile(path).shapes]
    for single in WEIGHT_FILES:
        if index := _read_index(folder, single):
            return list(index)
    return None


def weight_paths(folder: Path) -> list[Path]:
    """The files to read. Saving into a folder leaves those of an earlier layout there, so only a whole set counts."""
    incomplete_sets = []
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
        if any(path.exists() for path in listed):
            incomplete_sets.append(listed)
    if not incomplete_sets:
        raise InputError(f"{folder} has no {' or '.join(WEIGHT_FILES)}. Copy or download the model's weights.")
    return incomplete_sets[0]  # reading them gives an error that names the missing file


def _read_index(folder: Path, single: str) -> dict[str, str]:
    """The file of each tensor. Empty if this format has no index."""
    index = folder / f"{single}.index.json"
    if not index.exists():
        return {}
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise InputError(f"{index} has no weight_map. Copy or download the file again.")
    return files


def _are_whole(paths: Iterable[Path]) -> bool:
    try:
        return all(TensorFile(path).shapes for path in paths)
    except InputError:
        return False


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file with the permissions of any new file. safetensors lets only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt", **metadata})
    with suppress(OSError):  # not every file system has permissions
        path.chmod(mode)


class TensorFile:
    """A safetensors or torch file. It is mapped anew for each read, so that pages already read are freed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        with self._as_input_errors():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    self.metadata = file.metadata() or {}
                    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                    self.shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
                    types = {name: each.get_dtype() for name, each in slices.items()}
            else:
                tensors = self._load_pickled()
                self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                types = {name: str(tensor.dtype) for name, tensor in tensors.items()}
        self.in_fp8 = {name for name, dtype in types.items() if dtype.startswith(_FP8_TYPES)}

    def read(self, name: str) -> Tensor:
        with self._as_input_errors():
            if self.path.suffix != ".safetensors":
                return self._load_pickled()[name]
            with safe_open(self.path, "pt") as file:
                return file.get_tensor(name)

    def first_values(self, names: Iterable[str], count: int) -> dict[str, list[float]]:
        # A torch file in the old format cannot be mapped, so it is loaded once for all names.
        with self._as_input_errors():
            read = self.read if self.path.suffix == ".safetensors" else self._load_pickled().__getitem__
        return {name: read(name).flatten()[:count].double().tolist() for name in names}

    def tensors(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """These tensors, or all, with their names. They are mapped, so only the pages that are used are read."""
        names = self.shapes if names is None else names
        with self._as_input_errors():
            if self.path.suffix != ".safetensors":
                loaded = self._load_pickled()
                yield from ((name, loaded[name]) for name in names)
                return
            with safe_open(self.path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in names)

    def _load_pickled(self) -> dict[str, Tensor]:
        loaded = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        return {name: value for name, value in loaded.items() if isinstance(value, Tensor)}

    @contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError:
            raise InputError(
                f"{self.path} is damaged, or holds more than tensors and could run code. Use safetensors weights."
            ) from None
        except (SafetensorError, OSError, RuntimeError, EOFError, AttributeError) as error:
            raise InputError(f"{self.path} cannot be read ({first_line(error)}). Copy or download it again.") from None


def read_tensors(files: Mapping[str, TensorFile], keys: Iterable[str]) -> dict[str, Tensor]:
    """`files` has the file of each key. Each is opened once, since its header may list thousands of experts."""
    by_file: dict[TensorFile, list[str]] = {}
    for key in keys:
        by_file.setdefault(files[key], []).append(key)
    return {key: tensor for file, its_keys in by_file.items() for key, tensor in file.tensors(its_keys)}
