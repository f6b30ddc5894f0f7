"""Host memory that a GPU can copy to and from beside its work, of exactly the size that is asked for.

torch's own pinned tensors are rounded up to a power of two, and cannot be shared between processes.
"""

import logging
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from engine.errors import first_line

log = logging.getLogger(__name__)

_NO_FILE = -1


class HostMemory:
    """It pins what it hands out until that fails. The rest is pageable."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        self.device = device
        self.pins = device.type == "cuda"
        self._purpose = purpose
        self._pinned_bytes = 0

    def allocate(self, size: int, file: int = _NO_FILE, offset: int = 0) -> Tensor:
        """So many bytes: new zeros, or those of a file in memory, which other processes may map too."""
        mapping = mmap.mmap(file, size, offset=offset)
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if self.pins:
            self._pin(memory, mapping)
        return memory

    def _pin(self, memory: Tensor, mapping: mmap.mmap) -> None:
        # CUDA keeps a failed call's error for its thread, where the next kernel would raise it.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_register, self.device, memory.data_ptr(), len(memory)).exception()
        if error:
            self.pins = False
            # As an error, because only rank 0 shows warnings.
            log.error(
                "Pinning host memory for %s failed after %d MiB (%s). The rest is pageable, which is slower.",
                self._purpose,
                self._pinned_bytes >> 20,
                first_line(error),
            )
            return
        self._pinned_bytes += len(memory)
        weakref.finalize(memory.untyped_storage(), _unregister, self.device, memory.data_ptr(), mapping).atexit = False


def _register(device: torch.device, address: int, size: int) -> None:
    torch.cuda.set_device(device)
    if code := int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
        raise torch.cuda.CudaError(code)


def _unregister(device: torch.device, address: int, mapping: mmap.mmap) -> None:
    """`mapping` is only held until now. If it went first, CUDA would refuse the next memory at that address."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
