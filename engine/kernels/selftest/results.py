"""Which Triton kernels work on a GPU: runs the self-test in child processes, and remembers the outcome."""

import fcntl
import hashlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO

import torch
import triton

from engine.hardware.host import available_memory, cache_folder
from engine.hardware.profile import GIB, GpuProfile, dtype_name
from engine.kernels.selftest.compare import MARK, PASSED, READY

_CHILD = [sys.executable, "-m", "engine.kernels.selftest.compare"]
_SECONDS = 300
_MOST_CHILDREN = 3
_ROOM_FOR_A_CHILD = 2 * GIB  # on the GPU, and on the host


class CannotTest(Exception):
    """The child could not use the GPU at all, which says nothing about the kernels."""


def failed_kernels(
    names: Iterable[str], gpu: GpuProfile, device: torch.device, dtype: torch.dtype, again: bool = False
) -> dict[str, str]:
    """Those of `names` that fail, each with the reason. `again` replaces what was remembered."""
    names, verdicts = sorted(names), {}
    with _memo(gpu, device, dtype) as memo:
        if memo and not again:
            with suppress(ValueError, TypeError):
                verdicts = dict(json.load(memo))
        if untested := [name for name in names if name not in verdicts]:
            while untested:
                verdicts |= _run_children(untested, gpu, device, dtype)
                untested = [name for name in names if name not in verdicts]
            if memo:
                with suppress(OSError):
                    memo.truncate(0)
                    # A GPU that is full now may be free next time.
                    memo.write(json.dumps({k: v for k, v in verdicts.items() if "out of memory" not in v}).encode())
    return {name: verdicts[name] for name in names if verdicts[name] != PASSED}


def _run_children(names: list[str], gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Most of the time goes to compiling, so a few children share the names."""
    room = min(gpu.memory, available_memory()) // _ROOM_FOR_A_CHILD
    count = max(min(_MOST_CHILDREN, len(names), len(os.sched_getaffinity(0)), room), 1)
    command = [*_CHILD, str(device), dtype_name(dtype), *map(str, gpu.capability or (0, 0))]
    with ExitStack() as stack:
        children = []
        for share in (names[first::count] for first in range(count)):
            # From our own folder, so that the child imports this package and nothing of the user's.
            child = stack.enter_context(Popen(command + share, stdout=PIPE, stderr=PIPE, cwd=Path(__file__).parents[3]))
            stack.callback(child.kill)
            children.append((share, child))
        return {name: verdict for share, child in children for name, verdict in _hear(child, share).items()}


def _hear(child: Popen[bytes], names: list[str]) -> dict[str, str]:
    """The verdicts of `names`, up to and including the first that fails."""
    try:
        output, complaints = child.communicate(timeout=_SECONDS)
        errors = complaints.decode(errors="replace").strip().splitlines()
        end = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
        death = f"it ended the process ({end}{': ' + errors[-1][:200] if errors else ''})"
    except TimeoutExpired as error:
        child.kill()
        output, death = error.stdout or b"", f"it took over {_SECONDS} s"
    lines = output.decode(errors="replace").splitlines()
    said = [line.partition(f"{MARK} ")[2] for line in lines if MARK in line]
    if said[:1] != [READY]:
        raise CannotTest(death)
    died_in_next = all(verdict == PASSED for verdict in said[1:])
    return dict(zip(names, said[1:] + [death] * died_in_next, strict=False))


@contextmanager
def _memo(gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> Iterator[IO[bytes] | None]:
    """Locked, so that ranks with the same kind of GPU wait for one test. None if it cannot be written."""
    facts = [
        torch.cuda.get_device_name(device) if device.type == "cuda" else os.environ.get("TRITON_INTERPRET"),
        gpu.capability, dtype, torch.__version__, triton.__version__, sys.prefix,
        [shutil.which(compiler) for compiler in (os.environ.get("CC", "cc"), "gcc", "clang")],
        [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))],
    ]  # fmt: skip
    try:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        memo = (folder / f"kernels-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json").open("a+b", 0)
    except OSError:
        yield None
        return
    with memo:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(memo, fcntl.LOCK_EX)
        memo.seek(0)
        yield memo
