"""Direct preference optimization.

A model's preference for a pair is the log-probability of the chosen answer less that of the rejected one. The reward
margin is beta * (the model's preference - the reference's), and the loss is the mean of -log sigmoid(margin).
The reference scores every pair before the first step, so no second model is ever in memory.
"""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.config.schema import RunSettings
from engine.data.example import Example
from engine.data.packing import Group, rows_of
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.model.spec import DecoderSpec
from engine.objectives.interface import Objective, TrainedModel, eval_batches
from engine.planner import data_workloads
from engine.planner.workload import Workload
from engine.runs import identity
from engine.runs.folder import REFERENCE_FILE
from engine.weights.files import save_tensors

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 30


class Dpo(Objective):
    name = "dpo"
    title = "DPO"
    needs_pairs = True
    curves: ClassVar[Mapping[str, tuple[str, str]]] = {"reward": ("reward_margin", "Reward margin")}

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        if settings.train_on_inputs:
            raise InputError("train_on_inputs: DPO compares only the answers. Leave it out, or set objective: sft.")
        self._reference_is_base = settings.dpo_reference == "base"
        self._reference_preferences: dict[int, float] = {}  # by `_pair_key`
        self._margins: dict[Group, Tensor] = {}  # of the pairs that this rank has run in the last step

    def check_rows(self, splits: Sequence[Rows]) -> None:
        pair = _first_example([rows[rows.is_pair] for rows in splits])
        single = _first_example([rows[~rows.is_pair] for rows in splits])
        if single is not None:
            why = f"objective is {self.name}" if pair is None else f"{pair.place} is a preference pair"
            raise InputError(
                f"{single.place}: it has no chosen and rejected, but {why}. Give pairs only, or set objective: sft."
            )

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        return data_workloads.of_pairs(train, held_out, self.settings.global_batch_size, spec)

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        if definition.lora.dropout:
            log.warning("lora_dropout is off under DPO, as in TRL: the reference could not drop the same inputs.")
            definition = replace(definition, lora=replace(definition.lora, dropout=0.0))
        if self._reference_is_base and definition.stored and definition.stored.trained_rows():
            raise InputError(
                "dpo_reference: base, but init_adapter has trained embedding rows. Set dpo_reference: start."
            )
        return definition

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        if checkpoint:
            self._reference_preferences = model.ranks.on_first(lambda: _read_reference(checkpoint))
        with model.adapters_disabled() if self._reference_is_base else nullcontext():
            self._score_with_reference(model, upcoming)

    def save(self, checkpoint: Path) -> None:
        tensors = {
            "keys": torch.tensor(list(self._reference_preferences)),
            "preferences": torch.tensor(list(self._reference_preferences.values()), dtype=torch.float64),
        }
        save_tensors(tensors, checkpoint / REFERENCE_FILE)

    def forward_backward(self, model: TrainedModel, batch: Sequence[Group]) -> Tensor:
        self._margins.clear()
        return model.forward_backward(batch, self._pair_loss, divisor=len(batch))

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        own_margins = torch.stack(list(self._margins.values())).tolist() if self._margins else []
        by_rank = model.ranks.gather(own_margins)
        return _reward_metrics([margin for margins in by_rank for margin in margins])

    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        margins = self._held_out_margins(model, held_out)
        loss = -logsigmoid(margins).mean().item()
        return {"loss": loss, **_reward_metrics(margins.tolist())}

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        return (-logsigmoid(self._held_out_margins(model, held_out))).tolist()

    def describe_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        return [f"margin {metrics['reward_margin']:.3f}", f"accuracy {metrics['reward_accuracy']:.0%}"]

    def _held_out_margins(self, model: TrainedModel, held_out: Sequence[Group]) -> Tensor:
        margins = []
        for batch in eval_batches(held_out):
            for pair, logprobs in zip(batch, model.logprobs(batch), strict=True):
                margins.append(self._margin(logprobs, pair).item())
        return torch.tensor(margins, dtype=torch.float64)

    def _score_with_reference(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]]) -> None:
        """It takes the run's own batches, so that the first step rounds alike and its loss is exactly ln 2."""
        scored = self._reference_preferences
        last_log_time = -math.inf
        for batch in upcoming:
            pairs = [pair for pair in batch if _pair_key(pair) not in scored]
            if not pairs:
                continue
            if time.monotonic() - last_log_time > _SECONDS_BETWEEN_LOG_LINES:
                log.info("Scoring the pairs with the reference: %d so far.", len(scored))
                last_log_time = time.monotonic()
            for pair, logprobs in zip(pairs, model.logprobs(pairs), strict=True):
                scored[_pair_key(pair)] = _preference(logprobs).item()

    def _margin(self, logprobs: tuple[Tensor, Tensor], pair: Group) -> Tensor:
        return self.settings.dpo_beta * (_preference(logprobs) - self._reference_preferences[_pair_key(pair)])

    def _pair_loss(self, logprobs: tuple[Tensor, Tensor], pair: Group) -> Tensor:
        margin = self._margin(logprobs, pair)
        # Stored by pair, so that a step that is redone after running out of memory counts each pair once.
        self._margins[pair] = margin.detach()
        return -logsigmoid(margin)


def _first_example(splits: list[Rows]) -> Example | None:
    for rows in splits:
        for group in rows[:1]:
            return rows_of(group)[0]
    return None


def _pair_key(pair: Group) -> int:
    """A hash of the pair's tokens that fits an int64, and is the same in every process."""
    return int(identity.of_rows([pair])[:15], 16)


def _read_reference(checkpoint: Path) -> dict[int, float]:
    stored = load_file(checkpoint / REFERENCE_FILE)
    return dict(zip(stored["keys"].tolist(), stored["preferences"].tolist(), strict=True))


def _preference(logprobs: tuple[Tensor, Tensor]) -> Tensor:
    """In fp64, because it is the small difference of two long sums."""
    chosen, rejected = logprobs
    return chosen.sum(dtype=torch.float64) - rejected.sum(dtype=torch.float64)


def _reward_metrics(margins: Sequence[float]) -> dict[str, float]:
    correct = [margin for margin in margins if margin > 0]
    return {"reward_margin": sum(margins) / len(margins), "reward_accuracy": len(correct) / len(margins)}
