"""One copy of the streamed weights for each node, which its ranks fill together and all map.

The copy is a file in memory that has no name in any folder. So it is not bound by the size of /dev/shm, which is small
in containers, and it is gone with the last rank, however that ends.
"""

import logging
import mmap
import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from engine.hardware.pinning import HostMemory
from engine.hardware.profile import GIB
from engine.model.decoder import Decoder
from engine.model.streaming import read_to_host, start_streaming, units_to_stream
from engine.parallel.ranks import Ranks
from engine.weights.unit import FrozenUnit, round_up

log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: str  # through its process, in /proc
    name: str  # unique

    @property
    def is_on_this_node(self) -> bool:
        """On another node, or in another container, the path leads nowhere or to something else."""
        with suppress(OSError):
            return self.name in os.readlink(self.path)
        return False


class _Place(NamedTuple):
    offset: int  # in the file
    reader: int  # the rank that fills it


def load_to_host(ranks: Ranks, decoder: Decoder, count: int) -> None:
    """Every rank calls it, with the number of layers that it streams, which may be 0."""
    units = units_to_stream(decoder, count)
    name = f"lorafleet-{uuid.uuid4().hex}"
    with open(os.memfd_create(name), "rb") as own:
        files = ranks.gather(_File(f"/proc/{os.getpid()}/fd/{own.fileno()}", name))
        shared = next(file for file in files if file.is_on_this_node)
        wanted = ranks.gather((shared, {name: unit.layout.bytes for name, unit in units.items()}))
        places, size = _share_out([sizes if file == shared else {} for file, sizes in wanted])
        if ranks.local_rank > 0 and shared == files[ranks.rank] and size:
            # As an error, because only rank 0 shows warnings.
            log.error(
                "Rank %d cannot share the offloaded weights with the earlier ranks of its node. Its own copy takes "
                "%.1f GiB of host memory, which neither the plan nor host_memory counts. "
                "Start a node's ranks in one container.",
                ranks.rank,
                size / GIB,
            )
        on_host = ranks.on_each(lambda: _map(shared, size, units, places, decoder))

    def read_own_share() -> None:
        for name, unit in units.items():
            if places[name].reader == ranks.rank:
                read_to_host(decoder, unit, on_host[unit])

    ranks.on_each(read_own_share)
    start_streaming(decoder, on_host)


def _share_out(sizes_by_rank: Sequence[Mapping[str, int]]) -> tuple[dict[str, _Place], int]:
    """Returns the place of each unit that any rank wants, and the file's size."""
    sizes = {name: size for sizes in sizes_by_rank for name, size in sizes.items()}
    places = {}
    end = 0
    for number, (name, size) in enumerate(sizes.items()):
        readers = [rank for rank, wanted in enumerate(sizes_by_rank) if name in wanted]
        places[name] = _Place(end, readers[number % len(readers)])
        end += round_up(size, mmap.ALLOCATIONGRANULARITY)
    return places, end


def _map(
    shared: _File, size: int, units: Mapping[str, FrozenUnit], places: Mapping[str, _Place], decoder: Decoder
) -> dict[FrozenUnit, Tensor]:
    memory = HostMemory(decoder.device, "the weights")
    with open(shared.path, "r+b") as file:
        file.truncate(size)
        return {
            unit: memory.allocate(unit.layout.bytes, file.fileno(), places[name].offset) for name, unit in units.items()
        }
