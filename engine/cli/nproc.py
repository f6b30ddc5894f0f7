"""The process that `engine.train` starts when it is given `nproc`. It is the launcher of the ranks."""

import functools
import json
import pickle
import threading
from pathlib import Path
from typing import Any

from engine.cli.rank import import_quickly, run_as_rank, stop_with_launcher
from engine.cli.spawn import run_on_ranks
from engine.errors import InputError


def main(folder: str, parent: int) -> None:
    threading.Thread(target=stop_with_launcher, args=[parent], daemon=True).start()
    run_as_rank(lambda: _launch(Path(folder)), resumable=True)


def _launch(folder: Path) -> None:
    import_quickly("engine.training.loop.spawned_ranks")
    from engine.training.loop.spawned_ranks import JOB_FILE

    with (folder / JOB_FILE).open("rb") as file:
        Path(file.name).unlink()  # it may hold private rows, and a caller that is killed cleans nothing up
        try:
            config, nproc = pickle.load(file)
        except (AttributeError, ImportError) as error:
            raise InputError(
                f"nproc: the rows hold an object that the ranks cannot import ({error}). Remove it."
            ) from None
    run_on_ranks(functools.partial(_train, config, folder), nproc, resumable=True)


def _train(config: Any, folder: Path) -> None:
    import_quickly("engine.training.loop.train")
    from engine.parallel.ranks import join
    from engine.training.loop.spawned_ranks import RESULT_FILE
    from engine.training.loop.train import run

    history = run(config).history
    if join().rank == 0:
        (folder / RESULT_FILE).write_text(json.dumps(history))
