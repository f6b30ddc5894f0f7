"""DeepSpeed's ZeRO, as two engines, so that A and B are never partitioned.

One engine, of stage 1 or 2, takes a run's flat adapter parameter: those stages keep parameters whole, and split the
summed gradient and the optimizer's state. It gets a step's gradient once, however many micro-batches each rank ran.
zero3 adds an engine of stage 3 with no optimizer, which partitions and gathers the frozen weights.
"""

import importlib.util
import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.adapters.buffer import Adapters
from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.model.spec import DecoderSpec
from engine.parallel.layout import ParallelLayout, RankPlacement
from engine.parallel.modes import sharded_weights
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.mode import Choose, Mesh, ModeCost, Queued, RankSizes
from engine.parallel.ranks import Ranks

# To send each rank only its part of the sum, DeepSpeed copies the whole gradient. A gradient above this size is
# all-reduced in place instead, which sends half as much again in a step.
_MOST_COPIED_BYTES = 256 << 20


class Zero1(Ddp):
    name = "zero1"
    own_communicators = 1
    adapter_stage: ClassVar[int] = 1

    def __init__(self, ranks: Ranks, spec: DecoderSpec, layout: ParallelLayout) -> None:
        super().__init__(ranks, spec, layout)
        ranks.start_alone()
        self.adapter_sharding = replace(self.replicas, split=True)
        self.row_sharding = self.adapter_sharding
        self._destroy_engine_of: dict[Adapters, Callable[[], None]] = {}

    @classmethod
    def missing_package(cls) -> str | None:
        return None if importlib.util.find_spec("deepspeed") else "deepspeed"

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        is_copied = _copies_gradient(sizes.adapter_values)
        return ModeCost(
            adapter_state=sizes.state_per_value * sizes.adapter_values / placement.replicas,
            row_shards=placement.replicas,
            update=4 * sizes.adapter_values if is_copied else 0,
            # While it starts, DeepSpeed has a copy of this rank's part, and a gradient for that.
            loading=8 * sizes.adapter_values // placement.replicas,
            adapter_transfers=2 if is_copied else 3,
        )

    def run(self, decoder: Decoder, micro_batch: Queued) -> None:
        with self._deepspeed():
            super().run(decoder, micro_batch)

    # Until an optimizer is adopted, gradients are summed as in ddp, so that the user's own optimizer works too.

    def open_gradient(self, adapters: Adapters) -> None:
        if adapters not in self._destroy_engine_of:
            super().open_gradient(adapters)

    def close_gradient(self, adapters: Adapters) -> None:
        if adapters not in self._destroy_engine_of:
            super().close_gradient(adapters)

    def adopt(self, optimizer: torch.optim.Optimizer, adapters: Adapters) -> Callable[[], None]:
        self.open_gradient(adapters)
        self.release(adapters)
        config = _config(
            stage=self.adapter_stage,
            contiguous_gradients=_copies_gradient(len(adapters.flat)),
            # By default DeepSpeed all-reduces where a reduce will do.
            use_multi_rank_bucket_allreduce=False,
            # A gradient that does not fit the bucket is reduced where it lies.
            reduce_bucket_size=1,
            # Its norm would copy this rank's part in fp64.
            compute_grad_norm=False,
        )
        with self._deepspeed() as deepspeed:
            engine, *_ = deepspeed.initialize(model=_KnownGradient(adapters.flat), optimizer=optimizer, config=config)
        self._destroy_engine_of[adapters] = self._own(engine)
        adapters.follow_flat()
        # DeepSpeed has made an fp32 copy of this rank's part to update, but the adapters are fp32 themselves. It keeps
        # a view of that copy for its own checkpoints, which we never ask for, so the memory has to be freed by hand.
        own = optimizer.param_groups[0]["params"][0]
        own.untyped_storage().resize_(0)
        own.data = self.adapter_sharding.part(adapters.flat.data)

        @torch.enable_grad()
        def step() -> None:
            # DeepSpeed averages over the ranks, where we need the sum.
            engine.backward(engine(adapters.gradient.mul_(self.ranks.size)))
            engine.step()

        return step

    def release(self, adapters: Adapters) -> None:
        if adapters in self._destroy_engine_of:
            destroy = self._destroy_engine_of.pop(adapters)
            destroy()

    def _own(self, engine: Any) -> Callable[[], None]:
        """Destroy the engine when this mode is dropped, or earlier through the returned call. That has no collective.

        Until then its hooks keep it alive, with all that it refers to. So it must not refer to this mode.
        """
        destroy = weakref.finalize(self, engine.destroy)
        destroy.atexit = False
        return destroy

    @contextmanager
    def _deepspeed(self) -> Iterator[Any]:
        """DeepSpeed reads torchrun's variables under any launcher, takes LOCAL_RANK for the device, and runs ninja."""
        ranks = self.ranks
        wanted = {"RANK": ranks.rank, "WORLD_SIZE": ranks.size, "LOCAL_RANK": ranks.device.index or 0}
        path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
        before = {name: os.environ.get(name) for name in (*wanted, "PATH")}
        os.environ.update({name: str(value) for name, value in wanted.items()}, PATH=path)
        try:
            import deepspeed

            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
            yield deepspeed
        finally:
            for name, value in before.items():
                del os.environ[name]
                if value is not None:
                    os.environ[name] = value


