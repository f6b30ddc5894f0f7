"""The trained weights as they were before step 1. With init_adapter or new tokens, those are not the base's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from engine.training.model import Model


class StartingWeights:
    """They are kept on the host. Every rank makes the same calls."""

    def __init__(self, model: Model) -> None:
        """Make it before any step, and before a checkpoint is restored."""
        self._trainable = model.trainable
        self._start = self._host_copies()

    def load(self) -> None:
        """The model loses its own weights."""
        self._write(self._start)
        self._trainable.refresh_rows()

    @contextmanager
    def in_use(self, changing_state: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Inside, the model computes as before step 1, while a checkpoint still gets its trained weights.

        A signal may save one at any time outside `changing_state`.
        """
        trained = self._host_copies()
        with changing_state():
            self._trainable.set_aside = trained
        self.load()
        yield
        self._write(trained)
        self._trainable.refresh_rows()
        with changing_state():
            self._trainable.set_aside = None

    def _host_copies(self) -> list[Tensor]:
        return [values.to("cpu", copy=True) for values in self._trainable.live_values()]

    def _write(self, copies: Sequence[Tensor]) -> None:
        for values, copy in zip(self._trainable.live_values(), copies, strict=True):
            values.copy_(copy)
