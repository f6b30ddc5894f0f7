"""Direct preference optimization.

A model's preference for a pair is the log-probability of the chosen answer less that of the rejected one. The reward
margin is beta * (the model's preference - the reference's), and the loss is the mean of -log sigmoid(margin).
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.config.schema import RunSettings
from engine.data.packing import Group
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.objectives.interface import TrainedModel
from engine.objectives.pairs import PairObjective
from engine.objectives.preference import Terms, total
from engine.objectives.reference_scores import ReferenceScores


class Dpo(PairObjective):
    name = "dpo"
    title = "DPO"

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._reference_is_base = settings.dpo_reference == "base"
        self._reference = ReferenceScores(_preference, "pairs")

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        if self._reference_is_base and definition.stored and definition.stored.trained_rows():
            raise InputError(
                "dpo_reference: base, but init_adapter has trained embedding rows. Set dpo_reference: start."
            )
        return super().adapt_definition(definition)

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        with model.adapters_disabled() if self._reference_is_base else nullcontext():
            self._reference.fill(model, upcoming, checkpoint)

    def save(self, checkpoint: Path) -> None:
        self._reference.save(checkpoint)

    def terms(self, logprobs: tuple[Tensor, Tensor], pair: Group) -> Terms:
        margin = self.settings.dpo_beta * self._reference.gain(logprobs, pair)
        return Terms(-logsigmoid(margin), margin)


def _preference(logprobs: tuple[Tensor, Tensor]) -> Tensor:
    chosen, rejected = logprobs
    return total(chosen) - total(rejected)
