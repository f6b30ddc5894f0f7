"""Dynamic loss scaling, which keeps fp16 gradients clear of both underflow and overflow.

The scale multiplies the summed loss, not the mean. A token's gradient then has the same size in any batch, so one
first scale suits all runs, and none loses its first steps to finding it.
"""

from dataclasses import dataclass

_FIRST_SCALE, _SMALLEST, _LARGEST = 2.0**5, 2.0**-14, 2.0**24
_GROWTH_INTERVAL = 1000


@dataclass
class LossScaler:
    """Every rank sees the same gradient norm, so every rank's scaler moves alike."""

    dynamic: bool
    scale: float = 1.0
    good_steps: int = 0

    def __post_init__(self) -> None:
        self.scale = _FIRST_SCALE if self.dynamic else 1.0

    @property
    def can_back_off(self) -> bool:
        return self.dynamic and self.scale > _SMALLEST

    def update(self, finite: bool) -> None:
        if not finite and self.can_back_off:
            # Each overflow costs a batch, so a scale that has never worked falls faster.
            self.scale /= 2 if self.good_steps else 4
        self.good_steps = self.good_steps + 1 if finite else 0
        if self.dynamic and self.good_steps >= _GROWTH_INTERVAL:
            self.scale, self.good_steps = min(self.scale * 2, _LARGEST), 0
