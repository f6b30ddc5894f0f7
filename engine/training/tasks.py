"""What a run optimizes and measures: the next token, or the preferred answer."""

import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from engine.data.example import batches
from engine.data.packing import Group
from engine.runs.folder import REFERENCE_FILE
from engine.runs.identity import of_rows
from engine.training.model import Model
from engine.weights.files import save_tensors

log = logging.getLogger(__name__)

_EVAL_ROWS = 1024  # whose log-probabilities are held at once
_SECONDS_BETWEEN_LINES = 30


class NextToken:
    def __init__(self, model: Model) -> None:
        self.model = model

    def prepare(self, planned: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        """Called on the starting model, with every batch that the run will train or evaluate on."""

    def save(self, checkpoint: Path) -> None:
        """Add what `prepare` has worked out to a checkpoint."""

    def forward_backward(self, batch: Sequence[Group]) -> Tensor:
        return self.model.forward_backward(batch)

    def metrics(self, batch: Sequence[Group]) -> dict[str, float]:
        """Of the last `forward_backward`, beside its loss."""
        return {}

    def evaluate(self, held_out: Sequence[Group]) -> dict[str, float]:
        rows = (row for batch in eval_batches(held_out) for row in self.model.logprobs(batch))
        sums, counts = zip(*((row.double().sum().item(), len(row)) for row in rows), strict=True)
        return {"loss": -sum(sums) / sum(counts)}


class Dpo(NextToken):
    """The loss is -log sigmoid(beta * (preference - the reference's preference)), averaged over pairs."""

    def __init__(self, model: Model, beta: float, reference: str) -> None:
        super().__init__(model)
        self.beta = beta
        self.reference_is_base = reference == "base"
        self.reference: dict[int, float] = {}  # by a hash of the pair's tokens, which outlasts the process
        self._margins: dict[Group, Tensor] = {}

    def prepare(self, planned: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        self.reference = self.model.ranks.on_first(lambda: _read_reference(checkpoint)) if checkpoint else {}
        if not self.reference_is_base:
            self._score(planned)
            return
        adapters = self.model.adapters.flat.data
        start = adapters.to("cpu", copy=True)
        adapters.zero_()
        self._score(planned)
        adapters.copy_(start)

    def _score(self, planned: Iterable[Sequence[Group]]) -> None:
        """Batch by batch, so that the first step rounds as its reference did, and its loss is exactly ln 2."""
        last_line = -float("inf")
        for batch in planned:
            if not (pairs := [pair for pair in batch if _key(pair) not in self.reference]):
                continue
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info("Scoring the pairs with the reference: %d so far.", len(self.reference))
                last_line = time.monotonic()
            self.reference.update(zip(map(_key, pairs), self._preferences(pairs), strict=True))

    def save(self, checkpoint: Path) -> None:
        keys = torch.tensor(list(self.reference))
        values = torch.tensor(list(self.reference.values()), dtype=torch.float64)
        save_tensors({"keys": keys, "preferences": values}, checkpoint / REFERENCE_FILE)

    def loss_fn(self, logprobs: tuple[Tensor, Tensor], pair: Group) -> Tensor:
        margin = self.beta * (_preference(logprobs) - self.reference[_key(pair)])
        self._margins[pair] = margin.detach()
        return -torch.nn.functional.logsigmoid(margin)

    def forward_backward(self, batch: Sequence[Group]) -> Tensor:
        self._margins.clear()
        return self.model.forward_backward(batch, self.loss_fn, divisor=len(batch))

    def metrics(self, batch: Sequence[Group]) -> dict[str, float]:
        mine = torch.stack(list(self._margins.values())).tolist() if self._margins else []
        return _rewards([margin for margins in self.model.ranks.gather(mine) for margin in margins])

    def evaluate(self, held_out: Sequence[Group]) -> dict[str, float]:
        found = (preference for batch in eval_batches(held_out) for preference in self._preferences(batch))
        margins = [self.beta * (now - self.reference[_key(pair)]) for pair, now in zip(held_out, found, strict=True)]
        loss = -torch.nn.functional.logsigmoid(torch.tensor(margins, dtype=torch.float64)).mean().item()
        return {"loss": loss, **_rewards(margins)}

    def _preferences(self, pairs: Sequence[Group]) -> list[float]:
        return [_preference(logprobs).item() for logprobs in self.model.logprobs(pairs)]


def eval_batches(held_out: Sequence[Group]) -> Iterable[list[Group]]:
    return batches(held_out, _EVAL_ROWS, shuffle=False)


def _key(pair: Group) -> int:
    return int(of_rows([pair])[:15], 16)


def _read_reference(checkpoint: Path) -> dict[int, float]:
    stored = load_file(checkpoint / REFERENCE_FILE)
    return dict(zip(stored["keys"].tolist(), stored["preferences"].tolist(), strict=True))


def _preference(logprobs: Any) -> Tensor:
    """In fp64, because it is the small difference of two long sums."""
    chosen, rejected = logprobs
    return chosen.sum(dtype=torch.float64) - rejected.sum(dtype=torch.float64)


def _rewards(margins: Sequence[float]) -> dict[str, float]:
    return {
        "reward_margin": sum(margins) / len(margins),
        "reward_accuracy": sum(margin > 0 for margin in margins) / len(margins),
    }
