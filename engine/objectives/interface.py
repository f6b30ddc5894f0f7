"""What the training loop asks of an objective, and what an objective may ask of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from engine.config.schema import RunSettings
from engine.data.example import batches
from engine.data.packing import Group
from engine.data.token_file import Rows
from engine.model.definition import ModelDefinition
from engine.model.spec import DecoderSpec
from engine.parallel.ranks import Ranks
from engine.planner import data_workloads
from engine.planner.sampling import SamplingLoad
from engine.planner.workload import Workload
from engine.sampling.requests import Completion, Prompt

# Takes a row's log-probabilities and the row, or a tuple of each for a group of rows, and returns a sum.
LossFunction = Callable[[Any, Any], Tensor]

# Evaluation holds the log-probabilities of this many rows at once.
_EVAL_BATCH_ROWS = 1024


class BatchLoss(NamedTuple):
    """A step's rows and its loss, as the arguments of `Model.forward_backward`."""

    batch: Sequence[Group]
    loss_fn: LossFunction | None = None
    divisor: float | None = None
    temperature: float = 1.0


class TrainedModel(Protocol):
    """The part of `engine.training.model.Model` that objectives use."""

    ranks: Ranks

    def logprobs(self, batch: Sequence[Group], temperature: float = 1.0) -> list: ...

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_new_tokens: int = ...,
        temperature: float = ...,
        top_p: float = ...,
        n: int = ...,
        seed: int = ...,
    ) -> list[list[Completion]]: ...

    def adapters_disabled(self) -> AbstractContextManager[None]: ...


# Inside the context that it returns, the model is as before step 1.
AsBeforeTraining = Callable[[], AbstractContextManager[None]]


class Standing(NamedTuple):
    """Where the run stands."""

    steps_done: int = 0
    total_steps: int = 0
    steps_per_epoch: int = 1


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
        self.standing = Standing()  # the loop keeps it up to date

    @property
    def needs_start(self) -> bool:
        """Whether the run has to keep a host copy of the weights that it starts with."""
        return False

    def own_settings(self) -> dict[str, Any]:
        """The values of `keys`, as a checkpoint records them."""
        values = self.settings.model_dump(mode="json", include=set(self.keys))
        return {key: values[key] for key in self.keys}

    def plots(self) -> dict[str, tuple[str, str]]:
        """As `curves`, but all of them. The report shows the first one large."""
        return {"loss": ("loss", "Loss"), **self.curves}

    def check_rows(self, splits: Sequence[Rows]) -> None:
        """Raise InputError for rows that it cannot train on."""
        return None

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        """What its micro-batches can hold, for the planner."""
        return data_workloads.of_rows(train, held_out, self.settings.global_batch_size)

    def sampling_load(self, train: Rows, held_out: Rows) -> SamplingLoad | None:
        """What it samples, for the planner."""
        return None

    def assumed_work(self, max_length: int, batch_size: int, spec: DecoderSpec) -> tuple[Workload, SamplingLoad | None]:
        """As `workload` and `sampling_load`, for a plan without data."""
        return Workload.assumed(max_length, batch_size, 2 if self.needs_pairs else 1), None

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        """The model as this objective trains it. It is called before the weights load, and may refuse the model."""
        return definition

    def load(self, ranks: Ranks, definition: ModelDefinition) -> None:
        """Load what else it needs for training, before the weights are."""
        return None

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        """Called once, with every batch that the run will train or evaluate on.

        The model is still as it was before the first step, even if the run resumes from `checkpoint`.
        """
        return None

    def save(self, checkpoint: Path) -> None:
        """Add what `prepare` has worked out to a checkpoint. Only rank 0 calls it."""
        return None

    def saver(self, steps_done: int) -> Callable[[Path], None]:
        """What writes its files into the checkpoint of this step. A thread calls that, while the run continues."""
        return self.save

    def progress(self) -> int:
        """A count that rises while it works outside the model, so that the other ranks do not give up waiting."""
        return 0

    def rows_for(self, model: TrainedModel, batch: Sequence[Group], as_before: AsBeforeTraining) -> Sequence[Group]:
        """The rows of a step that has this batch of the data. It may call `as_before` only if it `needs_start`."""
        return batch

    @abstractmethod
    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        """What to take the gradient of. The loop runs it, perhaps together with other adapters' steps."""

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        """What the last step has measured, beside its loss."""
        return {}

    @abstractmethod
    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        """The `loss` on the validation set, or else their `reward`, and any other metrics."""

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        """Each validation row's own loss, by which the report finds the worst. Prompts have none."""
        return []

    def describe_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        """The phrases that the progress line shows for the result of `step_metrics`."""
        return []


def eval_batches(held_out: Sequence[Group]) -> Iterable[list[Group]]:
    return batches(held_out, _EVAL_BATCH_ROWS, shuffle=False)
