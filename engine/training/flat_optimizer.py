"""The optimizer of one flat buffer, which it updates in pieces.

Adapters on experts can have billions of values. bitsandbytes counts a tensor's values in 32 bits, and whatever an
optimizer or a checkpoint makes of a whole tensor would take gigabytes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine.config.schema import OptimizerSettings
from engine.training.adam_moments import allocate_moments
from engine.weights.bnb import import_bitsandbytes

# A multiple of an 8-bit optimizer's block, so the pieces do not change the result.
_PIECE_VALUES = 1 << 26


class FlatOptimizer(torch.optim.Optimizer):
    """A mode sees an optimizer of one parameter, and may replace that with this rank's part. `allocate` follows."""

    of_pieces: torch.optim.Optimizer

    def __init__(self, parameter: nn.Parameter, settings: OptimizerSettings) -> None:
        super().__init__([parameter], {"lr": 0.0})
        self._settings = settings

    @property
    def parameter(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    def allocate(self) -> None:
        """Optimizers make their state in the first step. Made now, it is there during the memory check."""
        pieces = [nn.Parameter(values) for values in self.parameter.data.split(_PIECE_VALUES)]
        self.of_pieces = _make_torch_optimizer(self._settings, pieces)
        for piece in pieces:
            allocate_moments(self.of_pieces, piece)

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Each with the place in the parameter where it starts."""
        for number, piece in enumerate(self.of_pieces.param_groups[0]["params"]):
            yield number * _PIECE_VALUES, piece

    def step(self, closure: Any = None) -> Any:
        gradient = self.parameter.grad
        if gradient is None:
            return
        for start, piece in self.pieces():
            piece.grad = gradient[start : start + len(piece)]
        self.of_pieces.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.of_pieces.step()
        # The views would keep a mode's temporary gradient alive.
        self.of_pieces.zero_grad()


def _make_torch_optimizer(settings: OptimizerSettings, pieces: list[nn.Parameter]) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        # With `foreach`, weight decay would copy all pieces of the gradient at once.
        return torch.optim.SGD(pieces, weight_decay=settings.weight_decay, foreach=False)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(pieces, weight_decay=settings.weight_decay, fused=True)
    return import_bitsandbytes().optim.AdamW8bit(pieces, weight_decay=settings.weight_decay)
