"""One optimizer step: clip the gradient, update the weights, and move the schedule and the loss scale."""

import math
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.optimization import get_scheduler

from engine.adapters.buffer import FLAT_BLOCK, FlatLayout
from engine.config.schema import OptimizerSettings, check
from engine.errors import InputError
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.named_tensors import LocalSlice, fill_slices, gather_named
from engine.training.adam_moments import read_moments, write_moments
from engine.training.flat_optimizer import FlatOptimizer, Piece
from engine.training.model import Model

# The final rate of transformers' polynomial schedule, which refuses a peak rate that is not above it.
_POLYNOMIAL_FINAL_RATE = 1e-7


class _TrainedBuffer(NamedTuple):
    """One flat buffer with its own optimizer: the adapters, or the trained embedding rows."""

    optimizer: FlatOptimizer
    layout: FlatLayout
    sharding: BufferSharding  # of the optimizer's state
    peak_rate_of: Callable[[str], float]  # by a tensor's name

    @property
    def parameter(self) -> Tensor:
        """This rank's part. A mode may replace the optimizer's parameter, so it is looked up each time."""
        return self.optimizer.parameter

    def peak_rates(self) -> dict[int, float]:
        """By the position in this rank's part from which each holds."""
        first = self.sharding.start(self.layout.size)
        rates = {0: 0.0}
        latest = None
        for name, start in self.layout.starts.items():
            rate = self.peak_rate_of(name)
            if rate != latest and start < first + len(self.parameter):
                rates[max(start - first, 0)] = rate
            latest = rate
        return rates

    def moments_of(self, piece: Piece) -> dict[str, LocalSlice]:
        return {
            name: LocalSlice(self.layout, self.sharding, moment.values, f".{name}", piece.start, moment.decode)
            for name, moment in read_moments(piece.optimizer, piece.values).items()
        }


