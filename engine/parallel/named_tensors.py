"""Between each rank's piece of a flat buffer and whole named tensors. It all goes through the host, so it needs
neither the GPUs' links nor their memory.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine.adapters.buffer import FlatLayout
from engine.errors import InputError
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.ranks import Ranks
from engine.weights.files import TensorFile


class Piece(NamedTuple):
    names: FlatLayout
    share: BufferSharding
    values: Tensor
    suffix: str = ""  # of the names

    def runs(self) -> Iterator[tuple[str, tuple[int, ...], int, Tensor]]:
        """Each tensor that it has some of: the name, the whole shape, and where in it these values start."""
        first = self.share.index * len(self.values) if self.share.split else 0
        for name, shape in self.names.shapes.items():
            start = self.names.starts[name]
            low, high = max(start, first), min(start + math.prod(shape), first + len(self.values))
            if low < high:
                yield name + self.suffix, shape, low - start, self.values[low - first : high - first]


def own_pieces(pieces: Iterable[Piece]) -> list[Piece]:
    """Those that this rank sends, when several hold the same."""
    return [piece for piece in pieces if piece.share.split or piece.share.index == 0]


def gather_named(ranks: Ranks, pieces: Sequence[Piece]) -> dict[str, Tensor]:
    """Host copies on rank 0; nothing on the others."""
    own = own_pieces(pieces)
    # A generator, so that only one buffer at a time is on the host twice.
    copies = (piece._replace(values=piece.values.data.cpu()) for piece in own)
    by_rank = ranks.gather([(name, shape, at, len(run)) for piece in own for name, shape, at, run in piece.runs()])
    if ranks.rank != 0:
        for piece in copies:
            for *_, run in piece.runs():
                dist.send(run, 0, ranks.host_group)
        return {}
    whole: dict[str, Tensor] = {}

    def place(name: str, shape: tuple[int, ...], at: int, count: int) -> Tensor:
        if name not in whole:
            whole[name] = torch.empty(shape, dtype=torch.float32, device="cpu")
        return whole[name].view(-1)[at : at + count]

    for piece in copies:
        for name, shape, at, run in piece.runs():
            place(name, shape, at, len(run)).copy_(run)
    for rank, runs in enumerate(by_rank[1:], start=1):
        for where in runs:
            dist.recv(place(*where), rank, ranks.host_group)
    return whole


def fill(pieces: Sequence[Piece], tensors: Iterable[tuple[str, Tensor]], source: str) -> None:
    wanted = {name: (shape, at, run) for piece in pieces for name, shape, at, run in piece.runs()}
    for name, tensor in tensors:
        if name in wanted and tensor.shape == wanted[name][0]:
            _, at, run = wanted.pop(name)
            run.data.copy_(tensor.flatten()[at : at + len(run)])
    for name, (shape, *_) in wanted.items():
        raise InputError(f"{source} lacks a {name} of {list(shape)}. Use this run's own.")


def read_on_first(ranks: Ranks, path: Path) -> Iterator[tuple[str, Tensor]]:
    """A file's fp32 tensors on every rank, one at a time. Only rank 0 needs to see the file."""
    file = TensorFile(path) if ranks.rank == 0 else None
    for name, shape in ranks.gather(file.shapes if file else {})[0].items():
        tensor = file.read(name).float() if file else torch.empty(shape, dtype=torch.float32, device="cpu")
        if ranks.size > 1:
            dist.broadcast(tensor, 0, ranks.host_group)
        yield name, tensor
