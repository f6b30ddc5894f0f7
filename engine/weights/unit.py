"""The unit that a parallel mode replicates, shards, streams or leaves to another stage: a layer or an embedding.

A unit keeps all its frozen tensors in one flat parameter. It is typed fp32 whatever the bytes mean, because sharding
engines move floats unchanged but mishandle integers and mixed types. The parameter is looked up at each call, since
those engines swap and free its storage.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_ALIGNMENT = 256  # bytes

Field = tuple[tuple[int, ...], torch.dtype]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class BufferLayout:
    """Where each named tensor lies in a flat buffer of bytes."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.bytes = 0
        self._places = {}
        self._dtypes = {dtype for _, dtype in fields.values()}
        for name, (shape, dtype) in fields.items():
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            self._places[name] = (dtype, shape, strides, self.bytes // dtype.itemsize)
            self.bytes += round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)

    def start_of(self, name: str) -> int:
        """In values of the tensor's own type."""
        return self._places[name][-1]

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """One call into torch for each, since a quantized layer has dozens."""
        typed = {dtype: buffer.data.view(dtype) for dtype in self._dtypes}
        offsets = {dtype: view.storage_offset() for dtype, view in typed.items()}
        return {
            name: typed[dtype].as_strided(shape, strides, offsets[dtype] + start)
            for name, (dtype, shape, strides, start) in self._places.items()
        }


class FrozenUnit(nn.Module):
    """A module whose frozen bytes are only sure to be there during its own forward and backward."""

    frozen: nn.Parameter  # the parallel mode allocates it

    def __init__(self, layout: BufferLayout) -> None:
        super().__init__()
        self.layout = layout
        # If `frozen` is in host memory, this brings it to the GPU. It is told whether backward asks.
        self.copy_in: Callable[[bool], Tensor] | None = None
        self._zeros_on: torch.device | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._zeros_on:
            # Calling `forward` itself skips the hooks in which a sharding engine gathers the weights.
            return self.forward(*arguments)
        return super().__call__(*arguments)

    def allocate(self, device: torch.device, shards: int = 1) -> None:
        size = round_up(self.layout.bytes, shards * _ALIGNMENT) // 4
        self.frozen = nn.Parameter(torch.empty(size, dtype=torch.float32, device=device), requires_grad=False)

    def use_zeros(self, device: torch.device | None) -> None:
        """Until it is called with None, zeros on that device take the weights' place, so no other rank is needed."""
        self._zeros_on = device

    def weights(self, in_backward: bool = False) -> Tensor:
        if self._zeros_on:
            return torch.zeros(self.layout.bytes // 4, dtype=torch.float32, device=self._zeros_on)
        return self.copy_in(in_backward) if self.copy_in else self.frozen
