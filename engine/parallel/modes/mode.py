"""The interface of a parallel mode. The class declares what the planner needs to know; an instance runs the steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.data.packing import Group, MicroBatch, Sharing
from engine.kernels.attention.split_rows import ContextRanks
from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.model.spec import DecoderSpec
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement
from engine.parallel.ranks import Ranks

# A micro-batch that still waits on the host. Calling it moves it to the device.
Queued = Callable[[], DeviceBatch]
Choose = Callable[[Tensor], None]


class Mesh(NamedTuple):
    """One way in which a mode can arrange the ranks."""

    mode: str
    stages: int = 1
    shards: int = 1
    context: int = 1


class RankSizes(NamedTuple):
    """What a mode's cost depends on. All but the count are in bytes."""

    layer: int  # the frozen weights of the rank's largest layer
    all_layers: int  # and of all its layers
    embedding: int  # the frozen weight of the embedding, or of the LM head
    hidden: int  # the residual stream of one micro-batch, which here includes the rest of its group
    incoming: int  # what the stage before sends for one micro-batch, if there is one
    outgoing: int  # the same for the stage after
    adapter_values: int
    state_per_value: float  # of the optimizer


class ModeCost(NamedTuple):
    """What a mode allocates on one rank, and what it sends, in bytes."""

    adapter_state: float  # the optimizer's, and any copy of the adapters that comes with it
    row_shards: int = 1  # ranks that split the fp32 copy of the trained embedding rows, and their optimizer state
    buffers: int = 0  # for gathering, sending and receiving; nothing else can use their memory
    layer_copy: int = 0  # among the activations, while a layer runs
    embedding_copy: int = 0  # the same for the embedding or the LM head
    update: int = 0  # during the optimizer's step
    loading: int = 0  # while the weights load, or else before the optimizer has its state
    gathered: float = 0  # of the layers' weights, for each group of micro-batches, in forward and backward together
    sent: int = 0  # to and from a neighbouring stage, for each micro-batch
    adapter_transfers: int = 2  # how often a step passes the flat buffer among the replicas; an all-reduce counts twice


class Mode(ABC):
    name: ClassVar[str]  # as the key `parallel` has it
    # Whether one rank can abandon `run` and start it again. Not if others wait in it, or an engine keeps state.
    allows_retry: ClassVar[bool]
    # Whether the frozen weights keep their addresses and each forward is followed by its own backward.
    allows_cuda_graphs: ClassVar[bool]
    allows_streaming: ClassVar[bool] = True  # of weights from host memory
    own_communicators: ClassVar[int] = 0  # that its engine opens, once the plan is final

    def __init__(self, ranks: Ranks, spec: DecoderSpec, layout: ParallelLayout) -> None:
        self.ranks = ranks
        self.spec = spec
        self.layout = layout
        self.layers = layout.stages[ranks.rank % len(layout.stages)]
        # The ranks that run these same layers on other rows.
        self.replicas = BufferSharding(None, ranks.rank, ranks.size)
        # How the optimizer's state is held, for the adapters and for the trained embedding rows.
        self.adapter_sharding = self.replicas
        self.row_sharding = self.replicas
        self.context = ContextRanks()
        if layout.context > 1:
            group = ranks.own_group(Groups(ranks.size, context=layout.context).contexts())
            self.context = ContextRanks(ranks.rank % layout.context, layout.context, group)

    @property
    def can_retry(self) -> bool:
        return self.allows_retry and self.layout.context == 1

    @property
    def lag(self) -> int:
        """How many micro-batches may still be under way when `run` returns."""
        return len(self.layout.stages) - 1

    @property
    def replica(self) -> int:
        """Which share of a batch's rows this rank works on. Ranks that share rows have the same."""
        return self.replicas.index // self.layout.context

    def needs_another_pass(self, has_work: bool) -> bool:
        """Asked before each of the sampler's passes. Ranks that gather each other's weights must run equally many."""
        return any(self.ranks.gather(has_work)) if self.layout.shards > 1 else has_work

    @classmethod
    def meshes(cls, ranks: int, node_size: int) -> list[Mesh]:
        """Those that the planner tries."""
        return [Mesh(cls.name)]

    @classmethod
    def missing_package(cls) -> str | None:
        return None

    @classmethod
    @abstractmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost: ...

    @abstractmethod
    def load(self, decoder: Decoder) -> None:
        """Give the decoder's units their frozen weights."""

    @abstractmethod
    def split(self, batch: Sequence[Group], budget: int, sharing: Sharing) -> list[list[MicroBatch]]:
        """Each replica's micro-batches."""

    @abstractmethod
    def run(self, decoder: Decoder, micro_batch: Queued) -> None:
        """Forward, and backward too if gradients are enabled. It is done once `lag` more have run, or after `flush`."""

    @abstractmethod
    def flush(self, leaving: int = 0) -> None:
        """Finish all the micro-batches that `run` has got, but for the last few."""

    @abstractmethod
    def run_alone(self, decoder: Decoder, largest: Queued) -> None:
        """Take this rank to its peak of memory without a collective, so that no other waits if it runs out."""

    @abstractmethod
    def next_tokens(self, decoder: Decoder, batch: DeviceBatch, choose: Choose, results: Sequence[Tensor]) -> None:
        """One pass of the sampler. `choose` fills in `results` from the logits, for all the replica's ranks."""

    @abstractmethod
    def open_gradient(self, adapters: Adapters) -> None:
        """Before a batch. A sum left from an earlier one must enter the next sum only once."""

    @abstractmethod
    def close_gradient(self, adapters: Adapters) -> None:
        """After a batch."""

    @abstractmethod
    def adopt(self, optimizer: torch.optim.Optimizer, adapters: Adapters) -> Callable[[], None]:
        """Take the optimizer of the flat adapter parameter, and return the call that steps it.

        It leaves the optimizer with this rank's part under `adapter_sharding`, as a view of the adapters.
        The optimizer must not keep the model alive.
        """

    @abstractmethod
    def release(self, adapters: Adapters) -> None:
        """Let go of whatever `adopt` has made for them."""
