"""The reference model's scores. They are all taken before the first step, so no second model is ever in memory."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from engine.data.packing import Group
from engine.objectives.interface import TrainedModel
from engine.runs import identity
from engine.runs.folder import REFERENCE_FILE
from engine.weights.files import save_tensors

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 30


class ReferenceScores:
    def __init__(self, score: Callable[[Any], Tensor], noun: str) -> None:
        """`score` makes one number of a group's log-probabilities. `noun` is what the log calls the groups."""
        self._score = score
        self._noun = noun
        self._scores: dict[int, float] = {}  # by `_key`

    def gain(self, logprobs: Any, group: Group) -> Tensor:
        """The score of these log-probabilities, less the reference's."""
        return self._score(logprobs) - self._scores[_key(group)]

    def fill(self, model: TrainedModel, batches: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        """Score all that `checkpoint` lacks. Given the run's own batches, the first step rounds alike and gains 0."""
        if checkpoint:
            self._scores = model.ranks.on_first(lambda: _read(checkpoint))
        last_log_time = -math.inf
        for batch in batches:
            groups = [group for group in batch if _key(group) not in self._scores]
            if not groups:
                continue
            if time.monotonic() - last_log_time > _SECONDS_BETWEEN_LOG_LINES:
                so_far = f": {len(self._scores):,} so far" if self._scores else ""
                log.info("Computing reference log-probabilities for the %s%s.", self._noun, so_far)
                last_log_time = time.monotonic()
            for group, logprobs in zip(groups, model.logprobs(groups), strict=True):
                self._scores[_key(group)] = self._score(logprobs).item()

    def save(self, checkpoint: Path) -> None:
        tensors = {
            "keys": torch.tensor(list(self._scores)),
            "preferences": torch.tensor(list(self._scores.values()), dtype=torch.float64),
        }
        save_tensors(tensors, checkpoint / REFERENCE_FILE)


def _key(group: Group) -> int:
    """A hash of the group's tokens that fits an int64, and is the same in every process."""
    return int(identity.of_rows([group])[:15], 16)


def _read(checkpoint: Path) -> dict[int, float]:
    stored = load_file(checkpoint / REFERENCE_FILE)
    return dict(zip(stored["keys"].tolist(), stored["preferences"].tolist(), strict=True))
