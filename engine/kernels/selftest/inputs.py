"""The sizes of the self-test's inputs, and where their values come from."""

from collections.abc import Callable

from torch import Tensor

TOKENS = 3
# These are a 7B model's sizes, since a kernel's use of registers and shared memory depends on them.
HIDDEN = 4096
VOCAB = 32000
RANK = 16

# Makes a random tensor of the given shape, on the device and in the type under test.
Random = Callable[..., Tensor]
