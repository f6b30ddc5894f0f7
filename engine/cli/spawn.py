"""Starting one rank for each GPU, when no launcher has."""

import logging
import os
import socket
import sys
from collections.abc import Callable

from engine.cli.rank import import_quickly, run_as_rank
from engine.errors import InputError, TrainingError
from engine.parallel.launchers import find_launch


def rank_count(nproc: int | None) -> int:
    import_quickly("torch")
    import torch

    gpus = torch.cuda.device_count()
    if nproc and 0 < gpus < nproc:
        raise InputError(f"--nproc {nproc}, but only {gpus} GPUs are visible. Lower it.")
    return nproc or max(gpus, 1)


def run_on_ranks(work: Callable[[], object], nproc: int | None) -> None:
    """`work` must be picklable."""
    launch = find_launch()
    if launch and nproc not in (None, launch.size):
        raise InputError(f"--nproc {nproc}, but the launcher has started {launch.size} ranks. Leave --nproc out.")
    count = 1 if launch else rank_count(nproc)
    if count == 1:
        work()
        return

    from torch import multiprocessing

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # It would announce each rank that it stops after another has failed.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    try:
        multiprocessing.start_processes(_run_rank, (work, count, port), count)
    except multiprocessing.ProcessExitedException as ended:
        if ended.signal_name:
            raise TrainingError(
                f"Rank {ended.error_index} was killed by {ended.signal_name}. If nobody sent that, check host memory."
            ) from None
        sys.exit(ended.exit_code)


def _run_rank(rank: int, work: Callable[[], object], count: int, port: int) -> None:
    import_quickly("torch")
    import torch

    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    run_as_rank(work)
