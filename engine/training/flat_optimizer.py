"""The optimizer of one flat buffer, which it updates in pieces.

Adapters on experts can have billions of values. bitsandbytes counts a tensor's values in 32 bits, and whatever an
optimizer or a checkpoint makes of a whole tensor would take gigabytes. If the state is kept in host memory, each
piece's visits the GPU for its update, so the result is the same. A piece has one learning rate, so under LoRA+ it
also ends where the rate changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.adapters.buffer import PIECE_VALUES
from engine.config.schema import OptimizerSettings
from engine.hardware.pinning import HostMemory
from engine.training.adam_moments import allocate_moments, moment_names
from engine.weights.bnb import import_bitsandbytes

_SMALLEST_8_BIT = 4096  # bitsandbytes' default


class Piece(NamedTuple):
    start: int  # in the parameter
    values: nn.Parameter
    optimizer: torch.optim.Optimizer  # its own, as bitsandbytes moves all of an optimizer's state to the GPU at once
    peak_rate: float


class FlatOptimizer(torch.optim.Optimizer):
    """A mode sees an optimizer of one parameter, and may replace that with this rank's part. `allocate` follows."""

    def __init__(self, parameter: nn.Parameter, settings: OptimizerSettings) -> None:
        super().__init__([parameter], {"lr": 0.0})
        self.pieces: list[Piece] = []
        self.rate_fraction = 0.0  # of each piece's peak rate, for the next step
        self._settings = settings
        self._is_on_host = False

    @property
    def parameter(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    def allocate(self, peak_rates: Mapping[int, float], on_host: bool) -> None:
        """Optimizers make their state in the first step. Made now, it is there during the memory check.

        Each of `peak_rates` holds from its position in the parameter on. They are in order, and the first is at 0.
        """
        self._is_on_host = on_host
        memory = HostMemory(self.parameter.device, "the optimizer's state")
        size = len(self.parameter)
        starts = sorted({*range(0, size, PIECE_VALUES), *peak_rates})
        rate = peak_rates[0]
        for start, stop in pairwise([*starts, size]):
            rate = peak_rates.get(start, rate)
            values = nn.Parameter(self.parameter.data[start:stop])
            piece = Piece(start, values, _make_torch_optimizer(self._settings, values, size), rate)
            allocate_moments(piece.optimizer, values)
            if on_host:
                _move_state(piece, memory)
            self.pieces.append(piece)

    def step(self, closure: Any = None) -> Any:
        gradient = self.parameter.grad
        if gradient is None:
            return
        for piece in self.pieces:
            piece.values.grad = gradient[piece.start : piece.start + len(piece.values)]
            piece.optimizer.param_groups[0]["lr"] = piece.peak_rate * self.rate_fraction
            with self._state_on_device(piece):
                piece.optimizer.step()
            # The view would keep a mode's temporary gradient alive.
            piece.values.grad = None

    @contextmanager
    def _state_on_device(self, piece: Piece) -> Iterator[None]:
        names = moment_names(piece.optimizer, piece.values) if self._is_on_host else []
        if not names:
            yield
            return
        state = piece.optimizer.state[piece.values]
        on_host = {name: state[name] for name in names}
        state.update({name: values.to(piece.values.device, copy=True) for name, values in on_host.items()})
        yield
        # The host waits for these copies, so a checkpoint never reads half of one.
        state.update({name: values.copy_(state[name]) for name, values in on_host.items()})


def _move_state(piece: Piece, memory: HostMemory) -> None:
    for name in moment_names(piece.optimizer, piece.values):
        state = piece.optimizer.state[piece.values]
        state[name] = memory.allocate(state[name].nbytes).view(state[name].dtype).copy_(state[name])


def _make_torch_optimizer(settings: OptimizerSettings, values: nn.Parameter, part_size: int) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD([values], weight_decay=settings.weight_decay, foreach=False)
    options: dict[str, Any] = {
        "betas": (settings.adam_beta1, settings.adam_beta2),
        "eps": settings.adam_epsilon,
        "weight_decay": settings.weight_decay,
    }
    if settings.optimizer == "adamw":
        return torch.optim.AdamW([values], fused=True, **options)
    # bitsandbytes keeps a small tensor's state in fp32. That must not depend on where the pieces are cut.
    smallest = 0 if part_size >= _SMALLEST_8_BIT else _SMALLEST_8_BIT
    return import_bitsandbytes().optim.AdamW8bit([values], min_8bit_size=smallest, **options)
