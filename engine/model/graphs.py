"""CUDA graphs of all the layers' forward and backward, for micro-batches so small that Python would be the limit.

A graph has fixed shapes, so tokens are padded to one of a few counts by a row without targets. The embedding and the
head stay outside, so any loss works. All graphs share one pool of memory, as each forward is followed by its own
backward.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.adapters.buffer import Adapters
from engine.errors import first_line, memory_shortage
from engine.kernels.attention import PackedRows
from engine.layers.batch import DeviceBatch
from engine.weights.unit import round_up

log = logging.getLogger(__name__)

_FEWEST_ROWS, MOST_ROWS = 16, 256

Layers = Callable[[Tensor, DeviceBatch], Tensor]


def padded_count(tokens: int) -> int:
    step = 128 if tokens <= 2048 else 256 if tokens <= 4096 else 512
    return round_up(tokens, step)


@dataclass
class _Recording:
    tokens: DeviceBatch  # whose tensors the graphs read
    forward: Any = None
    backward: Any = None
    has_input_grad: bool = False


class Graphs:
    def __init__(self, layers: Layers, adapters: Adapters, most_tokens: int) -> None:
        self.layers, self.adapters, self.most_tokens = layers, adapters, most_tokens
        self.recordings: dict[tuple[int, int, bool], _Recording] = {}
        self.address = self.replays = 0

    def run(self, hidden: Tensor, tokens: DeviceBatch) -> Tensor:
        rows, count = tokens.rows, len(hidden)
        room = max(1 << len(rows.lengths).bit_length(), _FEWEST_ROWS)  # with the padding's row
        shape = (count, len(rows.lengths), True) if rows.is_dense else (padded_count(count), room, False)
        if shape[0] > self.most_tokens or shape[1] > MOST_ROWS or not torch.is_grad_enabled():
            return self.layers(hidden, tokens)
        if self.address != self.adapters.flat.data_ptr():  # ZeRO moves them when it gets an optimizer
            self._start(hidden)
        if (recording := self.recordings.get(shape)) is None:
            # Nothing may compile in a recording. The first pass compiles our kernels, and each dense shape cuDNN's.
            compiles, padded = rows.is_dense or not self.recordings, _padded(tokens, *shape)
            out = self.layers(pad(hidden, (0, 0, 0, shape[0] - count)), padded) if compiles else None
            recording = self.recordings[shape] = _Recording(padded)
            if out is not None:
                return out[:count]
        _refill(recording.tokens, tokens)
        if recording.backward is None and not self._record(recording, shape[0]):
            return self.layers(hidden, tokens)
        self.replays += 1
        return _Replay.apply(hidden, recording, self.inputs[: shape[0]], self.passing[: shape[0]])

    def _start(self, like: Tensor) -> None:
        self.recordings, self.pool, self.stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream(like.device)
        # `passing` holds the layers' output, then its gradient, and then the input's.
        self.inputs, self.passing = (like.new_zeros(self.most_tokens, like.shape[1]) for _ in range(2))
        self.address = self.adapters.flat.data_ptr()

    def _record(self, recording: _Recording, count: int) -> bool:
        """Recording runs nothing, so a failure leaves the gradient as it was."""
        x, passing = self.inputs[:count].detach().requires_grad_(), self.passing[:count]
        try:
            with self._capture() as forward:
                passing.copy_((out := self.layers(x, recording.tokens)).detach())
            with self._capture() as backward:
                if (dx := torch.autograd.grad(out, x, passing, allow_unused=True)[0]) is not None:
                    passing.copy_(dx)
        except RuntimeError as error:
            if memory_shortage(error):
                raise
            log.warning("CUDA graphs cannot be recorded (%s), so small steps are slower.", first_line(error))
            self.most_tokens, self.recordings = 0, {}
            return False
        recording.forward, recording.backward, recording.has_input_grad = forward, backward, dx is not None
        return True

    @contextmanager
    def _capture(self) -> Iterator[Any]:
        """torch.cuda.graph would also empty the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            # NCCL's watchdog and a stop's copies call CUDA from other threads.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()


def _padded(tokens: DeviceBatch, count: int, rows: int, is_dense: bool) -> DeviceBatch:
    """With tensors of its own. Beyond the padding's row come empty ones."""

    def longer(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(count - len(values), *values.shape[1:])])

    bounds = pad(tokens.rows.bounds, (0, rows + 1 - len(tokens.rows.bounds)), value=count)
    return replace(
        tokens,
        ids=longer(tokens.ids),
        rows=tokens.rows if is_dense else PackedRows((), bounds, count, is_dense),
        angles={kind: (longer(cos), longer(sin)) for kind, (cos, sin) in tokens.angles.items()},
        dropout_keys=None if tokens.dropout_keys is None else longer(tokens.dropout_keys),
    )


def _refill(fixed: DeviceBatch, tokens: DeviceBatch) -> None:
    def read_by_layers(each: DeviceBatch) -> list[Any]:
        return [each.rows.bounds, each.dropout_keys, *(table for pair in each.angles.values() for table in pair)]

    fixed.rows.bounds.fill_(len(fixed.ids))
    for target, source in zip(read_by_layers(fixed), read_by_layers(tokens), strict=True):
        if target is not None:
            target[: len(source)] = source


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, recording: _Recording, inputs: Tensor, passing: Tensor) -> Tensor:
        ctx.recording, ctx.passing, count = recording, passing, len(hidden)
        inputs[:count], inputs[count:] = hidden, 0
        recording.forward.replay()
        return passing[:count].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        passing, count = ctx.passing, len(grad)
        passing[:count], passing[count:] = grad, 0
        ctx.recording.backward.replay()
        return passing[:count].clone() if ctx.recording.has_input_grad else None, None, None, None
