"""A micro-batch on the device. It carries all that varies from one pass to the next, so layers hold none of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.data.packing import MicroBatch
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.split_rows import SplitRows
from engine.layers.cache.passes import Decode, Past, Prefill
from engine.layers.experts.balance import BalancingLoss
from engine.layers.rotary import Angles
from engine.layers.shared import NOTHING_SHARED, Shared, Tokens

# What a layer holds between its forward and its backward: all its activations, its input, or its input on the host.
Policy = Literal["keep", "recompute", "offload"]
# Layers skip unscored tokens only up to this share of scored ones. Gathering more would save no memory.
MOST_NEEDED_SHARE = 0.75


class InputStack(Protocol):
    """Where the inputs of layers wait on the host. Backward takes them in the opposite order."""

    def push(self, x: Tensor) -> bool:
        """Start the copy to the host. False if there is no room, and x has to stay on the GPU."""

    def wait(self) -> None:
        """After this, what was pushed may be freed."""

    def pop(self) -> Tensor: ...


class TokenLoss(Protocol):
    """A loss, as a function of one micro-batch's per-token log-probabilities."""

    # The derivative by every log-probability, if it is known ahead. Then one pass over the logits is enough.
    uniform_weight: float | None
    temperature: float  # divides the logits, after any soft cap

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        """Take the log-probabilities. Return the derivative by each to ask for a second pass."""


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """Rows are packed one after another with no padding, so activations are `[tokens, features]`."""

    micro_batch: MicroBatch
    ids: Tensor
    positions: Tensor  # of each token within its row
    segments: Segments
    angles: Mapping[str, Angles]  # for each type of RoPE that the layers use
    scored: Tensor  # the indices of the tokens whose next token is trained on
    targets: Tensor  # those next tokens
    adapters: Adapters
    dropout_keys: Tensor | None  # one for each token, if LoRA's dropout is on
    policies: Mapping[int, Policy]  # by the layer's number in the model
    offloaded: InputStack
    # The scored tokens in order, each once. Work that no other token reads is done only for them. None means all.
    needed: Tensor | None = None
    loss: TokenLoss | None = None  # the sampler has none, and gets logits
    shared: Shared = NOTHING_SHARED  # a layer that reads or writes any gives its parts a copy with its own
    balancing: BalancingLoss | None = None  # if the routers have that loss
    # Under context parallelism. Then `segments` has the whole rows, and all else only this rank's tokens.
    split: SplitRows | None = None
    # If rows share prefixes. Then too `segments` has the whole rows, and all else has each token only once.
    prefixes: SharedPrefixes | None = None
    members: tuple["DeviceBatch", ...] = ()  # in a fetch group: the micro-batches that share each fetch of the weights
    # If the members are of several adapters: each one's part, which alone has the right adapters, loss and dropout.
    by_adapter: tuple["DeviceBatch", ...] = ()
    sampling: Prefill | Decode | None = None  # in the sampler's passes through our layers
    past: Past | None = None  # and in those through transformers'

    def each_member(self) -> Iterator[tuple[slice, "DeviceBatch"]]:
        """Each with its tokens among the group's, and with its part of the shared tensors."""
        for tokens, member in _with_tokens(self.members):
            yield tokens, replace(member, shared=self.shared.of_member(tokens))

    def each_adapter(self) -> Iterator[tuple[slice, "DeviceBatch"]]:
        """The parts that the embedding and the LM head take as one micro-batch, each with its tokens."""
        return _with_tokens(self.by_adapter or (self,))

    def chunk(self, tokens: Tokens) -> "DeviceBatch":
        """For a part that treats each token alone, and so reads nothing of a token but what is cut here."""
        chunk = self if self.dropout_keys is None else replace(self, dropout_keys=self.dropout_keys[tokens])
        is_whole = isinstance(tokens, slice) and tokens.stop - tokens.start >= len(self.ids)
        if self.shared is NOTHING_SHARED or is_whole:
            return chunk
        return replace(chunk, ids=self.ids[tokens], shared=self.shared.chunk(tokens))


def _with_tokens(parts: Sequence[DeviceBatch]) -> Iterator[tuple[slice, DeviceBatch]]:
    start = 0
    for part in parts:
        yield slice(start, start + len(part.ids)), part
        start += len(part.ids)
