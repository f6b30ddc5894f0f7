"""CUDA graphs of all the layers' forward and backward, for micro-batches so small that Python would be the limit.

A graph has fixed shapes, so tokens are padded to one of a few counts by a row without targets. The embedding and the
LM head stay outside, so any loss works. All graphs share one pool of memory, as each forward is followed by its own
backward. A graph holds its adapters' address, so each of a sweep's adapters has recordings of its own.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.adapters.buffer import Adapters
from engine.errors import first_line, memory_shortage
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.layers.batch import DeviceBatch, Policy
from engine.layers.cost import BatchShape, HasRoom
from engine.layers.rotary import Angles
from engine.weights.unit import round_up

log = logging.getLogger(__name__)

_LARGEST_STEP = 512  # between two counts of tokens
_FEWEST_ROWS = 16
MOST_ROWS = 256
# Shared prefixes give a shape one more size to differ in, and each recording takes memory of its own.
_MOST_SHARING_RECORDINGS = 32
# Fitted to benchmarks/memory.py.
_GAPS_IN_POOL = 0.2
_GRAPHS_OWN_BYTES = 256 << 20

Layers = Callable[[Tensor, DeviceBatch], Tensor]


def padded_count(tokens: int) -> int:
    if tokens <= 2048:
        return round_up(tokens, 128)
    return round_up(tokens, 256 if tokens <= 4096 else _LARGEST_STEP)


def padded_repeats(tokens: int) -> int:
    """Of the tokens that sharing saves, by less than a quarter if they are many. They take little time."""
    return round_up(tokens, max((1 << tokens.bit_length()) // 8, 128))


def padded_rows(rows: int) -> int:
    """The next power of two, which leaves room for the padding's row."""
    return max(1 << rows.bit_length(), _FEWEST_ROWS)


def padded_with_prefixes(tokens: int, rows: int, repeated: int) -> BatchShape:
    """The shape in which a micro-batch that shares prefixes is recorded. The repeats' padding is a further row."""
    tokens = padded_count(tokens)
    return BatchShape(tokens, padded_rows(rows + 1), tokens, tokens, repeated=padded_repeats(repeated))


def graph_bytes(activations: int, hidden: int, adapters: int) -> int:
    """Given those of the largest micro-batch to replay: the pool, the tensors at its two ends, and the graphs."""
    return int((1 + _GAPS_IN_POOL) * activations) + 2 * hidden + adapters * _GRAPHS_OWN_BYTES