class Optimizer:
    """The arguments are the config keys of those names. A schedule that decays needs `total_steps`.

    Every rank makes the same calls. Only what docs/library.md lists is public.
    """

    def __init__(
        self,
        model: Model,
        learning_rate: float = 2e-4,
        *,
        optimizer: str = "adamw",
        embedding_learning_rate: float | None = None,
        loraplus_lr_ratio: float | None = None,
        loraplus_lr_embedding: float = 1e-6,
        adam_beta1: float = 0.9,
        adam_beta2: float = 0.999,
        adam_epsilon: float = 1e-8,
        lr_scheduler: str = "constant",
        warmup_steps: float = 0,
        total_steps: int | None = None,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> None:
        values = {
            "optimizer": optimizer,
            "learning_rate": learning_rate,
            "embedding_learning_rate": embedding_learning_rate,
            "loraplus_lr_ratio": loraplus_lr_ratio,
            "loraplus_lr_embedding": loraplus_lr_embedding,
            "adam_beta1": adam_beta1,
            "adam_beta2": adam_beta2,
            "adam_epsilon": adam_epsilon,
            "lr_scheduler": lr_scheduler,
            "warmup_steps": warmup_steps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }
        settings = check(OptimizerSettings, values)
        self._model = model
        self._settings = settings
        self._schedule = _make_schedule(settings, total_steps)
        self._steps = 0
        self._updates = 0  # the steps that were not skipped, which Adam's bias correction counts
        # A checkpoint holds no gradient, so it must not count the batches since the last step.
        self._batches_at_last_step = model.trainable.batches_seen
        self._run_id = model.ranks.gather(uuid.uuid4().hex)[0]
        self._grad_norm = math.nan
        self._adapters = _adapter_buffer(model, settings)
        self._rows = _row_buffer(model, settings)
        self._buffers = [self._adapters, self._rows] if self._rows else [self._adapters]
        # DeepSpeed sums the gradient only just before the update, so that is where every mode clips it.
        # Its engine outlives a dropped model if it can reach that model through this hook.
        weak_self = weakref.proxy(self)
        self._adapters.optimizer.register_step_pre_hook(lambda *_: weak_self._clip())
        self._step_adapters = model.mode.adopt(self._adapters.optimizer, model.adapters)
        for buffer in self._buffers:
            buffer.optimizer.allocate(buffer.peak_rates(), on_host=model.recovery.current.placement.state_on_host)

    @property
    def steps(self) -> int:
        """How many have been taken, those before a checkpoint included."""
        return self._steps

    @property
    def learning_rate(self) -> float:
        """The rate that the next step will use. Under LoRA+ it is that of the A matrices."""
        return self._settings.learning_rate * self._schedule(self._steps)

    def step(self) -> float:
        """Update, clear the gradient, and return its norm before clipping. If 0 or not finite, nothing moves."""
        model = self._model
        for buffer in self._buffers:
            buffer.optimizer.rate_fraction = self._schedule(self._steps)
        if self._rows:
            self._rows.parameter.grad = self._rows.sharding.sum(model.adapters.row_gradient)
        model.adapters.attach_gradients()
        self._step_adapters()  # which calls `_clip`, and that sets the norm
        if self._has_usable_gradient:
            if self._rows:
                self._rows.optimizer.step()
                model.trainable.refresh_rows()
            self._updates += 1
        model.trainable.finish_step(gradient_was_finite=math.isfinite(self._grad_norm))
        self._steps += 1
        self._batches_at_last_step = model.trainable.batches_seen
        return self._grad_norm

    def state_dict(self) -> dict[str, Tensor]:
        """The counters, and on rank 0 the moments in fp32 under `<PEFT name>.<moment>`. Every rank calls it."""
        counters = {key: torch.tensor(value) for key, value in self.counters().items()}
        return gather_named(self._model.ranks, self.local_slices()) | counters

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take a state from any layout. Every rank passes all of it."""
        counters = {key: value.item() for key, value in state.items() if "." not in key}
        self.restore(state.items(), counters, self._run_id)

    @property
    def run_id(self) -> str:
        """It is the same in all checkpoints that follow from each other."""
        return self._run_id

    @property
    def kind(self) -> str:
        """Optimizers of one kind can take each other's state."""
        return self._settings.optimizer.removesuffix("_8bit")

    def counters(self) -> dict[str, float]:
        """All that a checkpoint needs beside the weights and the moments."""
        return {
            "steps": self._steps,
            "updates": self._updates,
            "batches": self._batches_at_last_step,
            **self._model.trainable.loss_scale_counters(),
        }

    def local_slices(self) -> list[LocalSlice]:
        """This rank's part of the moments."""
        return [
            moment
            for buffer in self._buffers
            for piece in buffer.optimizer.pieces
            for moment in buffer.moments_of(piece).values()
        ]

    def restore(self, tensors: Iterable[tuple[str, Tensor]], counters: Mapping[str, float], run_id: str) -> None:
        """Every rank passes all of the named moments."""
        pieces = [
            (piece, {name: _to_fill(moment) for name, moment in buffer.moments_of(piece).items()})
            for buffer in self._buffers
            for piece in buffer.optimizer.pieces
        ]
        fill_slices([moment for _, moments in pieces for moment in moments.values()], tensors, "The optimizer state")
        self._steps = int(counters["steps"])
        self._updates = int(counters["updates"])
        self._batches_at_last_step = int(counters["batches"])
        self._run_id = run_id
        for piece, moments in pieces:
            values = {name: moment.values for name, moment in moments.items()}
            write_moments(piece.optimizer, piece.values, values, self._updates)
        self._model.trainable.restore_counters(counters)

    @property
    def _has_usable_gradient(self) -> bool:
        """Without one, as after an empty batch, momentum and weight decay must not move the weights either."""
        return 0 < self._grad_norm < math.inf

    def _clip(self) -> None:
        self._grad_norm = self._measure_grad_norm()
        limit = self._settings.max_grad_norm
        for buffer in self._buffers:
            if not self._has_usable_gradient:
                buffer.parameter.grad = None  # which makes the optimizer skip it
            elif 0 < limit < self._grad_norm and buffer.parameter.grad is not None:
                buffer.parameter.grad.mul_(limit / (self._grad_norm + 1e-6))

    def _measure_grad_norm(self) -> float:
        squares = torch.zeros((), dtype=torch.float64, device=self._model.device)
        for buffer in self._buffers:
            assert buffer.parameter.grad is not None
            # Block by block, because one fp32 sum over millions of values loses digits.
            block_norms = torch.linalg.vector_norm(buffer.parameter.grad.view(-1, FLAT_BLOCK), dim=1)
            squares += block_norms.double().square().sum() / buffer.sharding.copies
        # It is summed over all ranks even when each has the whole gradient, since different GPUs may round differently.
        return math.sqrt(self._model.ranks.sum(squares).item())


def _adapter_buffer(model: Model, settings: OptimizerSettings) -> _TrainedBuffer:
    def peak_rate_of(name: str) -> float:
        if settings.loraplus_lr_ratio is None:
            return settings.learning_rate
        if ".lora_embedding_" in name:
            return settings.loraplus_lr_embedding
        return settings.learning_rate * (settings.loraplus_lr_ratio if ".lora_B." in name else 1)

    optimizer = FlatOptimizer(model.adapters.flat, settings)
    return _TrainedBuffer(optimizer, model.adapters.names, model.mode.adapter_sharding, peak_rate_of)


def _row_buffer(model: Model, settings: OptimizerSettings) -> _TrainedBuffer | None:
    """None if this rank trains no embedding rows."""
    if not model.decoder.row_names.shapes:
        return None
    rate = settings.learning_rate if settings.embedding_learning_rate is None else settings.embedding_learning_rate
    optimizer = FlatOptimizer(model.trainable.rows, settings)
    return _TrainedBuffer(optimizer, model.decoder.row_names, model.mode.row_sharding, lambda _: rate)


def _to_fill(moment: LocalSlice) -> LocalSlice:
    """An 8-bit moment waits on the host in fp32, since a block can only be encoded once all its tensors have come."""
    if moment.decode is None:
        return moment
    return moment._replace(values=torch.zeros(len(moment.values), dtype=torch.float32, device="cpu"), decode=None)


def _make_schedule(settings: OptimizerSettings, total_steps: int | None) -> Callable[[int], float]:
    """The fraction of the peak rate at each step, counted from 0."""
    # Hugging Face's "constant" ignores a warm-up, which nobody who sets one wants.
    name = "constant_with_warmup" if settings.lr_scheduler == "constant" else settings.lr_scheduler
    warmup_is_fraction = 0 < settings.warmup_steps < 1
    if total_steps is None:
        if warmup_is_fraction or name not in ("constant_with_warmup", "inverse_sqrt"):
            raise InputError(f"total_steps is not set, and this {settings.lr_scheduler} schedule needs it. Pass it.")
        total_steps = 0
    warmup = math.ceil(settings.warmup_steps * total_steps) if warmup_is_fraction else int(settings.warmup_steps)
    # transformers makes schedules only for an optimizer, from which the polynomial one reads the peak rate.
    peak_rate = settings.learning_rate if settings.learning_rate > _POLYNOMIAL_FINAL_RATE else 1.0
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak_rate)
    return get_scheduler(name, placeholder, warmup, max(total_steps, warmup + 1)).lr_lambdas[0]
