"""What trains: named fp32 tensors in one flat buffer, so that a step needs one reduction and one update."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.adapters.lora import Lora, a_name
from engine.weights.unit import round_up

# Flat buffers come in whole blocks of this many values on each rank: 8-bit optimizers and the norm work on such blocks.
FLAT_BLOCK = 256
# The optimizer updates a buffer this many values at a time. They are whole blocks, so that does not change the result.
PIECE_VALUES = 1 << 26


class FlatLayout:
    """The names and shapes of the tensors in a flat fp32 buffer that `parts` ranks can split evenly."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], parts: int) -> None:
        self.shapes = shapes
        self.starts = {}
        end = 0
        for name, shape in shapes.items():
            self.starts[name] = end
            end += math.prod(shape)
        self.size = round_up(max(end, 1), FLAT_BLOCK * parts)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[self.starts[name] : self.starts[name] + math.prod(shape)].view(shape)
            for name, shape in self.shapes.items()
        }


def zero_gradient(size: int, device: torch.device, trains: bool) -> Tensor:
    """In a model that never trains, it takes no memory."""
    if trains:
        return torch.zeros(size, dtype=torch.float32, device=device)
    return torch.zeros(1, dtype=torch.float32, device=device).expand(size)


class AdapterKind(NamedTuple):
    """What the layers are built for. Runs that differ only in their optimizer or their seed are of one kind."""

    lora: Lora
    modules: frozenset[str]  # those with an adapter, in the whole model


_NO_ROWS = FlatLayout({}, 1)


class Adapters:
    """One run's As and Bs on this rank. They are whole, fp32 and backed by real storage at all times, in every mode."""

    BYTES_PER_VALUE = 8  # itself and its gradient

    def __init__(
        self,
        lora: Lora,
        names: FlatLayout,
        device: torch.device,
        trains: bool = True,
        kind: int = 0,
        row_names: FlatLayout = _NO_ROWS,
        row_dtype: torch.dtype = torch.float32,
    ) -> None:
        """`kind` counts among those that the layers are built for."""
        self.lora = lora
        self.kind = kind
        self.names = names
        self.flat = nn.Parameter(torch.zeros(names.size, dtype=torch.float32, device=device))
        self.gradient = zero_gradient(names.size, device, trains)
        self.gradients = names.views(self.gradient)
        self.parameters = {name: nn.Parameter(view) for name, view in names.views(self.flat.data).items()}
        self.attach_gradients()
        # The run's trained embedding rows, in the compute type. They are refreshed from an fp32 copy after each step.
        self.row_values = torch.zeros(row_names.size, dtype=row_dtype, device=device)
        self.row_gradient = zero_gradient(row_names.size, device, trains)
        self.rows = row_names.views(self.row_values)
        self.row_gradients = row_names.views(self.row_gradient)

    @staticmethod
    def bytes_per_row_value(dtype: torch.dtype) -> int:
        return dtype.itemsize + 4

    def __contains__(self, module: str) -> bool:
        return a_name(module) in self.parameters or a_name(module, embedding=True) in self.parameters

    def initialize(self, seed: int, stored: Callable[[str], Tensor] | None) -> None:
        """PEFT's distributions. Each tensor has its own generator, so its values do not depend on the layout."""
        for name, parameter in self.parameters.items():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            values = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            if stored:
                parameter.data.copy_(stored(name))
            elif name.endswith("lora_A.weight"):
                bound = parameter.shape[1] ** -0.5
                parameter.data.copy_(values.uniform_(-bound, bound, generator=generator))
            elif name.endswith("lora_embedding_B"):
                parameter.data.copy_(values.normal_(generator=generator))

    def stack(self, flat: Tensor, names: Sequence[str]) -> Tensor:
        """Adjacent As or Bs in `flat`, or their gradients, as one matrix."""
        rows, columns = self.names.shapes[names[-1]]
        start = self.names.starts[names[0]]
        end = self.names.starts[names[-1]] + rows * columns
        return flat.data[start:end].view(-1, columns)

    def attach_gradients(self) -> None:
        """Passes add into the flat gradient. A torch optimizer's zero_grad() detaches it, meaning zero."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not self.gradients[name]:
                given = parameter.grad
                parameter.grad = self.gradients[name].zero_() if given is None else self.gradients[name].copy_(given)

    def follow_flat(self) -> None:
        """Call after an engine has moved the flat parameter into a buffer of its own."""
        for name, view in self.names.views(self.flat.data).items():
            self.parameters[name].data = view
