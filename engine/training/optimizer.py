"""One optimizer step: clip, update, move the schedule and the loss scale."""

import math
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.optimization import get_scheduler

from engine.adapters.buffer import FLAT_BLOCK, FlatLayout
from engine.config.schema import OptimizerSettings, check
from engine.errors import InputError
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.named_tensors import Piece, fill, gather_named
from engine.training.adam_moments import read_moments, start_moments, write_moments
from engine.training.model import Model
from engine.weights.bnb import import_bitsandbytes


class _Buffer(NamedTuple):
    """One flat buffer that trains: the adapters, or the embedding rows."""

    optimizer: torch.optim.Optimizer
    names: FlatLayout
    share: BufferSharding
    peak_rate: float

    @property
    def parameter(self) -> Tensor:
        """This rank's part. An engine that shards the state puts its own parameter here."""
        return self.optimizer.param_groups[0]["params"][0]


class Optimizer:
    """The arguments are the config keys of those names. A schedule that decays needs `total_steps`.

    Names that docs/library.md does not list are the engine's own.
    """

    def __init__(
        self,
        model: Model,
        learning_rate: float = 2e-4,
        *,
        optimizer: str = "adamw",
        embedding_learning_rate: float | None = None,
        lr_scheduler: str = "constant",
        warmup_steps: float = 0,
        total_steps: int | None = None,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> None:
        values = {
            "optimizer": optimizer, "learning_rate": learning_rate, "embedding_learning_rate": embedding_learning_rate,
            "lr_scheduler": lr_scheduler, "warmup_steps": warmup_steps, "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        self._model, self._settings = model, check(OptimizerSettings, values)
        self._schedule = _make_schedule(self._settings, total_steps)
        self._steps = self._updates = 0
        self._batches = model.batches_seen  # at the last step, as a checkpoint holds no gradient
        self.run = model.ranks.gather(uuid.uuid4().hex)[0]  # shared by the checkpoints that follow from each other
        self._norm = math.nan
        mode, rate, row_rate = model.mode, self._settings.learning_rate, self._settings.embedding_learning_rate
        self._adapters = _Buffer(self._make(model.adapters.flat), model.adapters.names, mode.adapter_sharding, rate)
        self._buffers = [self._adapters]
        if model.decoder.row_names.shapes:
            row_rate = rate if row_rate is None else row_rate
            self._buffers.append(_Buffer(self._make(model.rows), model.decoder.row_names, mode.row_sharding, row_rate))
        # Only just before the update has every engine summed the gradient, so that is where it is clipped.
        self._adapters.optimizer.register_step_pre_hook(self._clip)
        self._step_adapters = mode.adopt(self._adapters.optimizer, model.adapters)
        for buffer in self._buffers:
            start_moments(buffer.optimizer, buffer.parameter)

    @property
    def steps(self) -> int:
        """How many have been taken, those before a checkpoint included."""
        return self._steps

    @property
    def learning_rate(self) -> float:
        """The rate that the next step will use."""
        return self._adapters.peak_rate * self._schedule(self._steps)

    def step(self) -> float:
        """Update, clear the gradient, and return its norm before clipping. If 0 or not finite, nothing moves."""
        model, rows = self._model, self._buffers[1:]
        for buffer in self._buffers:
            buffer.optimizer.param_groups[0]["lr"] = buffer.peak_rate * self._schedule(self._steps)
        for buffer in rows:
            buffer.parameter.grad = buffer.share.sum(model.decoder.row_gradient)
        model.adapters.attach_gradients()
        self._norm = math.inf  # stays so if an engine skips the update because it saw an overflow itself
        self._step_adapters()
        for buffer in rows if self._has_gradient else ():
            buffer.optimizer.step()
            model.refresh_rows()
        model.clear_gradient()
        model.scaler.update(math.isfinite(self._norm))
        self._steps += 1
        if self._has_gradient:
            self._updates += 1
        self._batches = model.batches_seen
        return self._norm

    def state_dict(self) -> dict[str, Tensor]:
        """The state in fp32 under `<PEFT name>.<moment>`, whatever holds it. Every rank calls; rank 0 receives."""
        counters = {key: torch.tensor(value) for key, value in self.counters().items()}
        return gather_named(self._model.ranks, self.pieces()) | counters

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take a state from any layout. Every rank passes all of it."""
        self.restore(state.items(), {key: state[key].item() for key in state if "." not in key})

    @property
    def kind(self) -> str:
        """Optimizers of one kind can take each other's state."""
        return self._settings.optimizer.removesuffix("_8bit")

    def counters(self) -> dict[str, float]:
        scaler = self._model.scaler
        scaling = {"loss_scale": scaler.scale, "good_steps": scaler.good_steps} if scaler.dynamic else {}
        return {"steps": self._steps, "updates": self._updates, "batches": self._batches, **scaling}

    def pieces(self) -> list[Piece]:
        return [
            Piece(buffer.names, buffer.share, values, f".{moment}")
            for buffer in self._buffers
            for moment, values in read_moments(buffer.optimizer, buffer.parameter).items()
        ]

    def restore(self, tensors: Iterable[tuple[str, Tensor]], counters: Mapping[str, float]) -> None:
        model, pieces = self._model, self.pieces()
        fill(pieces, tensors, "The optimizer state")
        self._steps, self._updates = int(counters["steps"]), int(counters["updates"])
        self._batches = model.batches_seen = int(counters["batches"])
        for buffer in self._buffers:
            moments = {piece.suffix[1:]: piece.values for piece in pieces if piece.names is buffer.names}
            write_moments(buffer.optimizer, buffer.parameter, moments, self._updates)
        if model.scaler.dynamic and "loss_scale" in counters:
            model.scaler.scale, model.scaler.good_steps = counters["loss_scale"], int(counters["good_steps"])

    @property
    def _has_gradient(self) -> bool:
        """Without one, as after an empty batch, momentum and weight decay must not move the weights either."""
        return 0 < self._norm < math.inf

    def _make(self, parameter: nn.Parameter) -> torch.optim.Optimizer:
        name, decay = self._settings.optimizer, self._settings.weight_decay
        if name == "sgd":
            return torch.optim.SGD([parameter], weight_decay=decay)
        if name == "adamw":
            return torch.optim.AdamW([parameter], weight_decay=decay, fused=True)
        return import_bitsandbytes().optim.AdamW8bit([parameter], weight_decay=decay)

    def _clip(self, *_: Any) -> None:
        squares = torch.zeros((), dtype=torch.float64, device=self._model.device)
        for buffer in self._buffers:
            assert buffer.parameter.grad is not None
            # Block by block, because one fp32 sum over millions of values loses digits.
            blocks = torch.linalg.vector_norm(buffer.parameter.grad.view(-1, FLAT_BLOCK), dim=1)
            squares += blocks.double().square().sum() / buffer.share.copies
        # Summed over all ranks even when each has the whole gradient: unlike GPUs may round differently.
        self._norm = math.sqrt(self._model.ranks.sum(squares).item())
        limit = self._settings.max_grad_norm
        for buffer in self._buffers:
            if not self._has_gradient:
                buffer.parameter.grad = None
            elif 0 < limit < self._norm and buffer.parameter.grad is not None:
                buffer.parameter.grad.mul_(limit / (self._norm + 1e-6))


def _make_schedule(settings: OptimizerSettings, total: int | None) -> Callable[[int], float]:
    """The fraction of the peak rate at each step, counted from 0."""
    # Hugging Face's "constant" ignores a warm-up, which nobody who sets one wants.
    name = "constant_with_warmup" if settings.lr_scheduler == "constant" else settings.lr_scheduler
    is_fraction = 0 < settings.warmup_steps < 1
    if total is None and (is_fraction or name not in ("constant_with_warmup", "inverse_sqrt")):
        raise InputError(f"total_steps is not set, and this {settings.lr_scheduler} schedule needs it. Pass it.")
    warmup = math.ceil(settings.warmup_steps * (total or 0)) if is_fraction else int(settings.warmup_steps)
    # The polynomial schedule reads the peak rate, and needs it above its final rate of 1e-7.
    peak = settings.learning_rate if settings.learning_rate > 1e-7 else 1.0
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=peak)
    return get_scheduler(name, stand_in, warmup, max(total or 0, warmup + 1)).lr_lambdas[0]
