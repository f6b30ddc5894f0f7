"""Checkpoints of a model and its optimizer, for `train` and for custom loops alike."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.config.values import PathLike
from engine.errors import InputError, TrainingError
from engine.hardware.profile import dtype_name
from engine.model.checkpoint import save_tensors
from engine.model.peft_folder import WEIGHTS_FILE
from engine.parallel.pieces import Piece, fill, gather_named, read_on_first
from engine.parallel.ranks import Ranks
from engine.runs import checkpoints, identity
from engine.runs.checkpoints import Saved
from engine.runs.folder import OPTIMIZER_FILE, find_checkpoint, locked
from engine.training.model import Model
from engine.training.optimizer import Optimizer

log = logging.getLogger(__name__)

Pieces = Sequence[list[Piece]]  # of the weights, and of the moments


@dataclass(frozen=True)
class Snapshot:
    """Host copies, so that training can go on while they are written. Only rank 0's has the tensors."""

    model: Model
    record: dict[str, Any]
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]

    @classmethod
    def take(cls, model: Model, optimizer: Optimizer, ranks: Ranks, pieces: Pieces | None = None) -> "Snapshot":
        record = {
            "run": optimizer.run, "step": optimizer.steps, "dtype": dtype_name(model.dtype),
            "counters": optimizer.counters(),
        }  # fmt: skip
        weights, moments = pieces or (model.pieces(), optimizer.pieces())
        return cls(model, record, gather_named(ranks, weights), gather_named(ranks, moments))

    def write(self, parent: Path, record: Mapping[str, Any], add_files: Callable[[Path], None] | None = None) -> Saved:
        if broken := next((name for name, values in self.weights.items() if not values.isfinite().all()), None):
            raise TrainingError(
                f"Step {self.record['step']}: {broken} is NaN or infinite, so it is not saved. Lower learning_rate."
            )

        def write_files(folder: Path) -> None:
            self.model.write_adapter(folder, self.weights)
            save_tensors(self.moments, folder / OPTIMIZER_FILE)
            if add_files:
                add_files(folder)

        return checkpoints.write(parent, self.record | dict(record), write_files)


def restore(saved: Saved, model: Model, optimizer: Optimizer) -> None:
    fill(model.pieces(), read_on_first(model.ranks, saved.folder / WEIGHTS_FILE), str(saved.folder))
    model.refresh_rows()
    optimizer.restore(read_on_first(model.ranks, saved.folder / OPTIMIZER_FILE), saved.record["counters"])
    optimizer.run = saved.record["run"]
    model.clear_gradient()


def save_checkpoint(
    folder: PathLike,
    model: Model,
    optimizer: Optimizer,
    *,
    keep: int | None = 2,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `folder/checkpoint-N` after N steps, with the JSON values `extra`. Then leave the newest `keep`."""
    if keep is not None and (not isinstance(keep, int) or keep < 1):
        raise InputError(f"keep: got {keep!r}. Give a count of 1 or more, or None to keep all.")
    try:
        extra = json.loads(json.dumps(dict(extra or {})))
    except (TypeError, ValueError) as error:
        raise InputError(f"extra: {error}. Give numbers, text, lists and dicts.") from None
    parent, snapshot = Path(folder).expanduser(), Snapshot.take(model, optimizer, model.ranks)

    def write() -> None:
        with locked(parent):
            newest = next(map(checkpoints.read_manifest, checkpoints.listed(parent)), None)
            if newest and (newest.record["run"] != optimizer.run or newest.step > optimizer.steps):
                raise InputError(
                    f"{newest.folder} does not lead up to this step. Load it first, or save to another folder."
                )
            for note in checkpoints.tidy(parent, []):
                log.warning("%s", note)
            if not newest or newest.step < optimizer.steps:
                snapshot.write(parent, {"identity": _identity(model, optimizer), "extra": extra})
            checkpoints.prune(parent, keep)

    model.ranks.on_first(write)


def load_checkpoint(folder: PathLike, model: Model, optimizer: Optimizer) -> dict[str, Any] | None:
    """Go on from a checkpoint, or from a folder's newest whole one. Returns its `extra`, or None if there is none."""

    def find() -> Saved | None:
        saved, damaged = find_checkpoint(Path(folder).expanduser())
        if saved:
            identity.check_same(saved, "identity", _identity(model, optimizer), "Load the model as it was then.")
            for note in checkpoints.tidy(saved.folder.parent, damaged) if damaged else ():
                log.warning("%s", note)
        return saved

    if (saved := model.ranks.on_first(find)) is None:
        return None
    restore(saved, model, optimizer)
    return saved.record.get("extra", {})


def _identity(model: Model, optimizer: Optimizer) -> dict[str, Any]:
    return identity.of_base(model.blueprint) | identity.of_adapter(model.blueprint) | {"optimizer": optimizer.kind}
