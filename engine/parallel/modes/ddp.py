"""Data parallelism, and the interface of every mode: the others override what they do differently."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from engine.adapters.buffer import Adapters
from engine.data.packing import Group, MicroBatch, plan_step
from engine.layers.batch import DeviceBatch
from engine.layers.head import Objective
from engine.model.decoder import Decoder
from engine.model.generic.spec import GenericSpec
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import ParallelLayout
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec

Place = Callable[[MicroBatch], DeviceBatch]


class Ddp:
    """Each rank holds the whole model and takes its share of the rows. One all-reduce a step sums the gradient."""

    def __init__(self, ranks: Ranks, spec: ModelSpec, layout: ParallelLayout) -> None:
        self.ranks, self.spec, self.name = ranks, spec, layout.name
        self.shards, self.speeds = layout.shards, layout.speeds
        self.layers = layout.stages[ranks.rank % len(layout.stages)]
        # Whether one rank can abandon `run` and start it again. Not if others wait in it, or an engine keeps state.
        self.can_retry = self.name in ("ddp", "zero1", "zero2")
        # The ranks that run these same layers on other rows.
        self.replicas = BufferSharding(None, ranks.rank, ranks.size)
        # How the optimizer's state is held, for the adapters and for the trained embedding rows.
        self.adapter_sharding = self.row_sharding = self.replicas

    def load(self, decoder: Decoder) -> None:
        """Give the decoder's units their frozen weights."""
        for unit in decoder.units():
            unit.allocate(self.ranks.device)
            unit.read(unit.frozen)

    def unload(self) -> None:
        """Let go of whatever would keep the decoder alive."""

    def split(self, batch: Sequence[Group], budget: int) -> list[MicroBatch]:
        """This rank's micro-batches."""
        padded = isinstance(self.spec, GenericSpec)
        if isinstance(self.spec, GenericSpec) and self.spec.fixed_angles:
            # A long row would change the angles of the rows beside it.
            budget = min(budget, 2 * self.spec.fixed_angles)
        plan = plan_step(
            batch, self.speeds, budget, self.spec.attention_parity, equal_counts=self.shards > 1, padded=padded
        )
        return plan[self.replicas.index]

    def run_alone(self, decoder: Decoder, worst: MicroBatch, place: Place, objective: Objective) -> None:
        """Take this rank to its peak of memory without a collective, so that no other waits if it runs out."""
        if self.can_retry:
            self.run(decoder, [worst], place, objective)
            return
        # The weights are sharded. One unit is in use, and the next two may be on their way.
        layer = max((unit.layout.bytes for unit in decoder.units() if unit in decoder.blocks), default=0)
        largest = max(unit.layout.bytes for unit in decoder.units())
        sizes = (layer, largest) if self.shards > 1 else ()
        gathers = [torch.empty(size, dtype=torch.uint8, device=self.ranks.device) for size in sizes]
        with decoder.without_weights():
            decoder.forward(place(worst), objective).backward()
        del gathers

    def run(self, decoder: Decoder, micro_batches: Sequence[MicroBatch], place: Place, objective: Objective) -> None:
        """Forward, and backward too if gradients are enabled."""
        for micro_batch in micro_batches:
            end = decoder(place(micro_batch), objective)
            if torch.is_grad_enabled():
                end.backward()

    def open_gradient(self, adapters: Adapters) -> None:
        """Before a batch. A sum left from an earlier one must enter the next sum only once."""
        if self.replicas.index != 0:
            adapters.gradient.zero_()

    def close_gradient(self, adapters: Adapters) -> None:
        if self.replicas.size > 1:
            dist.all_reduce(adapters.gradient, group=self.replicas.group)

    def adopt(self, optimizer: torch.optim.Optimizer, adapters: Adapters) -> Callable[[], None]:
        """Take the optimizer of the flat adapter parameter, and return the call that steps it."""

        def step() -> None:
            adapters.flat.grad = adapters.gradient
            optimizer.step()

        return step
