"""Copying a model's and its optimizer's state into a checkpoint, and back into any parallel layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.errors import Diverged
from engine.hardware.profile import dtype_name
from engine.parallel.named_tensors import LocalSlice, broadcast_file, bytes_to_send, copy_to_host, gather_named
from engine.parallel.ranks import Ranks
from engine.runs import checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.folder import OPTIMIZER_FILE
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.weights.files import TensorFile, save_tensors


class LocalState(NamedTuple):
    """This rank's part of a checkpoint's tensors."""

    weights: list[LocalSlice]
    moments: list[LocalSlice]

    @classmethod
    def of(cls, model: Model, optimizer: Optimizer) -> "LocalState":
        return cls(model.trainable.local_slices(), optimizer.local_slices())

    @property
    def copied_bytes(self) -> int:
        """By `on_host`."""
        return bytes_to_send([*self.weights, *self.moments])

    def on_host(self) -> "LocalState":
        return LocalState(copy_to_host(self.weights), copy_to_host(self.moments))


@dataclass(frozen=True)
class Snapshot:
    """Host copies, so that training can continue while they are written. Only rank 0's has the tensors."""

    model: Model
    record: dict[str, Any]  # for checkpoint.json
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]

    @classmethod
    def take(cls, model: Model, optimizer: Optimizer, ranks: Ranks, local: LocalState | None = None) -> "Snapshot":
        """Every rank calls it. `local` is a copy of this step's state, if one has been made already."""
        record = {
            "run": optimizer.run_id,
            "step": optimizer.steps,
            "dtype": dtype_name(model.dtype),
            "counters": optimizer.counters(),
            "unlearned": model.definition.vocabulary.unlearned,
        }
        local = local or LocalState.of(model, optimizer)
        return cls(model, record, gather_named(ranks, local.weights), gather_named(ranks, local.moments))

    def write(self, parent: Path, record: Mapping[str, Any], add_files: Callable[[Path], None] | None = None) -> Saved:
        """Write a checkpoint in `parent`. The caller adds its own `record` and files."""
        step = self.record["step"]
        for name, values in self.weights.items():
            if not values.isfinite().all():
                raise Diverged(f"Step {step}: {name} is NaN or infinite, so it is not saved. Lower learning_rate.")

        def write_files(folder: Path) -> None:
            self.model.write_adapter_files(folder, self.weights, run=self.record["run"], step=str(step))
            save_tensors(self.moments, folder / OPTIMIZER_FILE)
            if add_files:
                add_files(folder)

        return checkpoints.write(parent, self.record | dict(record), write_files)

    def has_same_tensors(self, saved: Saved) -> bool:
        key_in_files = self.model.definition.key_form.key_in_files
        weights = {key_in_files(key): tensor for key, tensor in self.weights.items()}
        for file, tensors in ((WEIGHTS_FILE, weights), (OPTIMIZER_FILE, self.moments)):
            stored = TensorFile(saved.folder / file)
            if not all(name in stored.shapes and torch.equal(stored.read(name), tensors[name]) for name in tensors):
                return False
        return True


def restore(saved: Saved, model: Model, optimizer: Optimizer) -> None:
    """Every rank calls it. Only rank 0 needs to see the checkpoint's files."""
    weights = _read_weights(saved.folder / WEIGHTS_FILE, model)
    moments = broadcast_file(model.ranks, saved.folder / OPTIMIZER_FILE)
    vocabulary = model.definition.vocabulary
    unsaved_tokens = set(vocabulary.unlearned) - set(saved.record.get("unlearned", ()))
    if unsaved_tokens:
        # The model trains embedding rows that the checkpoint lacks. Those start as in a new run.
        is_saved = torch.tensor([token not in unsaved_tokens for token in vocabulary.trained], device="cpu")
        first_rows = model.decoder.row_names.views(model.decoder.first_rows())
        suffixes = {each.suffix for each in optimizer.local_slices()}
        first_moments = {
            name + suffix: torch.zeros_like(rows) for name, rows in first_rows.items() for suffix in suffixes
        }
        weights = _with_unsaved_rows(weights, first_rows, is_saved)
        moments = _with_unsaved_rows(moments, first_moments, is_saved)
    model.trainable.restore_weights(weights, str(saved.folder))
    optimizer.restore(moments, saved.record["counters"], saved.record["run"])


def load_weights(folder: Path, model: Model) -> None:
    """Give the model the adapter that its run has written to `folder`. Every rank calls it."""
    model.trainable.restore_weights(_read_weights(folder / WEIGHTS_FILE, model), str(folder))


def _read_weights(path: Path, model: Model) -> Iterator[tuple[str, Tensor]]:
    """The tensors under the engine's own keys, whichever form the file's keys have."""
    key_form = model.ranks.on_first(lambda: model.definition.key_form_of(path))
    for key, tensor in broadcast_file(model.ranks, path):
        yield key_form.key_in_engine(key), tensor


def _with_unsaved_rows(
    saved_tensors: Iterable[tuple[str, Tensor]], all_rows: dict[str, Tensor], is_saved: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The saved tensors, with those of embedding rows copied into their places in the larger ones of `all_rows`."""
    for name, tensor in saved_tensors:
        if name in all_rows:
            all_rows[name][is_saved] = tensor
        else:
            yield name, tensor
    yield from all_rows.items()
