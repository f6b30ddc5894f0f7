"""The process that `engine.train` starts when it is given `nproc`. It is the launcher of the ranks."""

import functools
import json
import pickle
import threading
from pathlib import Path
from typing import Any

from engine.cli.rank import follow, import_quickly, run_as_rank
from engine.cli.spawn import run_on_ranks


def main(folder: str, parent: int) -> None:
    threading.Thread(target=follow, args=[parent], daemon=True).start()
    run_as_rank(lambda: _launch(Path(folder)), resumable=True)


def _launch(folder: Path) -> None:
    import_quickly("engine.training.own_ranks")
    from engine.training.own_ranks import JOB_FILE

    with (folder / JOB_FILE).open("rb") as file:
        config, nproc, card = pickle.load(file)
    run_on_ranks(functools.partial(_train, config, card, folder), nproc, resumable=True)


def _train(config: Any, card: Any, folder: Path) -> None:
    import_quickly("engine.training.loop")
    from engine.training.loop import run
    from engine.training.own_ranks import RESULT_FILE

    history, model = run(config, card)
    if model.ranks.rank == 0:
        (folder / RESULT_FILE).write_text(json.dumps(history))
