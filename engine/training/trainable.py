"""All that training changes in a model: the adapters, the trained embedding rows, their gradient and the loss scale."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from engine.model.decoder import Decoder
from engine.parallel.modes.mode import Mode
from engine.parallel.named_tensors import LocalSlice, fill_slices
from engine.training.loss_scaler import LossScaler
from engine.training.setup.model_setup import ModelSetup


class TrainableState:
    """Between calls the gradient is never scaled, so users and their optimizers can read it as it is."""

    def __init__(self, setup: ModelSetup, mode: Mode, decoder: Decoder) -> None:
        """Gives the adapters and the rows their first values. It has no collective."""
        self._mode = mode
        self._decoder = decoder
        self._dtype = setup.dtype
        self._scaler = LossScaler(dynamic=setup.dtype == torch.float16)
        self._batches_seen = 0
        self._gradient_is_clear = True
        # Host copies of `live_values`, while the model computes with other weights than the trained ones.
        self.set_aside: list[Tensor] | None = None
        stored = setup.definition.stored
        self.adapters = decoder.make_adapters(setup.definition)
        self.adapters.initialize(setup.settings.seed, stored.read if stored else None)
        # This rank's part of the trained embedding rows, in fp32. The adapters have a whole copy in `dtype`.
        own_rows = mode.row_sharding.part(decoder.first_rows())
        self.rows = nn.Parameter(own_rows.to(setup.ranks.device, copy=True))

    @property
    def batches_seen(self) -> int:
        """How many batches have added to a gradient, the current one included. It seeds the dropout masks."""
        return self._batches_seen

    @property
    def can_lower_loss_scale(self) -> bool:
        return self._scaler.can_back_off

    def loss_weight(self, divisor: float) -> float:
        """The factor for a batch's summed loss in backward. fp16 divides by `divisor` only afterwards, in fp32."""
        return self._scaler.scale if self._scaler.dynamic else 1 / divisor

    @contextmanager
    def accumulating(self, divisor: float) -> Iterator[Callable[[], None]]:
        """Inside, one batch's backward passes add to the gradient, with `loss_weight(divisor)` on their loss.

        It yields the function that discards what they have added so far. An exception discards it too.
        """
        self.adapters.attach_gradients()
        earlier = self._copy_gradients()
        scale = self.loss_weight(divisor) * divisor

        def begin() -> None:
            self._mode.open_gradient(self.adapters)
            if self._scaler.dynamic:
                # What earlier batches have left must have the same scale as what this one adds.
                for gradient in self._gradients():
                    gradient.mul_(scale)

        def reset() -> None:
            self._restore_gradients(earlier)
            begin()

        self._batches_seen += 1
        self._gradient_is_clear = False
        try:
            begin()
            yield reset
        except BaseException:
            self._restore_gradients(earlier)
            self._batches_seen -= 1
            raise
        if self._scaler.dynamic:
            for gradient in self._gradients():
                gradient.div_(scale)
        self._mode.close_gradient(self.adapters)

    def clear_gradient(self) -> None:
        for gradient in self._gradients():
            gradient.zero_()
        self._gradient_is_clear = True

    def finish_step(self, gradient_was_finite: bool) -> None:
        """Call it after each optimizer step, also after one that was skipped."""
        self.clear_gradient()
        self._scaler.update(gradient_was_finite)

    def refresh_rows(self) -> None:
        """Bring the adapters' copy of the trained embedding rows up to date. Every rank calls it."""
        if self._decoder.row_names.shapes:
            self._mode.row_sharding.whole(self.rows.data.to(self._dtype), out=self.adapters.row_values)

    @contextmanager
    def adapters_zeroed(self) -> Iterator[None]:
        values = self.adapters.flat.data
        kept = values.to("cpu", copy=True)
        values.zero_()
        try:
            yield
        finally:
            values.copy_(kept)

    def live_values(self) -> list[Tensor]:
        return [self.adapters.flat.data, self.rows.data]

    def local_slices(self) -> list[LocalSlice]:
        """This rank's part of the trained weights."""
        adapters, rows = self.set_aside or self.live_values()
        return [
            LocalSlice(self.adapters.names, self._mode.replicas, adapters),
            LocalSlice(self._decoder.row_names, self._mode.row_sharding, rows),
        ]

    def restore_weights(self, tensors: Iterable[tuple[str, Tensor]], source: str) -> None:
        """Every rank passes all of the named tensors. `source` says in an error where they came from."""
        fill_slices(self.local_slices(), tensors, source)
        self.refresh_rows()
        self.clear_gradient()

    def loss_scale_counters(self) -> dict[str, float]:
        return self._scaler.counters()

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        """Takes what `Optimizer.counters` has returned."""
        self._batches_seen = int(counters["batches"])
        self._scaler.restore(counters)

    def _gradients(self) -> list[Tensor]:
        return [self.adapters.gradient, self.adapters.row_gradient]

    def _copy_gradients(self) -> list[Tensor | None]:
        """Host copies, with None for one that is zero. They are zero unless the user accumulates over calls."""
        if self._gradient_is_clear:  # which is known without waiting for the GPU
            return [None for _ in self._gradients()]
        return [gradient.to("cpu", copy=True) if gradient.any() else None for gradient in self._gradients()]

    def _restore_gradients(self, copies: list[Tensor | None]) -> None:
        for gradient, copy in zip(self._gradients(), copies, strict=True):
            if copy is None:
                gradient.zero_()
            else:
                gradient.copy_(copy)