class Zero2(Zero1):
    name = "zero2"
    adapter_stage = 2


class Zero3(Zero2):
    name = "zero3"
    allows_retry = False
    allows_cuda_graphs = False
    allows_streaming = False

    @classmethod
    def meshes(cls, ranks: int, node_size: int) -> list[Mesh]:
        return [Mesh(cls.name, shards=ranks)]

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        cost = super().cost(placement, sizes)
        cost = cost._replace(
            loading=max(cost.loading, sharded_weights.loading_bytes(sizes, placement.shards)),
            gathered=sharded_weights.gathered_bytes(sizes, placement.shards),
        )
        if placement.shards == 1:
            # With nothing to gather, DeepSpeed copies the unit in use.
            return cost._replace(layer_copy=sizes.layer, embedding_copy=sizes.embedding)
        # Gathers land in memory of their own stream, and the layers compute on them there.
        return cost._replace(buffers=sizes.layer + 2 * max(sizes.layer, sizes.embedding))

    def load(self, decoder: Decoder) -> None:
        units: list[Any] = decoder.units()
        largest = max(unit.layout.bytes for unit in units) // 4
        # The defaults would leave a small model whole, and keep a gigabyte or four of a large one gathered.
        config = _config(
            stage=3,
            overlap_comm=True,
            stage3_param_persistence_threshold=0,
            stage3_max_reuse_distance=0,
            stage3_prefetch_bucket_size=1,
            stage3_max_live_parameters=3 * largest,
        )
        with self._deepspeed() as deepspeed:
            for unit in units:
                unit.allocate(self.ranks.device, self.layout.shards)
                deepspeed.zero.Init(module=unit, config_dict_or_path=config, dtype=torch.float32)
            assert dist.group.WORLD is not None
            sharded_weights.fill_shards(decoder, [unit.frozen.ds_tensor for unit in units], dist.group.WORLD)
            # The engine works through its hooks on the decoder.
            engine, *_ = deepspeed.initialize(model=decoder, config=config)
        self._own(engine)

    def run_alone(self, decoder: Decoder, largest: Queued) -> None:
        sharded_weights.run_without_gathering(decoder, largest(), self.layout.shards)

    def next_tokens(self, decoder: Decoder, batch: DeviceBatch, choose: Choose, results: Sequence[Tensor]) -> None:
        with self._deepspeed():
            super().next_tokens(decoder, batch, choose, results)


class _KnownGradient(nn.Module):
    """A loss whose gradient is its input: how a gradient that is already computed enters DeepSpeed's hooks."""

    def __init__(self, flat: nn.Parameter) -> None:
        super().__init__()
        self.flat = flat

    def forward(self, gradient: Tensor) -> Tensor:
        return _GiveGradient.apply(self.flat, gradient)


class _GiveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return flat.new_zeros(())

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None]:
        # Autograd takes a tensor that nothing else refers to as `.grad` without copying it.
        return ctx.gradient.detach(), None


def _copies_gradient(values: int) -> bool:
    return 4 * values <= _MOST_COPIED_BYTES


def _config(**zero: Any) -> dict[str, Any]:
    # Precision, loss scaling and clipping are ours, and the same in every mode.
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
