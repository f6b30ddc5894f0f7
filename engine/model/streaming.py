"""Frozen weights that stay in host memory, and are copied to the GPU for each use. They are never copied back.

Layers take turns in two buffers: while one is in use, the next is copied into the other. The embedding and the LM head
are several times as large as a layer, so they get no buffer. Their copies take memory that backward needs only later.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from engine.hardware.copy_stream import CopyStream
from engine.model.decoder import Decoder
from engine.weights.unit import FrozenUnit

BUFFERS = 2


@functools.cache
def streamed_layers(layers: range, count: int) -> tuple[int, ...]:
    """They are spread out, so that a copy also hides behind the resident layers before it.

    A larger count only adds layers, so ranks with unlike GPUs need no more host memory than the smallest does.
    """
    by_reversed_bits = sorted(range(len(layers)), key=lambda index: f"{index:032b}"[::-1])
    return tuple(sorted(layers[index] for index in by_reversed_bits[:count]))


def units_to_stream(decoder: Decoder, count: int) -> dict[str, FrozenUnit]:
    """By names that are the same on every rank. The embedding and the LM head go to the host with the first layer."""
    if count == 0:
        return {}
    numbers = streamed_layers(range(decoder.layers[0].number, decoder.layers[-1].number + 1), count)
    units: dict[str, FrozenUnit] = {
        decoder.spec.layer_name(layer.number): layer for layer in decoder.layers if layer.number in numbers
    }
    for module in decoder.spec.embeddings_of(decoder.is_first, decoder.is_last):
        units[decoder.spec.owner_of(module)] = decoder.embedding_weight(module)
    return {name: unit for name, unit in units.items() if unit.layout.bytes}


def read_to_host(decoder: Decoder, unit: FrozenUnit, memory: Tensor) -> None:
    """A layer is made on the GPU, which quantizes faster, and exactly as it does for a resident layer."""
    if unit not in decoder.layers:
        decoder.read_weights(unit, memory)
        return
    buffer = torch.empty_like(memory, device=decoder.device)
    decoder.read_weights(unit, buffer)
    memory.copy_(buffer)


def start_streaming(decoder: Decoder, on_host: Mapping[FrozenUnit, Tensor]) -> None:
    """From now on, these units get their weights from those bytes."""
    for unit, memory in on_host.items():
        unit.frozen = nn.Parameter(memory.view(torch.float32), requires_grad=False)
        unit.copy_in = functools.partial(_copy_for_one_use, unit.frozen.data, decoder.device)
    layers = [layer for layer in decoder.layers if layer in on_host]
    if layers:
        buffers = DoubleBuffer([layer.frozen.data for layer in layers], decoder.device)
        for index, layer in enumerate(layers):
            layer.copy_in = functools.partial(buffers.fetch, index)


def _copy_for_one_use(on_host: Tensor, device: torch.device, in_backward: bool) -> Tensor:
    weights = torch.empty_like(on_host, device=device)
    CopyStream.copy(weights, on_host)
    return weights


class DoubleBuffer(CopyStream):
    """A layer always lands in the same buffer, so a view that its forward has saved is right again in its backward."""

    def __init__(self, on_host: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(device)
        self._on_host = on_host
        size = max(map(len, on_host))
        self._buffers = [torch.empty(size, dtype=torch.float32, device=device) for _ in on_host[:BUFFERS]]
        self._occupants: list[int | None] = [None] * len(self._buffers)

    def fetch(self, index: int, in_backward: bool) -> Tensor:
        """The weights of the `index`th streamed layer. They are there until another layer is fetched."""
        weights = self._start_copy(index)
        self.wait()
        following = index - 1 if in_backward else index + 1
        if 0 <= following < len(self._on_host):
            self._start_copy(following)
        return weights

    def _start_copy(self, index: int) -> Tensor:
        """Unless the layer is still in its buffer, as those at both ends are when the passes turn round."""
        source = self._on_host[index]
        weights = self._buffers[index % BUFFERS][: len(source)]
        if self._occupants[index % BUFFERS] != index:
            with self.copying():
                self.copy(weights, source)
            self._occupants[index % BUFFERS] = index
        return weights
