"""The adapter at a folder's top level: replacing it atomically, and telling whether a checkpoint supersedes it."""

import filecmp
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from engine.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from engine.config.schema import ModelSettings
from engine.errors import InputError, TrainingError, first_line
from engine.runs import checkpoints
from engine.runs.checkpoints import MANIFEST, Damaged, Saved
from engine.runs.folder import METRICS_FILE, OPTIMIZER_FILE, REFERENCE_FILE
from engine.text import read_json_object
from engine.weights.files import TensorFile

log = logging.getLogger(__name__)

_STAGING = ".partial-adapter"
# An old adapter's files. If one stayed beside a new adapter, it would be loaded with it.
ADAPTER_FILES = (
    WEIGHTS_FILE,
    "adapter_model.bin",
    CONFIG_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)


def save(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` puts an adapter's files into the folder that it is given."""
    if _holds_model(folder):
        raise InputError(f"{folder} holds a model, whose tokenizer the adapter's would replace. Choose another folder.")
    if os.path.exists(folder / MANIFEST):
        raise InputError(f"{folder} is a checkpoint, which would be damaged. Choose another folder.")
    try:
        _replace(folder, write)
    except Exception as error:
        if not checkpoints.is_write_error(error):
            raise
        raise InputError(
            f"{folder}: the adapter cannot be written ({first_line(error)}). Choose another folder."
        ) from None


def publish(folder: Path, last: Saved) -> int:
    """Copy the result of a run that ends with this checkpoint to the top level of `folder`. Returns its step."""
    result = _result_of(last)
    if result is None and last.best_step is not None and _step_at_top(folder, last) == last.best_step:
        return last.best_step  # its checkpoint is gone, so this is the only copy
    result = result or last
    _copy_to_top(folder, result)
    return result.step


def _copy_to_top(folder: Path, saved: Saved) -> None:
    names = saved.record["files"].keys() - {OPTIMIZER_FILE, REFERENCE_FILE, METRICS_FILE}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{saved.folder / MANIFEST} lists {name}, which is outside it. Use another checkpoint.")

    def copy(staging: Path) -> None:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(saved.folder / name, staging / name)

    try:
        same, _, _ = filecmp.cmpfiles(saved.folder, folder, names, shallow=False)
        if len(same) < len(names):
            _replace(folder, copy)
    except OSError as error:
        raise TrainingError(
            f"{folder} cannot be written ({error.strerror}). The complete adapter is in {saved.folder}."
        ) from None


def newest(folder: Path) -> Path:
    """The folder with a run's result so far: its newest adapter, or under keep_best its best one.

    Only a finished run copies its adapter to the top level. After a stop, it is in a checkpoint.
    """
    for candidate in checkpoints.listed(folder):
        with suppress(Damaged):
            last = checkpoints.read_manifest(candidate)
            if not _is_ahead(last, folder / WEIGHTS_FILE) or _step_at_top(folder, last) == _wanted_step(last):
                break
            result = _result_of(last) or last
            checkpoints.verify(result.folder)
            which = "best adapter so far" if _keeps_best(last) and result.step == last.best_step else "newest adapter"
            log.warning("The run in %s has not finished, so its %s is used: %s.", folder, which, result.folder.name)
            return result.folder
    return folder


def with_newest(settings: ModelSettings) -> ModelSettings:
    """The settings, with `init_adapter` pointing at the newest adapter in the folder that it names."""
    if not settings.init_adapter:
        return settings
    return settings.model_copy(update={"init_adapter": str(newest(Path(settings.init_adapter).expanduser()))})


def _keeps_best(last: Saved) -> bool:
    return last.record.get("config", {}).get("keep_best", False)


def _wanted_step(last: Saved) -> int:
    """The step that is the result, if the run ends with this checkpoint."""
    return last.best_step if _keeps_best(last) and last.best_step is not None else last.step


def _result_of(last: Saved) -> Saved | None:
    """None if the best step is wanted, but its checkpoint is missing or damaged."""
    return checkpoints.of_same_run(last, _wanted_step(last))


def _step_at_top(folder: Path, saved: Saved) -> int | None:
    """The step of the adapter at the top level, if it records one and is of this checkpoint's run."""
    if not (folder / WEIGHTS_FILE).exists():
        return None
    metadata = TensorFile(folder / WEIGHTS_FILE).metadata
    return int(metadata["step"]) if metadata.get("run") == saved.record["run"] else None


def _holds_model(folder: Path) -> bool:
    """A config.json alone does not show that, since a user's program may keep one of its own there."""
    with suppress(InputError):
        return "model_type" in read_json_object(folder / "config.json")
    return False


def _is_ahead(saved: Saved, top: Path) -> bool:
    """Whether the checkpoint is newer than the weights file `top`. One that a user's program saved always wins."""
    if not top.exists():
        return True
    metadata = TensorFile(top).metadata
    if "weights" in metadata:
        return metadata.get("run") == saved.record["run"] and int(metadata["step"]) < saved.step
    # Older files do not record their step. But a run that was stopped has the same metrics as its checkpoint.
    own = saved.folder / WEIGHTS_FILE
    if METRICS_FILE not in saved.record["files"] or not own.exists() or filecmp.cmp(own, top, shallow=False):
        return False
    has_stopped_there = filecmp.cmpfiles(saved.folder, top.parent, [METRICS_FILE], shallow=False)[0]
    return bool(has_stopped_there) or own.stat().st_mtime >= top.stat().st_mtime


def _replace(folder: Path, write: Callable[[Path], None]) -> None:
    """The old weights leave first and the new ones come last, so a mix of both adapters can never be loaded."""
    new = folder / _STAGING / "new"
    old = folder / _STAGING / "old"
    shutil.rmtree(folder / _STAGING, ignore_errors=True)
    try:
        new.mkdir(parents=True)
        old.mkdir()
        write(new)
        for path in new.rglob("*"):
            checkpoints.flush(path)
        coming = sorted(os.listdir(new), key=lambda name: name == WEIGHTS_FILE)
        stale = ADAPTER_FILES if os.path.exists(folder / CONFIG_FILE) else ()
        leaving = [name for name in dict.fromkeys([*stale, *reversed(coming)]) if os.path.lexists(folder / name)]
        _move_all([(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in coming])
        checkpoints.flush(folder)
    finally:
        shutil.rmtree(folder / _STAGING, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """If one move fails, the earlier ones are undone."""
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
