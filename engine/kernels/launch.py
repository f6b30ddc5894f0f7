"""What the code that launches kernels shares: sizes of grids and blocks, and what the installed Triton can do."""

from typing import Any

import triton
from torch import Tensor
from torch.torch_version import TorchVersion


@triton.jit
def _nothing():
    pass


# With TRITON_INTERPRET=1, kernels run in Python on the CPU.
IS_INTERPRETED = not isinstance(_nothing, triton.JITFunction)
HAS_TENSOR_DESCRIPTORS = TorchVersion(triton.__version__) >= "3.4"


def cdiv(count: int, size: int) -> int:
    """Division that rounds up. Triton's own helpers take microseconds, and a layer needs a hundred calls."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def tensor_descriptor(matrix: Tensor, tile_rows: int, tile_columns: int) -> Any:
    """Through it, a kernel has Hopper's tensor memory accelerator (TMA) load and store tiles."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(matrix, [tile_rows, tile_columns])
