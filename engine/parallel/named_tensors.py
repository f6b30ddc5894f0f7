"""Converts between the ranks' slices of a flat buffer and whole named tensors, as files hold them.

Everything goes through the host, so it needs neither the GPUs' links nor their memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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


class _Span(NamedTuple):
    """Consecutive values of a named tensor, in its flattened order."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    start: int
    stop: int


class LocalSlice(NamedTuple):
    """What this rank holds of a flat buffer of named tensors. It may begin and end in the middle of a tensor."""

    layout: FlatLayout
    sharding: BufferSharding
    values: Tensor
    suffix: str = ""  # is appended to the layout's names, such as ".exp_avg"
    offset: int = 0  # where `values` start in this rank's part, if they are only a piece of it
    decode: Callable[[Tensor], Tensor] | None = None  # makes fp32 of a host copy of `values`, if they are not fp32

    def spans(self) -> Iterator[tuple[_Span, Tensor]]:
        """For each tensor that it overlaps, where in that tensor, and a view of those values."""
        slice_start = self.sharding.start(self.layout.size) + self.offset
        slice_stop = slice_start + len(self.values)
        for name, shape in self.layout.shapes.items():
            tensor_start = self.layout.starts[name]
            start = max(tensor_start, slice_start)
            stop = min(tensor_start + math.prod(shape), slice_stop)
            if start < stop:
                span = _Span(name + self.suffix, shape, start - tensor_start, stop - tensor_start)
                yield span, self.values[start - slice_start : stop - slice_start]


def copy_to_host(slices: Iterable[LocalSlice]) -> list[LocalSlice]:
    """Copies of what `gather_named` takes from this rank, so that it can run later without the GPU."""
    return [each._replace(values=each.values.to("cpu", copy=True)) for each in _slices_to_send(slices)]


def bytes_to_send(slices: Iterable[LocalSlice]) -> int:
    """What `copy_to_host` copies."""
    return sum(each.values.nbytes for each in _slices_to_send(slices))


def gather_named(ranks: Ranks, slices: Sequence[LocalSlice]) -> dict[str, Tensor]:
    """Every rank calls it. Rank 0 gets host copies of the whole tensors, and the others get nothing."""
    own_slices = _slices_to_send(slices)
    spans_by_rank = ranks.gather([span for each in own_slices for span, _ in each.spans()])
    if ranks.rank != 0:
        for _, values in _spans_on_host(own_slices):
            dist.send(values, 0, ranks.host_group)
        return {}
    tensors: dict[str, Tensor] = {}

    def destination(span: _Span) -> Tensor:
        if span.name not in tensors:
            tensors[span.name] = torch.empty(span.shape, dtype=torch.float32, device="cpu")
        return tensors[span.name].view(-1)[span.start : span.stop]

    for span, values in _spans_on_host(own_slices):
        destination(span).copy_(values)
    for rank in range(1, ranks.size):
        for span in spans_by_rank[rank]:
            dist.recv(destination(span), rank, ranks.host_group)
    return tensors


def fill_slices(slices: Sequence[LocalSlice], tensors: Iterable[tuple[str, Tensor]], source: str) -> None:
    """Copy this rank's part of the whole `tensors` into its slices. `source` says in an error where they came from."""
    missing: dict[str, list[tuple[_Span, Tensor]]] = {}
    for each in slices:
        for span, values in each.spans():
            missing.setdefault(span.name, []).append((span, values))
    shapes = {span.name: span.shape for spans in missing.values() for span, _ in spans}
    for name, tensor in tensors:
        if name in missing and tensor.shape == shapes[name]:
            for span, values in missing.pop(name):
                values.data.copy_(tensor.flatten()[span.start : span.stop])
    if missing:
        name = next(iter(missing))
        raise InputError(f"{source} lacks a {name} of {list(shapes[name])}. Use this run's own.")


def broadcast_file(ranks: Ranks, path: Path) -> Iterator[tuple[str, Tensor]]:
    """A file's tensors in fp32 on every rank, one at a time. Only rank 0 needs to see the file."""
    file = TensorFile(path) if ranks.rank == 0 else None
    shapes = ranks.gather(file.shapes if file else {})[0]
    for name, shape in shapes.items():
        tensor = file.read(name).float() if file else torch.empty(shape, dtype=torch.float32, device="cpu")
        if ranks.size > 1:
            dist.broadcast(tensor, 0, ranks.host_group)
        yield name, tensor


def _slices_to_send(slices: Iterable[LocalSlice]) -> list[LocalSlice]:
    """Of ranks that hold the same values, only the first sends them."""
    return [each for each in slices if each.sharding.split or each.sharding.index == 0]


def _spans_on_host(slices: Iterable[LocalSlice]) -> Iterator[tuple[_Span, Tensor]]:
    """Each slice is copied only when its turn comes, so that the host does not hold all of them twice."""
    for each in slices:
        values = each.values.data.cpu()
        yield from each._replace(values=each.decode(values) if each.decode else values).spans()
