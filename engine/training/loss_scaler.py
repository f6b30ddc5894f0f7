"""Dynamic loss scaling, which keeps fp16 gradients clear of both underflow and overflow.

The scale multiplies the summed loss, not the mean. A token's gradient then has the same size in any batch, so one
first scale suits all runs, and none loses its first steps to finding it.
"""

from collections.abc import Mapping

_FIRST_SCALE = 2.0**5
_SMALLEST_SCALE = 2.0**-14
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 1000  # steps without an overflow


class LossScaler:
    """Every rank sees the same gradient norm, so every rank's scaler moves alike."""

    def __init__(self, dynamic: bool) -> None:
        """The scale of one that is not `dynamic` stays 1."""
        self.dynamic = dynamic
        self.scale = _FIRST_SCALE if dynamic else 1.0
        self._good_steps = 0

    @property
    def can_back_off(self) -> bool:
        return self.dynamic and self.scale > _SMALLEST_SCALE

    def update(self, finite: bool) -> None:
        """Call it after each step, with whether the gradient was finite."""
        if not finite:
            if self.can_back_off:
                # Each overflow costs a batch, so a scale that has never worked falls faster.
                self.scale /= 2 if self._good_steps else 4
            self._good_steps = 0
            return
        self._good_steps += 1
        if self.dynamic and self._good_steps >= _GROWTH_INTERVAL:
            self.scale = min(self.scale * 2, _LARGEST_SCALE)
            self._good_steps = 0

    def counters(self) -> dict[str, float]:
        """What a checkpoint stores."""
        return {"loss_scale": self.scale, "good_steps": self._good_steps} if self.dynamic else {}

    def restore(self, counters: Mapping[str, float]) -> None:
        """A checkpoint that was not trained in fp16 has no scale, so the first scale stays."""
        if self.dynamic and "loss_scale" in counters:
            self.scale = counters["loss_scale"]
            self._good_steps = int(counters["good_steps"])
