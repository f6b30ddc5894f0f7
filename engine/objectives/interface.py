"""What the training loop asks of an objective, and what an objective may ask of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor

from engine.config.schema import RunSettings
from engine.data.example import batches
from engine.data.packing import Group
from engine.data.token_file import Rows
from engine.model.definition import ModelDefinition
from engine.model.spec import DecoderSpec
from engine.parallel.ranks import Ranks
from engine.planner import data_workloads
from engine.planner.workload import Workload

# Takes a row's log-probabilities and the row, or a tuple of each for a group of rows, and returns a sum.
LossFunction = Callable[[Any, Any], Tensor]

# Evaluation holds the log-probabilities of this many rows at once.
_EVAL_BATCH_ROWS = 1024


class TrainedModel(Protocol):
    """The part of `engine.training.model.Model` that objectives use."""

    ranks: Ranks

    def forward_backward(
        self, batch: Sequence[Group], loss_fn: LossFunction | None = None, divisor: float | None = None
    ) -> Tensor: ...

    def logprobs(self, batch: Sequence[Group]) -> list: ...

    def adapters_disabled(self) -> AbstractContextManager[None]: ...


class Objective(ABC):
    """Every rank makes the same calls. The constructor raises InputError for settings that it cannot follow."""

    name: ClassVar[str]  # is stored in checkpoints, so it must never change
    title: ClassVar[str]  # is shown in the model card
    needs_pairs: ClassVar[bool] = False
    keys: ClassVar[tuple[str, ...]] = ()  # the config keys that only this objective reads
    learning_rate: ClassVar[float | None] = None  # in place of the key's default
    # What the report plots beside the loss: for each plot's HTML id, the metric's key and a title.
    curves: ClassVar[Mapping[str, tuple[str, str]]] = {}

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings

    def check_rows(self, splits: Sequence[Rows]) -> None:
        """Raise InputError for rows that it cannot train on."""
        return None

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        """What its micro-batches can hold, for the planner."""
        return data_workloads.of_rows(train, held_out, self.settings.global_batch_size)

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        """The model as this objective trains it. It is called before the weights load, and may refuse the model."""
        return definition

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        """Called once, with every batch that the run will train or evaluate on.

        The model is still as it was before the first step, even if the run goes on from `checkpoint`.
        """
        return None

    def save(self, checkpoint: Path) -> None:
        """Add what `prepare` has worked out to a checkpoint. Only rank 0 calls it."""
        return None

    @abstractmethod
    def forward_backward(self, model: TrainedModel, batch: Sequence[Group]) -> Tensor:
        """Add the batch's gradient to the model's, and return its loss."""

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        """What the last `forward_backward` has measured, beside its loss."""
        return {}

    @abstractmethod
    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        """The `loss` on the held-out rows, and any other metrics."""

    @abstractmethod
    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        """Each held-out row's own loss, by which the report finds the worst."""

    def describe_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        """The phrases that the progress line shows for the result of `step_metrics`."""
        return []


def eval_batches(held_out: Sequence[Group]) -> Iterable[list[Group]]:
    return batches(held_out, _EVAL_BATCH_ROWS, shuffle=False)