@contextmanager
def capture(stream: torch.cuda.Stream, pool: Any) -> Iterator[Any]:
    """Gives the graph that records what is launched inside. torch.cuda.graph would also empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # NCCL's watchdog, and the copies of a run that is being stopped, call CUDA from other threads.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


class _Shape(NamedTuple):
    """Micro-batches that agree in this share a recording."""

    adapters: Adapters
    tokens: int
    rows: int
    is_dense: bool
    policies: tuple[Policy, ...]
    # If rows share prefixes: the further tokens of the whole rows, and a bound on the rows that have own tokens.
    # Flash attention starts thread blocks for each row as if it were that long.
    repeated: int = 0
    longest: int = 0

    @classmethod
    def of(cls, batch: DeviceBatch) -> "_Shape":
        rows = len(batch.segments.lengths)
        policies = tuple(batch.policies.values())
        if batch.prefixes:
            padded = padded_with_prefixes(len(batch.ids), rows, batch.prefixes.repeated)
            longest = max(1 << (batch.segments.longest - 1).bit_length(), _LARGEST_STEP)
            longest = min(longest, padded.tokens)
            return cls(batch.adapters, padded.tokens, padded.rows, False, policies, padded.repeated, longest)
        if batch.segments.is_dense:
            return cls(batch.adapters, len(batch.ids), rows, True, policies)
        return cls(batch.adapters, padded_count(len(batch.ids)), padded_rows(rows), False, policies)

    @property
    def longest_whole_row(self) -> int:
        """With the one that pads the repeats."""
        return max(self.tokens, self.repeated // 4)

    def holds(self, batch: DeviceBatch) -> bool:
        """Whether a micro-batch that shares prefixes can be padded to it."""
        assert batch.prefixes
        own = _Shape.of(batch)
        return (
            self.policies == own.policies
            and self.rows >= own.rows
            and self.longest >= batch.segments.longest
            and 0 <= self.tokens - len(batch.ids) <= self.longest
            and 0 <= self.repeated - batch.prefixes.repeated <= self.longest_whole_row
        )


@dataclass
class _Recording:
    batch: DeviceBatch  # whose tensors the graphs read
    forward: Any = None
    backward: Any = None
    has_input_grad: bool = False


class _Pool:
    """What the recordings share."""

    def __init__(self, like: Tensor, most_tokens: int) -> None:
        self.addresses: dict[Adapters, int] = {}  # as the graphs hold them
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(like.device)
        self.inputs = like.new_zeros(most_tokens, like.shape[1])
        # It holds the layers' output, then the output's gradient, and then the input's.
        self.results = like.new_zeros(most_tokens, like.shape[1])


class Graphs:
    def __init__(
        self, layers: Layers, most_tokens: int, reads_ids: bool = False, has_room: HasRoom | None = None
    ) -> None:
        self.layers = layers
        self.reads_ids = reads_ids
        self.most_tokens = most_tokens
        self.recordings: dict[_Shape, _Recording] = {}
        self.replays = 0
        self._has_room = functools.cache(has_room or (lambda _: False))
        self._pool: _Pool | None = None

    def run(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        shape = _Shape.of(batch)
        is_too_large = shape.tokens > self.most_tokens or shape.rows > MOST_ROWS
        # The balancing loss would reach the padding too, and its gradient lies elsewhere in each batch.
        if is_too_large or "offload" in shape.policies or batch.balancing or not torch.is_grad_enabled():
            return self.layers(hidden, batch)
        pool = self._pool_for(hidden, batch)
        if shape.repeated and shape not in self.recordings:
            if (allowed := self._shape_for_prefixes(batch)) is None:
                return self.layers(hidden, batch)
            shape = allowed
        if shape not in self.recordings:
            # Nothing may compile in a recording. An adapter's first pass compiles our kernels, its first with shared
            # prefixes those for them, and each dense shape cuDNN's.
            may_compile = shape.is_dense or all(
                bool(other.repeated) != bool(shape.repeated) for other in self._recorded_for(batch.adapters)
            )
            padded = _padded(batch, shape)
            out = self.layers(pad(hidden, (0, 0, 0, shape.tokens - len(hidden))), padded) if may_compile else None
            self.recordings[shape] = _Recording(padded)
            if out is not None:
                return out[: len(hidden)]
        recording = self.recordings[shape]
        _refill(recording.batch, batch, shape)
        if self.reads_ids:
            recording.batch.ids[: len(batch.ids)] = batch.ids
        if recording.backward is None and not self._record(recording, pool):
            return self.layers(hidden, batch)
        self.replays += 1
        return _Replay.apply(hidden, recording, pool.inputs[: shape.tokens], pool.results[: shape.tokens])

    def _shape_for_prefixes(self, batch: DeviceBatch) -> _Shape | None:
        """Its own while there is room for one more recording, and after that the smallest that it fits into."""
        recorded = [other for other in self._recorded_for(batch.adapters) if other.repeated]
        if len(recorded) == _MOST_SHARING_RECORDINGS:
            return min((other for other in recorded if other.holds(batch)), default=None)
        shape = _Shape.of(batch)
        for_costs = BatchShape(shape.tokens, shape.rows, shape.tokens, shape.tokens, repeated=shape.repeated)
        return shape if self._has_room(for_costs) else None

    def _recorded_for(self, adapters: Adapters) -> list[_Shape]:
        return [shape for shape in self.recordings if shape.adapters is adapters]

    def _pool_for(self, hidden: Tensor, batch: DeviceBatch) -> _Pool:
        """A graph holds the adapters' address, which changes when ZeRO gets an optimizer."""
        address = batch.adapters.flat.data_ptr()
        if self._pool is None or self._pool.addresses.get(batch.adapters, address) != address:
            self.recordings = {}
            self._pool = _Pool(hidden, self.most_tokens)
        self._pool.addresses[batch.adapters] = address
        return self._pool

    def _record(self, recording: _Recording, pool: _Pool) -> bool:
        """Recording runs nothing, so a failure leaves the gradient as it was."""
        tokens = len(recording.batch.ids)
        x = pool.inputs[:tokens].detach().requires_grad_()
        results = pool.results[:tokens]
        try:
            with capture(pool.stream, pool.handle) as forward:
                out = self.layers(x, recording.batch)
                results.copy_(out.detach())
            with capture(pool.stream, pool.handle) as backward:
                (dx,) = torch.autograd.grad(out, x, results, allow_unused=True)
                if dx is not None:
                    results.copy_(dx)
        except RuntimeError as error:
            if memory_shortage(error):
                raise
            log.warning("CUDA graphs cannot be recorded (%s), so small steps are slower.", first_line(error))
            self.most_tokens = 0
            self.recordings = {}
            return False
        recording.forward = forward
        recording.backward = backward
        recording.has_input_grad = dx is not None
        return True


