"""Supervised fine-tuning: cross-entropy, averaged over the tokens that are trained on."""

from collections.abc import Sequence

from engine.data.packing import Group
from engine.objectives.interface import BatchLoss, Objective, TrainedModel, eval_batches


class Sft(Objective):
    name = "sft"
    title = "next token"

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        return BatchLoss(batch)

    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        row_sums = []
        tokens = 0
        for batch in eval_batches(held_out):
            for logprobs in model.logprobs(batch):
                row_sums.append(logprobs.double().sum().item())
                tokens += len(logprobs)
        return {"loss": -sum(row_sums) / tokens}

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        return [-logprobs.mean().item() for batch in eval_batches(held_out) for logprobs in model.logprobs(batch)]
