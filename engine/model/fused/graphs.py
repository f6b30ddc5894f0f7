"""CUDA graphs of all the layers' forward and backward, for micro-batches so small that Python would be the limit.

A graph has fixed shapes, so micro-batches are padded (padding.py). The embedding and the LM head stay outside, so any
loss works. All graphs share one pool of memory, as each forward is followed by its own backward. A graph holds its
adapters' address, so each of a sweep's adapters has recordings of its own.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.adapters.buffer import Adapters
from engine.errors import first_line, memory_shortage
from engine.layers.batch import DeviceBatch
from engine.layers.cost import BatchShape, HasRoom
from engine.model.fused.padding import MOST_ROWS, GraphShape, padded_batch, refill

log = logging.getLogger(__name__)

# Shared prefixes give a shape one more size to differ in, and each recording takes memory of its own.
_MOST_SHARING_RECORDINGS = 32
# Fitted to benchmarks/memory.py.
_GAPS_IN_POOL = 0.2
_GRAPHS_OWN_BYTES = 256 << 20

Layers = Callable[[Tensor, DeviceBatch], Tensor]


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
        self,
        layers: Layers,
        most_tokens: int,
        reads_ids: bool = False,
        has_room: HasRoom | None = None,
        kernels_vary: bool = False,
    ) -> None:
        """With `kernels_vary`, the layers choose their kernels by the number of tokens."""
        self.layers = layers
        self.reads_ids = reads_ids
        self.kernels_vary = kernels_vary
        self.most_tokens = most_tokens
        self.recordings: dict[GraphShape, _Recording] = {}
        self.replays = 0
        self._has_room = functools.cache(has_room or (lambda _: False))
        self._pool: _Pool | None = None

    def run(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        shape = GraphShape.of(batch)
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
            padded = padded_batch(batch, shape)
            out = None
            if self._needs_warm_up(shape):
                out = self.layers(pad(hidden, (0, 0, 0, shape.tokens - len(hidden))), padded)
            self.recordings[shape] = _Recording(padded)
            if out is not None:
                return out[: len(hidden)]
        recording = self.recordings[shape]
        refill(recording.batch, batch, shape)
        if self.reads_ids:
            recording.batch.ids[: len(batch.ids)] = batch.ids
        if recording.backward is None and not self._record(recording, pool):
            return self.layers(hidden, batch)
        self.replays += 1
        return _Replay.apply(hidden, recording, pool.inputs[: shape.tokens], pool.results[: shape.tokens])

    def _needs_warm_up(self, shape: GraphShape) -> bool:
        """Whether it may use a kernel for the first time, which must not happen in a recording.

        That compiles the kernel, or makes a cuBLAS handle or a cached tensor. cuDNN compiles each dense shape. Shared
        prefixes have kernels of their own.
        """
        alike = [other for other in self._recorded_for(shape.adapters) if bool(other.repeated) == bool(shape.repeated)]
        if self.kernels_vary:
            alike = [other for other in alike if other.tokens == shape.tokens]
        return shape.is_dense or not alike

    def _shape_for_prefixes(self, batch: DeviceBatch) -> GraphShape | None:
        """Its own while there is room for one more recording, and after that the smallest that it fits into."""
        recorded = [other for other in self._recorded_for(batch.adapters) if other.repeated]
        if len(recorded) == _MOST_SHARING_RECORDINGS:
            return min((other for other in recorded if other.holds(batch)), default=None)
        shape = GraphShape.of(batch)
        for_costs = BatchShape(shape.tokens, shape.rows, shape.tokens, shape.tokens, repeated=shape.repeated)
        return shape if self._has_room(for_costs) else None

    def _recorded_for(self, adapters: Adapters) -> list[GraphShape]:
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
