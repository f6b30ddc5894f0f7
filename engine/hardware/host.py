"""The host's memory, and where it keeps caches."""

import os
from pathlib import Path

import psutil

# By cgroup version: the files of the limit and of the usage, and the statistics that count reclaimable file pages.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still allocate. A container's or a SLURM job's cgroup may limit them."""
    room = [psutil.virtual_memory().available]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, usage_file, reclaimable = _V1 if controllers else _V2
        # A limit on any ancestor applies too. A container sees its own group as the root.
        for level in (Path(group), *Path(group).parents):
            folder = mount / level.relative_to("/")
            limit = _read(folder / limit_file)
            usage = _read(folder / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                statistics = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                room.append(int(limit) - int(usage) + sum(int(statistics.get(key, 0)) for key in reclaimable))
    return max(min(room), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lorafleet")
