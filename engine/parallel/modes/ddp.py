"""Data parallelism. Every other mode is data-parallel too, and overrides what it does differently."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.data.packing import Group, MicroBatch, Sharing, plan_step
from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.parallel.host_weights import load_to_host
from engine.parallel.layout import RankPlacement
from engine.parallel.modes.mode import Choose, Mode, ModeCost, Queued, RankSizes


class Ddp(Mode):
    """Each rank holds the whole model and takes its share of the rows. One all-reduce per step sums the gradient."""

    name = "ddp"
    allows_retry = True
    allows_cuda_graphs = True

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        return ModeCost(adapter_state=sizes.state_per_value * sizes.adapter_values)

    def load(self, decoder: Decoder) -> None:
        if any(self.layout.streamed):
            load_to_host(self.ranks, decoder, self.layout.streamed[self.ranks.rank])
        for unit in decoder.units():
            if unit.copy_in is None:
                unit.allocate(self.ranks.device)
                decoder.read_weights(unit, unit.frozen)
        decoder.read_table([unit.frozen for unit in decoder.units()])

    def split(self, batch: Sequence[Group], budget: int, sharing: Sharing) -> list[list[MicroBatch]]:
        return plan_step(
            batch,
            self.layout.speeds,
            min(budget, self.spec.most_tokens_together or budget),
            self.spec.attention_parity,
            equal_counts=self.layout.shards > 1,
            padded=self.spec.pads_rows,
            sharing=sharing,
        )

    def run(self, decoder: Decoder, micro_batch: Queued) -> None:
        end = decoder(micro_batch())
        if torch.is_grad_enabled():
            end.backward()

    def flush(self, leaving: int = 0) -> None:
        pass

    def run_alone(self, decoder: Decoder, largest: Queued) -> None:
        self.run(decoder, largest)

    def next_tokens(self, decoder: Decoder, batch: DeviceBatch, choose: Choose, results: Sequence[Tensor]) -> None:
        choose(decoder(batch))

    def open_gradient(self, adapters: Adapters) -> None:
        if self.replicas.index != 0:
            adapters.gradient.zero_()

    def close_gradient(self, adapters: Adapters) -> None:
        if self.replicas.size > 1:
            dist.all_reduce(adapters.gradient, group=self.replicas.group)

    def adopt(self, optimizer: torch.optim.Optimizer, adapters: Adapters) -> Callable[[], None]:
        def step() -> None:
            adapters.flat.grad = adapters.gradient
            optimizer.step()

        return step

    def release(self, adapters: Adapters) -> None:
        pass
