"""Starting one rank for each GPU, when no launcher has."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.cli.rank import import_quickly, run_as_rank
from engine.errors import InputError, Stopped, TrainingError
from engine.parallel.launch.launchers import find_launch
from engine.signals import listening

_START_METHOD = "spawn"
_SECONDS_TO_EXIT = 2  # for the other ranks, once one has failed


def rank_count(nproc: int | None) -> int:
    import_quickly("torch")
    import torch

    gpus = torch.cuda.device_count()
    if nproc and 0 < gpus < nproc:
        raise InputError(f"nproc is {nproc}, but only {gpus} GPUs are visible. Lower it.")
    return nproc or max(gpus, 1)


def run_on_ranks(work: Callable[[], object], nproc: int | None, resumable: bool = False) -> None:
    """`work` must be picklable."""
    launch = find_launch()
    if launch and nproc not in (None, launch.size):
        raise InputError(f"--nproc {nproc}, but the launcher has started {launch.size} ranks. Leave --nproc out.")
    count = 1 if launch else rank_count(nproc)
    if count == 1:
        work()
        return

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = (work, resumable, count, port, os.getpid())
    # Otherwise the ranks would import a user's signal.py or random.py from the current folder.
    os.environ["PYTHONSAFEPATH"] = "1"
    context: Any = multiprocessing.get_context(_START_METHOD)
    ranks = [context.Process(target=_run_rank, args=(rank, *common)) for rank in range(count)]
    received = []

    def forward(number: signal.Signals) -> None:
        received.append(number)
        for process in ranks:
            with suppress(OSError, TypeError):  # it has ended, or not started
                os.kill(process.pid, number)

    with listening(forward):
        rank, status = _run_to_first_failure(ranks)
    if -status in received:
        raise Stopped("Stopped while the ranks were starting.") if resumable else KeyboardInterrupt
    if status < 0:
        name = signal.Signals(-status).name
        raise TrainingError(f"Rank {rank} was killed by {name}. If nobody sent that, check host memory.")
    if status:
        sys.exit(status)


def _run_to_first_failure(ranks: list[Any]) -> tuple[int, int]:
    """Returns the rank that failed and its status, or zeros if none did. No process is left running."""
    try:
        for process in ranks:
            process.start()
        while True:
            statuses = [process.exitcode for process in ranks]
            if any(statuses) or None not in statuses:
                break
            running = [process for process, status in zip(ranks, statuses, strict=True) if status is None]
            multiprocessing.connection.wait([process.sentinel for process in running])
        # Ranks exit with 1 when another one fails. So the cause is a rank that was killed, or else the highest status.
        rank, status = max(enumerate(each or 0 for each in statuses), key=lambda each: (each[1] < 0, each[1]))
        if status > 0:
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
        return rank, status
    finally:
        for process in ranks:
            if process.pid:
                process.kill()
                process.join()


def _run_rank(rank: int, work: Callable[[], object], resumable: bool, count: int, port: int, launcher: int) -> None:
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})

    def work_on_a_share_of_the_cores() -> None:
        import torch

        torch.set_num_threads(max(torch.get_num_threads() // count, 1))
        work()

    run_as_rank(work_on_a_share_of_the_cores, resumable, launcher)
