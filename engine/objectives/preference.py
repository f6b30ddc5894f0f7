"""What the objectives share that learn from preferences. Each gives a pair or an answer a loss and a margin."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from engine.config.schema import RunSettings
from engine.data.packing import Group
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.objectives.interface import BatchLoss, Objective, TrainedModel

log = logging.getLogger(__name__)


class Terms(NamedTuple):
    loss: Tensor
    margin: Tensor  # above 0 if the model agrees with the data


class PreferenceObjective(Objective):
    curves: ClassVar[Mapping[str, tuple[str, str]]] = {"reward": ("reward_margin", "Reward margin")}

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        if settings.train_on_inputs:
            raise InputError(
                f"train_on_inputs: {self.title} compares only the answers. Leave it out, or set objective: sft."
            )
        self._margins: dict[Group, Tensor] = {}  # of the groups that this rank has run in the last step

    @abstractmethod
    def terms(self, logprobs: Any, group: Any) -> Terms:
        """Of one pair, or under KTO of one answer."""

    @abstractmethod
    def held_out_terms(self, model: TrainedModel, held_out: Sequence[Group]) -> Iterator[Terms]: ...

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        if not definition.lora.dropout:
            return definition
        log.warning("lora_dropout is off under %s, as in TRL: it would add noise to the margins.", self.title)
        return replace(definition, lora=replace(definition.lora, dropout=0.0))

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        def loss_fn(logprobs: Any, group: Group) -> Tensor:
            loss, margin = self.terms(logprobs, group)
            # Stored by group, so that a step that is redone after running out of memory counts each once.
            self._margins[group] = margin.detach()
            return loss

        self._margins.clear()
        return BatchLoss(batch, loss_fn, divisor=len(batch))

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        own_margins = torch.stack(list(self._margins.values())).tolist() if self._margins else []
        by_rank = model.ranks.gather(own_margins)
        return _reward_metrics([margin for margins in by_rank for margin in margins])

    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        losses, margins = map(torch.stack, zip(*self.held_out_terms(model, held_out), strict=True))
        return {"loss": losses.mean().item(), **_reward_metrics(margins.tolist())}

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        return [terms.loss.item() for terms in self.held_out_terms(model, held_out)]

    def describe_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        return [f"margin {metrics['reward_margin']:.3f}", f"accuracy {metrics['reward_accuracy']:.0%}"]


def total(logprobs: Tensor) -> Tensor:
    """In fp64, because a margin is the small difference of two long sums."""
    return logprobs.sum(dtype=torch.float64)


def _reward_metrics(margins: Sequence[float]) -> dict[str, float]:
    correct = [margin for margin in margins if margin > 0]
    return {"reward_margin": sum(margins) / len(margins), "reward_accuracy": len(correct) / len(margins)}