def _padded(batch: DeviceBatch, shape: _Shape) -> DeviceBatch:
    """With tensors of its own. After the padding's row come empty rows."""

    def longer(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(shape.tokens - len(values), *values.shape[1:])])

    segments = batch.segments
    prefixes = None
    if batch.prefixes:
        segments, prefixes = _padded_prefixes(segments, batch.prefixes, shape)
    elif not shape.is_dense:
        bounds = pad(segments.bounds, (0, shape.rows + 1 - len(segments.bounds)), value=shape.tokens)
        segments = Segments((), bounds, longest=shape.tokens, is_dense=False)
    return replace(
        batch,
        ids=longer(batch.ids),
        positions=longer(batch.positions),
        segments=segments,
        prefixes=prefixes,
        needed=None,  # their count would be one more size to record for
        angles={rope: Angles(longer(cos), longer(sin)) for rope, (cos, sin) in batch.angles.items()},
        dropout_keys=None if batch.dropout_keys is None else longer(batch.dropout_keys),
    )


def _padded_prefixes(whole: Segments, prefixes: SharedPrefixes, shape: _Shape) -> tuple[Segments, SharedPrefixes]:
    """After the padding's row comes one without own tokens, which pads the repeats. Neither has a gradient."""

    def filled(values: Tensor, length: int, value: int = 0) -> Tensor:
        return torch.cat([values, values.new_full((length - len(values),), value)])

    total = shape.tokens + shape.repeated
    start = len(prefixes.sources)
    end = start + shape.tokens - len(prefixes.own)
    bounds = filled(filled(whole.bounds, len(whole.bounds) + 1, end), shape.rows + 1, total)
    own_bounds = filled(prefixes.segments.bounds, shape.rows + 1, shape.tokens)
    return Segments((), bounds, shape.longest_whole_row, is_dense=False), SharedPrefixes(
        sources=filled(prefixes.sources, total),
        positions=filled(prefixes.positions, total),
        own=torch.cat([prefixes.own, torch.arange(start, end, device=bounds.device)]),
        copies=filled(prefixes.copies, total),
        copy_bounds=filled(prefixes.copy_bounds, shape.tokens + 1, start),
        segments=Segments((), own_bounds, shape.longest, is_dense=False),
    )


def _refill(recorded: DeviceBatch, batch: DeviceBatch, shape: _Shape) -> None:
    def read_by_layers(each: DeviceBatch) -> list[Any]:
        angles = [values for pair in each.angles.values() for values in pair]
        indices = each.prefixes.tensors if each.prefixes else ()
        return [each.segments.bounds, each.positions, each.dropout_keys, *angles, *indices]

    if batch.prefixes:
        segments, prefixes = _padded_prefixes(batch.segments, batch.prefixes, shape)
        batch = replace(batch, segments=segments, prefixes=prefixes)
    recorded.segments.bounds.fill_(len(recorded.ids))
    for target, source in zip(read_by_layers(recorded), read_by_layers(batch), strict=True):
        if target is not None:
            target[: len(source)] = source


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, recording: _Recording, inputs: Tensor, results: Tensor) -> Tensor:
        ctx.recording = recording
        ctx.results = results
        _write_padded(hidden, inputs)
        recording.forward.replay()
        return results[: len(hidden)].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        _write_padded(grad, ctx.results)
        ctx.recording.backward.replay()
        dx = ctx.results[: len(grad)].clone() if ctx.recording.has_input_grad else None
        return dx, None, None, None


def _write_padded(values: Tensor, out: Tensor) -> None:
    out[: len(values)] = values
    out[len(values) :] = 0
