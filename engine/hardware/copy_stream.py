"""A CUDA stream for copies between host and GPU, which run beside the layers' work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class CopyStream:
    """On a CPU, the copies are simply done at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The copies inside start once the compute that has been queued so far is done."""
        if self.stream is None:
            yield
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            yield

    @staticmethod
    def copy(target: Tensor, source: Tensor) -> None:
        """Between host and GPU, on the current stream. With pinned memory, the host does not wait for it."""
        target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Make compute wait for the copies so far. The host does not wait."""
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)
