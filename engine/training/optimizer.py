"""One optimizer step: clip, update, move the schedule and the loss scale."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.optimization import get_scheduler

from engine.config.schema import OptimizerSettings, check
from engine.errors import InputError
from engine.model.adapters import FLAT_BLOCK, Named
from engine.parallel.share import Share
from engine.training.model import Model
from engine.training.moments import MOMENTS, read_moments, start_moments, write_moments


class _Buffer(NamedTuple):
    """One flat buffer that trains: the adapters, or the embedding rows."""

    optimizer: torch.optim.Optimizer
    names: Named
    share: Share
    peak_rate: float

    @property
    def parameter(self) -> Tensor:
        """This rank's part. An engine that shards the state puts its own parameter here."""
        return self.optimizer.param_groups[0]["params"][0]


class Optimizer:
    """The arguments are the config keys of those names. A schedule that decays needs `total_steps`."""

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
        self._norm = math.nan
        mode, rate, row_rate = model.mode, self._settings.learning_rate, self._settings.embedding_learning_rate
        self._adapters = _Buffer(self._make(model.adapters.flat), model.adapters.names, mode.adapter_share, rate)
        self._buffers = [self._adapters]
        if model.decoder.row_names.shapes:
            row_rate = rate if row_rate is None else row_rate
            self._buffers.append(_Buffer(self._make(model.rows), model.decoder.row_names, mode.row_share, row_rate))
        # Only just before the update has every engine summed the gradient, so that is where it is clipped.
        self._adapters.optimizer.register_step_pre_hook(self._clip)
        self._step_adapters = mode.adopt(self._adapters.optimizer, model.adapters)
        for buffer in self._buffers:
            start_moments(buffer.optimizer, buffer.parameter)

    @property
    def learning_rate(self) -> float:
        """The rate that the next step will use."""
        return self._adapters.peak_rate * self._schedule(self._steps)

    def step(self) -> float:
        """Update, clear the gradient, and return its norm before clipping. If that is not finite, nothing moves."""
        model, rows = self._model, self._buffers[1:]
        for buffer in self._buffers:
            buffer.optimizer.param_groups[0]["lr"] = buffer.peak_rate * self._schedule(self._steps)
        for buffer in rows:
            buffer.parameter.grad = buffer.share.sum(model.decoder.row_gradient)
        model.adapters.attach_gradients()
        self._norm = math.inf  # stays so if an engine skips the update because it saw an overflow itself
        self._step_adapters()
        finite = math.isfinite(self._norm)
        for buffer in rows if finite else ():
            buffer.optimizer.step()
            model.refresh_rows()
        model.adapters.gradient.zero_()
        model.decoder.row_gradient.zero_()
        model.scaler.update(finite)
        self._steps, self._updates = self._steps + 1, self._updates + finite
        return self._norm

    def state_dict(self) -> dict[str, Tensor]:
        """The state in fp32 under `<PEFT name>.<moment>`, whatever holds it. Every rank calls; rank 0 receives."""
        named: dict[str, Tensor] = {}
        for buffer in self._buffers:
            for moment, part in read_moments(buffer.optimizer, buffer.parameter).items():
                named |= {
                    f"{name}.{moment}": view for name, view in buffer.names.views(buffer.share.whole(part)).items()
                }
        scaler = self._model.scaler
        counters = {
            "steps": self._steps, "updates": self._updates, "batches": self._model.batches_seen,
            "loss_scale": scaler.scale, "good_steps": scaler.good_steps,
        }  # fmt: skip
        return self._model.collect(named) | {key: torch.tensor(value) for key, value in counters.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take a state from any layout. Every rank passes all of it."""
        model = self._model
        for buffer in self._buffers if self._settings.optimizer != "sgd" and state["updates"] else ():
            parts = {}
            for moment in MOMENTS:
                whole = torch.zeros(buffer.names.size, dtype=torch.float32)
                for name, view in buffer.names.views(whole).items():
                    if (key := f"{name}.{moment}") not in state or state[key].shape != view.shape:
                        raise InputError(
                            f"The optimizer state lacks a {key} of {list(view.shape)}. Use this run's own."
                        )
                    view.copy_(state[key])
                parts[moment] = buffer.share.part(whole).to(model.device, copy=True)
            write_moments(buffer.optimizer, buffer.parameter, parts, int(state["updates"]))
        self._steps, self._updates = int(state["steps"]), int(state["updates"])
        model.batches_seen = int(state["batches"])
        if model.scaler.dynamic:
            model.scaler.scale, model.scaler.good_steps = float(state["loss_scale"]), int(state["good_steps"])

    def _make(self, parameter: nn.Parameter) -> torch.optim.Optimizer:
        name, decay = self._settings.optimizer, self._settings.weight_decay
        if name == "sgd":
            return torch.optim.SGD([parameter], weight_decay=decay)
        if name == "adamw":
            return torch.optim.AdamW([parameter], weight_decay=decay, fused=True)
        from bitsandbytes.optim import AdamW8bit  # slow to import, and most runs never need it

        return AdamW8bit([parameter], weight_decay=decay)

    def _clip(self, *_: Any) -> None:
        squares = torch.zeros((), dtype=torch.float64, device=self._model.device)
        for buffer in self._buffers:
            assert buffer.parameter.grad is not None
            # Block by block, because one fp32 sum over millions of values loses digits.
            blocks = torch.linalg.vector_norm(buffer.parameter.grad.view(-1, FLAT_BLOCK), dim=1)
            squares += blocks.double().square().sum() / buffer.share.copies
        # Summed over all ranks even when each has the whole gradient: unlike cards may round differently.
        self._norm = math.sqrt(self._model.ranks.sum(squares).item())
        limit = self._settings.max_grad_norm
        for buffer in self._buffers:
            if not math.isfinite(self._norm):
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
