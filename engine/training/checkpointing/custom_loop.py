"""Checkpoints of a model and its optimizer, for `train` and for custom loops alike."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.config.values import PathLike
from engine.errors import InputError, TrainingError
from engine.hardware.profile import dtype_name
from engine.model.untrained import names_of
from engine.parallel.named_tensors import Piece, fill, gather_named, read_on_first
from engine.parallel.ranks import Ranks
from engine.runs import checkpoints, identity
from engine.runs.checkpoints import Damaged, Retention, Saved
from engine.runs.folder import OPTIMIZER_FILE, find_checkpoint, locked
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.weights.files import TensorFile, save_tensors

log = logging.getLogger(__name__)

_KEPT_BY_DEFAULT = 2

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
            "run": optimizer.run,
            "step": optimizer.steps,
            "dtype": dtype_name(model.dtype),
            "counters": optimizer.counters(),
            "unlearned": model.definition.vocabulary.unlearned,
        }
        weights, moments = pieces or (model.pieces(), optimizer.pieces())
        return cls(model, record, gather_named(ranks, weights), gather_named(ranks, moments))

    def write(self, parent: Path, record: Mapping[str, Any], add_files: Callable[[Path], None] | None = None) -> Saved:
        if broken := next((name for name, values in self.weights.items() if not values.isfinite().all()), None):
            raise TrainingError(
                f"Step {self.record['step']}: {broken} is NaN or infinite, so it is not saved. Lower learning_rate."
            )

        def write_files(folder: Path) -> None:
            self.model.write_adapter(folder, self.weights, run=self.record["run"], step=str(self.record["step"]))
            save_tensors(self.moments, folder / OPTIMIZER_FILE)
            if add_files:
                add_files(folder)

        return checkpoints.write(parent, self.record | dict(record), write_files)

    def equals(self, saved: Saved) -> bool:
        key_in_files = self.model.definition.key_form.key_in_files
        weights = {key_in_files(key): tensor for key, tensor in self.weights.items()}
        for file, tensors in ((WEIGHTS_FILE, weights), (OPTIMIZER_FILE, self.moments)):
            stored = dict(TensorFile(saved.folder / file).tensors())
            if not all(name in stored and torch.equal(stored[name], tensors[name]) for name in tensors):
                return False
        return True


def restore(saved: Saved, model: Model, optimizer: Optimizer) -> None:
    weights_path = saved.folder / WEIGHTS_FILE
    key_form = model.ranks.on_first(lambda: model.definition.key_form_of(weights_path))
    weights: Iterable[tuple[str, Tensor]] = (
        (key_form.key_in_engine(key), tensor) for key, tensor in read_on_first(model.ranks, weights_path)
    )
    moments: Iterable[tuple[str, Tensor]] = read_on_first(model.ranks, saved.folder / OPTIMIZER_FILE)
    vocabulary = model.definition.vocabulary
    if lacking := set(vocabulary.unlearned) - set(saved.record.get("unlearned", ())):
        is_saved = torch.tensor([token not in lacking for token in vocabulary.trained], device="cpu")
        rows = model.decoder.row_names.views(model.decoder.first_rows())
        suffixes = {piece.suffix for piece in optimizer.pieces()}
        zeros = {name + suffix: torch.zeros_like(rows[name]) for name in rows for suffix in suffixes}
        weights = _among_other_rows(weights, rows, is_saved)
        moments = _among_other_rows(moments, zeros, is_saved)
    fill(model.pieces(), weights, str(saved.folder))
    model.refresh_rows()
    optimizer.restore(moments, saved.record["counters"])
    optimizer.run = saved.record["run"]
    model.clear_gradient()


def save_checkpoint(
    folder: PathLike,
    model: Model,
    optimizer: Optimizer,
    *,
    keep: int | Literal["auto"] | None = "auto",
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `folder/checkpoint-N` after N steps, with the JSON values `extra`. Then leave the newest `keep`.

    "auto" leaves two, and all that earlier calls with another `keep` have left.
    """
    if keep not in (None, "auto") and (not isinstance(keep, int) or keep < 1):
        raise InputError(f"keep: got {keep!r}. Give a count of 1 or more, or None to keep all.")
    try:
        extra = json.loads(json.dumps(dict(extra or {})))
    except (TypeError, ValueError) as error:
        raise InputError(f"extra: {error}. Give numbers, text, lists and dicts.") from None
    parent, snapshot = Path(folder).expanduser(), Snapshot.take(model, optimizer, model.ranks)

    def write() -> None:
        with locked(parent):
            newest = _newest_up_to(parent, optimizer)
            retention = Retention.by_default(_KEPT_BY_DEFAULT, newest) if keep == "auto" else Retention(keep)
            record = {"identity": _identity(model, optimizer), "extra": extra, "retention": asdict(retention)}
            if not newest or newest.step < optimizer.steps:
                snapshot.write(parent, record)
            elif snapshot.equals(newest):
                checkpoints.amend(newest, snapshot.record | record)
            else:
                raise InputError(
                    f"{newest.folder} holds this step already, with other values. Checkpoints count the steps of "
                    "engine.Optimizer. With another optimizer, use model.save_adapter and that optimizer's state_dict."
                )
            checkpoints.prune(parent, retention)

    model.ranks.on_first(write)


def load_checkpoint(folder: PathLike, model: Model, optimizer: Optimizer) -> dict[str, Any] | None:
    """Go on from a checkpoint, or from a folder's newest whole one. Returns its `extra`, or None if there is none."""

    def find() -> Saved | None:
        saved, damaged = find_checkpoint(Path(folder).expanduser())
        if saved:
            identity.check_same(saved, "identity", _identity(model, optimizer), "Load the model as it was then.")
            if lacking := sorted(set(saved.record.get("unlearned", ())) - set(model.definition.vocabulary.trained)):
                raise InputError(
                    f"{saved.folder} has trained rows for {names_of(model.definition, lacking)}. "
                    "List those tokens in load's add_tokens."
                )
            for note in checkpoints.tidy(saved.folder.parent, damaged) if damaged else ():
                log.warning("%s", note)
        return saved

    if (saved := model.ranks.on_first(find)) is None:
        return None
    restore(saved, model, optimizer)
    return saved.record.get("extra", {})


def _newest_up_to(parent: Path, optimizer: Optimizer) -> Saved | None:
    """The folder's newest checkpoint, which must lead up to this step. A damaged one of this step is set aside."""
    damaged = []
    if (own := parent / f"checkpoint-{optimizer.steps}").exists():
        try:
            checkpoints.verify(own)
        except Damaged as error:
            damaged.append(error)
    newest = next(map(checkpoints.read_manifest, checkpoints.listed(parent)), None)
    if newest and (newest.record["run"] != optimizer.run or newest.step > optimizer.steps):
        raise InputError(f"{newest.folder} does not lead up to this step. Load it first, or save to another folder.")
    for note in checkpoints.tidy(parent, damaged):
        log.warning("%s", note)
    return _newest_up_to(parent, optimizer) if damaged else newest


def _among_other_rows(
    tensors: Iterable[tuple[str, Tensor]], rows: dict[str, Tensor], is_saved: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """For a model that trains more embedding rows than the checkpoint has. The others keep their values in `rows`."""
    for name, tensor in tensors:
        if name in rows:
            rows[name][is_saved] = tensor
        else:
            yield name, tensor
    yield from rows.items()


def _identity(model: Model, optimizer: Optimizer) -> dict[str, Any]:
    of_run = {"weights": model.fingerprint, "optimizer": optimizer.kind}
    return identity.of_base(model.definition) | identity.of_adapter(model.definition) | of_run
