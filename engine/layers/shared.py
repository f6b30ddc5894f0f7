"""Tensors that pass from one layer to later ones beside the residual stream, such as keys and values to use again.

Each is `[tokens, width]` in the compute type, with any stride between its rows, and has one name in the whole model.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

# Some of a micro-batch's tokens: a span, or their indices.
Tokens = slice | Tensor


@dataclass(frozen=True, eq=False)
class Shared:
    """Those of one layer in one pass. The layer makes them inputs and outputs of its autograd node."""

    values: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # from the later layers
    given: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # for each span of tokens
    tokens: Tokens | None = None

    def read(self, name: str) -> Tensor:
        """In forward, recompute or backward. Other layers read it too, so it must not be overwritten."""
        value = self.values[name]
        return value if self.tokens is None else value[self.tokens]

    def write(self, name: str, value: Tensor) -> None:
        """In forward. It stays until backward under any policy, so it should not be a view of a wider tensor."""
        assert self.tokens is None, "a part that runs in chunks cannot write"
        self.values[name] = value

    def gradient(self, name: str) -> Tensor:
        """In the backward of the part that wrote it: the sum over all who read it. It must not be overwritten."""
        return self.gradients[name]

    def give_gradient(self, name: str, gradient: Tensor) -> None:
        """In the backward of a part that read it, once. Autograd takes the tensor over."""
        chunks = self.given[name]
        if not isinstance(self.tokens, Tensor):
            chunks.append(gradient)
            return
        if not chunks:
            chunks.append(gradient.new_zeros(self.values[name].shape))
        chunks[0].index_copy_(0, self.tokens, gradient)

    def chunk(self, tokens: Tokens) -> "Shared":
        """Backward must take the chunks in order."""
        return replace(self, tokens=tokens)

    def of_member(self, tokens: slice) -> "Shared":
        """For one micro-batch of a group. The layer gathers what that one writes and gives."""
        if self is NOTHING_SHARED:
            return self
        values = {name: value[tokens] for name, value in self.values.items()}
        return Shared(values, {name: gradient[tokens] for name, gradient in self.gradients.items()})

    def take_given(self, name: str) -> Tensor:
        chunks = self.given.pop(name)
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


NOTHING_SHARED = Shared({})
