"""Real processes for distributed tests. They fork from a server that has done the slow imports once."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from engine.cli.rank import run_as_rank

ROOT = Path(__file__).parents[2]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


@contextmanager
def _started(count, node_size, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        common = (count, node_size or count, free_port(), folder, function, arguments)
        processes = [CONTEXT.Process(target=_run_rank, args=(rank, *common)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            yield processes, Path(folder)
        finally:
            for process in processes:
                process.kill()


def run_ranks(count, function, *arguments, node_size=None, timeout=400):
    """Call `function(*arguments)` on each of `count` ranks, and return their results."""
    with _started(count, node_size, function, arguments) as (processes, folder):
        deadline = time.monotonic() + timeout
        while (running := _running(processes)) and time.monotonic() < deadline:
            multiprocessing.connection.wait(running, 1)
            if any(process.exitcode for process in processes):
                break
        assert [process.exitcode for process in processes] == [0] * count
        return [torch.load(folder / str(rank), weights_only=False) for rank in range(count)]


def run_to_failure(count, function, *arguments, ending=None, joined=True):
    """Run ranks as the command does, with no launcher to stop them. Returns their statuses and what they printed.

    Those that still run a minute after the first has ended have the status None. `ending` limits the wait to the
    first that many to end. Without `joined`, the function starts the command itself.
    """
    with (
        tempfile.NamedTemporaryFile("r") as log,
        _started(count, None, _as_command, (log.name, function, arguments, joined)) as (processes, _),
    ):
        multiprocessing.connection.wait([process.sentinel for process in processes], 300)
        deadline = time.monotonic() + 60
        may_keep_running = count - ending if ending else 0
        while True:
            running = _running(processes)
            if len(running) <= may_keep_running:
                break
            if not multiprocessing.connection.wait(running, max(deadline - time.monotonic(), 0)):
                break
        return [process.exitcode for process in processes], log.read()


def _running(processes):
    return [process.sentinel for process in processes if process.exitcode is None]


def _as_command(log, function, arguments, joined):
    with open(log, "a") as sys.stderr:
        if joined:
            run_as_rank(lambda: function(*arguments), resumable=True)
        else:
            function(*arguments)
    sys.stderr = sys.__stderr__


def run_command(*words, launcher=(sys.executable,), env=None):
    """`python -m engine WORDS`, in a new interpreter."""
    command = [*map(str, launcher), "-m", "engine", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | (env or {}), timeout=400)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_rank(rank, count, node_size, port, folder, function, arguments):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank % node_size),
        WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    if 0 < torch.cuda.device_count() < count:
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.save(function(*arguments), Path(folder, str(rank)))
    if torch.distributed.is_initialized():
        from engine.parallel.ranks import join

        join().wait()
