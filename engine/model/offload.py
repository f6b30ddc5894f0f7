"""Layer inputs that wait on the host between forward and backward, in a bounded pool that is reused.

Copies run on a stream of their own. The compute stream waits for them explicitly, and only then lets go of a tensor:
with `record_stream` instead, the GPU's peak would depend on how far Python has run ahead.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engine.errors import first_line

log = logging.getLogger(__name__)

# A power of two, since torch rounds pinned memory up to one. Pages fit tensors of any length with little waste.
PAGE_BYTES = 4 << 20


class HostPool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.pinned = device, device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.pages: list[Tensor] = []
        self.free: list[Tensor] = []

    def reserve(self, size: int) -> None:
        """Grow to `size` bytes, and take back the pages of any pass that was abandoned."""
        while (len(self.pages) + 1) * PAGE_BYTES <= size:
            try:
                self.pages.append(torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self.pinned))
            except RuntimeError as error:
                if not self.pinned:
                    raise
                self.pinned = False
                log.warning(
                    "Pinning host memory failed after %d MiB (%s). Offloading goes on in pageable memory, "
                    "which is slower.", len(self.pages) * PAGE_BYTES >> 20, first_line(error),
                )  # fmt: skip
        self.free = list(self.pages)

    def park(self, tensor: Tensor) -> "Parked | None":
        """Start copying to the host; keep `tensor` until `wait`. If the pool is full, it stays on the GPU."""
        count = -(-tensor.nbytes // PAGE_BYTES)
        if count > len(self.free):
            return None
        parked = Parked(self, [self.free.pop() for _ in range(count)], tensor.shape, tensor.dtype)
        with self.copying():
            for on_gpu, on_host in parked.pieces(tensor.detach().contiguous()):
                on_host.copy_(on_gpu, non_blocking=True)
        return parked

    @contextmanager
    def copying(self) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            yield

    def wait(self) -> None:
        """Make compute wait for the copies so far. The host does not wait."""
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)


class Parked:
    def __init__(self, pool: HostPool, pages: list[Tensor], shape: torch.Size, dtype: torch.dtype) -> None:
        self.pool, self.pages, self.shape, self.dtype = pool, pages, shape, dtype
        self.arriving: Tensor | None = None

    def pieces(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for piece, page in zip(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES), self.pages, strict=True):
            yield piece, page[: len(piece)]

    def call_back(self) -> Tensor:
        """Start the copy to the GPU."""
        if self.arriving is None:
            self.arriving = torch.empty(self.shape, dtype=self.dtype, device=self.pool.device)
            with self.pool.copying():
                for on_gpu, on_host in self.pieces(self.arriving):
                    on_gpu.copy_(on_host, non_blocking=True)
            # The next copy into these pages is queued behind this one.
            self.pool.free += self.pages
        return self.arriving

    def take(self) -> Tensor:
        tensor = self.call_back()
        self.pool.wait()
        return tensor
