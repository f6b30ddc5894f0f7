"""`engine.save_checkpoint` and `engine.load_checkpoint`, for users' own training loops."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.config.values import PathLike
from engine.errors import InputError
from engine.model.untrained import names_of
from engine.runs import checkpoints, identity
from engine.runs.checkpoints import Damaged, Retention, Saved
from engine.runs.folder import find_checkpoint, locked
from engine.training.checkpointing.snapshot import Snapshot, restore
from engine.training.model import Model
from engine.training.optimizer import Optimizer

log = logging.getLogger(__name__)

_KEPT_BY_DEFAULT = 2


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
    parent = Path(folder).expanduser()
    snapshot = Snapshot.take(model, optimizer, model.ranks)

    def write() -> None:
        with locked(parent):
            newest = _newest_of_this_run(parent, optimizer)
            retention = Retention.by_default(_KEPT_BY_DEFAULT, newest) if keep == "auto" else Retention(keep)
            record = {"identity": _identity(model, optimizer), "extra": extra, "retention": asdict(retention)}
            if not newest or newest.step < optimizer.steps:
                snapshot.write(parent, record)
            elif snapshot.has_same_tensors(newest):
                checkpoints.amend(newest, snapshot.record | record)
            else:
                raise InputError(
                    f"{newest.folder} holds this step already, with other values. Checkpoints count the steps of "
                    "engine.Optimizer. With another optimizer, use model.save_adapter and that optimizer's state_dict."
                )
            checkpoints.prune(parent, retention)

    model.ranks.on_first(write)


def load_checkpoint(folder: PathLike, model: Model, optimizer: Optimizer) -> dict[str, Any] | None:
    """Resume from a checkpoint, or a folder's newest complete one. Returns its `extra`, or None if there is none."""
    saved = model.ranks.on_first(lambda: _find_matching(Path(folder).expanduser(), model, optimizer))
    if saved is None:
        return None
    restore(saved, model, optimizer)
    return saved.record.get("extra", {})


def _find_matching(folder: Path, model: Model, optimizer: Optimizer) -> Saved | None:
    """It raises InputError if the checkpoint is of another model. Otherwise it sets newer, damaged ones aside."""
    saved, damaged = find_checkpoint(folder)
    if saved is None:
        return None
    identity.check_same(saved, "identity", _identity(model, optimizer), "Load the model as it was then.")
    frozen_here = sorted(set(saved.record.get("unlearned", ())) - set(model.definition.vocabulary.trained))
    if frozen_here:
        raise InputError(
            f"{saved.folder} has trained rows for {names_of(model.definition, frozen_here)}. "
            "List those tokens in load's add_tokens."
        )
    definition = model.definition
    as_trained = definition.with_fp8_of(saved.folder / WEIGHTS_FILE)
    if definition.quantize == "fp8" and as_trained.fp8_min_size != definition.fp8_min_size:
        log.info("The checkpoint was trained with small matrices in FP8 too. They now stay in 16 bits.")
    if damaged:
        _tidy(saved.folder.parent, damaged)
    return saved


def _newest_of_this_run(parent: Path, optimizer: Optimizer) -> Saved | None:
    """The folder's newest checkpoint, which must lead up to this step. A damaged one of this step is set aside."""
    damaged = []
    of_this_step = parent / f"checkpoint-{optimizer.steps}"
    if of_this_step.exists():
        try:
            checkpoints.verify(of_this_step)
        except Damaged as error:
            damaged.append(error)
    newest = next(map(checkpoints.read_manifest, checkpoints.listed(parent)), None)
    if newest and (newest.record["run"] != optimizer.run_id or newest.step > optimizer.steps):
        raise InputError(f"{newest.folder} does not lead up to this step. Load it first, or save to another folder.")
    _tidy(parent, damaged)
    return _newest_of_this_run(parent, optimizer) if damaged else newest


def _tidy(parent: Path, damaged: list[Damaged]) -> None:
    for note in checkpoints.tidy(parent, damaged):
        log.warning("%s", note)


def _identity(model: Model, optimizer: Optimizer) -> dict[str, Any]:
    """What must be the same for a checkpoint to be loaded."""
    of_run = {"weights": model.fingerprint, "optimizer": optimizer.kind}
    return identity.of_base(model.definition) | identity.of_adapter(model.definition) | of_run
