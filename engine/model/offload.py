"""Layer inputs that wait on the host between forward and backward, in a bounded pool of pages that is reused.

Copies run on a stream of their own. The compute stream waits for them explicitly, and only then lets go of a tensor:
with `record_stream` instead, the GPU's peak would depend on how far Python has run ahead.
"""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from engine.errors import first_line
from engine.hardware.copy_stream import CopyStream
from engine.weights.unit import round_up

log = logging.getLogger(__name__)

# A power of two, since torch rounds pinned memory up to one. Pages fit tensors of any length with little waste.
PAGE_BYTES = 4 << 20
# While a layer runs its backward, its own input is back on the GPU and the next layer's is on its way.
INPUTS_ON_GPU = 2


def host_bytes(tensor_bytes: int) -> int:
    return round_up(tensor_bytes, PAGE_BYTES)


class HostPool(CopyStream):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.pinned = device.type == "cuda"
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
                # As an error, because only rank 0 shows warnings.
                log.error(
                    "Pinning host memory failed after %d MiB (%s). Offloading continues in pageable memory, "
                    "which is slower.",
                    len(self.pages) * PAGE_BYTES >> 20,
                    first_line(error),
                )
        self.free = list(self.pages)

    def offload(self, tensor: Tensor) -> "OffloadedTensor | None":
        """Start copying to the host; keep `tensor` until `wait`. None if the pool is full."""
        count = host_bytes(tensor.nbytes) // PAGE_BYTES
        if count > len(self.free):
            return None
        offloaded = OffloadedTensor(self, [self.free.pop() for _ in range(count)], tensor.shape, tensor.dtype)
        with self.copying():
            for on_gpu, on_host in offloaded.by_page(tensor.detach().contiguous()):
                self.copy(on_host, on_gpu)
        return offloaded


class OffloadedTensor:
    def __init__(self, pool: HostPool, pages: list[Tensor], shape: torch.Size, dtype: torch.dtype) -> None:
        self._pool = pool
        self._pages = pages
        self._shape = shape
        self._dtype = dtype
        self._on_gpu: Tensor | None = None

    def by_page(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk, page in zip(tensor.view(-1).view(torch.uint8).split(PAGE_BYTES), self._pages, strict=True):
            yield chunk, page[: len(chunk)]

    def prefetch(self) -> Tensor:
        """Start the copy to the GPU."""
        if self._on_gpu is None:
            self._on_gpu = torch.empty(self._shape, dtype=self._dtype, device=self._pool.device)
            with self._pool.copying():
                for on_gpu, on_host in self.by_page(self._on_gpu):
                    self._pool.copy(on_gpu, on_host)
            # The next copy into these pages is queued behind this one.
            self._pool.free += self._pages
        return self._on_gpu

    def fetch(self) -> Tensor:
        tensor = self.prefetch()
        self._pool.wait()
        return tensor


class OffloadedInputs:
    """The InputStack of one micro-batch."""

    def __init__(self, pool: HostPool) -> None:
        self._pool = pool
        self._stack: list[OffloadedTensor] = []

    def push(self, x: Tensor) -> bool:
        offloaded = self._pool.offload(x)
        if offloaded is not None:
            self._stack.append(offloaded)
        return offloaded is not None

    def wait(self) -> None:
        self._pool.wait()

    def pop(self) -> Tensor:
        x = self._stack.pop().fetch()
        if self._stack:
            self._stack[-1].prefetch()  # beside this layer's backward
        return x
