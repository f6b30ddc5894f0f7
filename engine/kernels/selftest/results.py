"""Which Triton kernels work on a GPU: runs the self-test in child processes, and caches the results."""

import hashlib
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

import torch
import triton

from engine.hardware.host import available_memory, cache_folder
from engine.hardware.profile import GIB, GpuProfile, dtype_name
from engine.kernels.selftest.compare import MARK, PASSED, READY
from engine.locks import file_lock

_CHILD = [sys.executable, "-m", "engine.kernels.selftest.compare"]
_TIMEOUT_SECONDS = 300
_MOST_CHILDREN = 3
_BYTES_PER_CHILD = 2 * GIB  # on the GPU, and on the host


class CannotTest(Exception):
    """The child could not use the GPU at all, which says nothing about the kernels."""


def failed_kernels(
    names: Iterable[str], gpu: GpuProfile, device: torch.device, dtype: torch.dtype, again: bool = False
) -> dict[str, str]:
    """Those of `names` that fail, each with the reason. With `again`, cached results are replaced."""
    names = sorted(names)
    path = _cache_path(gpu, device, dtype)
    # Ranks with the same kind of GPU wait for one test. A cache that cannot be written only costs time.
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(file_lock(path.with_suffix(".lock")))
        results = {} if again else _read_cache(path)
        while untested := [name for name in names if name not in results]:
            results |= _run_children(untested, gpu, device, dtype)
            _write_cache(path, results)
    return {name: results[name] for name in names if results[name] != PASSED}


def _run_children(names: list[str], gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Most of the time goes to compiling, so the kernels are split over a few child processes."""
    fitting = min(gpu.memory, available_memory()) // _BYTES_PER_CHILD
    count = max(min(_MOST_CHILDREN, len(names), len(os.sched_getaffinity(0)), fitting), 1)
    command = [*_CHILD, str(device), dtype_name(dtype), *map(str, gpu.capability or (0, 0))]
    results: dict[str, str] = {}
    with ExitStack() as stack:
        children = []
        for first in range(count):
            share = names[first::count]
            # Started in our own folder, so that the child imports this package and nothing of the user's.
            child = stack.enter_context(Popen(command + share, stdout=PIPE, stderr=PIPE, cwd=Path(__file__).parents[3]))
            stack.callback(child.kill)
            children.append((child, share))
        for child, share in children:
            results |= _collect_results(child, share)
    return results


def _collect_results(child: Popen[bytes], names: list[str]) -> dict[str, str]:
    """The results for `names`, up to and including the first that fails."""
    output, exit_reason = _wait_for(child)
    reports = [line.partition(f"{MARK} ")[2] for line in output.splitlines() if MARK in line]
    if reports[:1] != [READY]:
        raise CannotTest(exit_reason)
    results = reports[1:]
    if all(result == PASSED for result in results):
        results.append(exit_reason)  # if a kernel is left without a result, it is the one that ended the child
    return dict(zip(names, results, strict=False))


def _wait_for(child: Popen[bytes]) -> tuple[str, str]:
    """What the child printed, and how it ended."""
    try:
        stdout, stderr = child.communicate(timeout=_TIMEOUT_SECONDS)
    except TimeoutExpired as error:
        child.kill()
        return (error.stdout or b"").decode(errors="replace"), f"it took over {_TIMEOUT_SECONDS} s"
    cause = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
    error_lines = stderr.decode(errors="replace").strip().splitlines()
    if error_lines:
        cause = f"{cause}: {error_lines[-1][:200]}"
    return stdout.decode(errors="replace"), f"it ended the process ({cause})"


def _cache_path(gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> Path:
    """The name is a hash of everything that could change a result."""
    facts = [
        torch.cuda.get_device_name(device) if device.type == "cuda" else os.environ.get("TRITON_INTERPRET"),
        gpu.capability,
        dtype,
        torch.__version__,
        triton.__version__,
        sys.prefix,
        [shutil.which(compiler) for compiler in (os.environ.get("CC", "cc"), "gcc", "clang")],
        [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))],
    ]
    return cache_folder() / f"kernels-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"


def _read_cache(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_cache(path: Path, results: dict[str, str]) -> None:
    # A GPU that is full now may be free next time.
    lasting = {name: result for name, result in results.items() if "out of memory" not in result}
    with suppress(OSError):
        path.write_text(json.dumps(lasting))
