"""GRPO's clipped loss of a batch of samples, as TRL's GRPOTrainer has it.

For each token, -min(ratio * advantage, clip(ratio) * advantage) + beta * KL, where the ratio compares the token's
probability now with that when it was sampled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.config.schema import RunSettings
from engine.objectives.interface import BatchLoss, TrainedModel
from engine.objectives.samples import Sample


class GrpoLoss:
    """One instance serves one step."""

    def __init__(self, settings: RunSettings, samples: Sequence[Sample]) -> None:
        self._settings = settings
        self._samples = samples
        self._unmasked = [sample for sample in samples if not sample.is_masked]
        self._tokens = max(sum(sample.target_count for sample in self._unmasked), 1)
        # Sums over a sample's tokens. They are stored by sample, so that a step that is redone counts each once.
        self._kl: dict[Sample, Tensor] = {}
        self._clipped: dict[Sample, Tensor] = {}

    def of_batch(self, needs_all_rows: bool) -> BatchLoss:
        """Samples that add nothing to the gradient are left out, unless the model `needs_all_rows` for its own loss."""
        settings = self._settings
        rows = [sample for sample in self._unmasked if sample.advantage or settings.grpo_beta or needs_all_rows]
        divisors = {
            "dapo": self._tokens,
            "grpo": len(self._samples),
            "dr_grpo": len(self._samples) * settings.max_new_tokens,
        }
        # Every step has a backward pass, which some modes need.
        rows = rows or [self._samples[0]]
        return BatchLoss(rows, self._of_sample, divisors[settings.grpo_loss], settings.temperature)

    def metrics(self, model: TrainedModel) -> dict[str, float]:
        """Means over the tokens that are trained on."""
        sums = {}
        if self._settings.grpo_beta:
            sums["kl"] = self._kl
        if self._settings.num_iterations > 1:
            sums["clipped_share"] = self._clipped
        metrics = {}
        for name, by_sample in sums.items():
            own = torch.stack(list(by_sample.values())).sum().item() if by_sample else 0.0
            metrics[name] = sum(model.ranks.gather(own)) / self._tokens
        return metrics

    def _of_sample(self, logprobs: Tensor, sample: Sample) -> Tensor:
        settings = self._settings
        if sample.is_masked:
            return logprobs.new_zeros(())
        if sample.old_logprobs is None:
            # Every ratio is 1, so none is clipped, and a whole answer's has the gradient of its tokens' mean.
            log_ratios = logprobs - logprobs.detach()
            loss = -sample.advantage * log_ratios.exp().sum()
        else:
            log_ratios = logprobs - _beside(logprobs, sample.old_logprobs)
            loss = self._clipped_loss(log_ratios, sample)
        if sample.reference_logprobs is not None:
            gaps = _beside(logprobs, sample.reference_logprobs) - logprobs
            # Without the ratios, its gradient would not be that of the KL divergence.
            kl = ((gaps.exp() - gaps - 1) * log_ratios.exp()).sum()
            self._kl[sample] = kl.detach()
            loss = loss + settings.grpo_beta * kl
        return loss / len(logprobs) if settings.grpo_loss == "grpo" else loss

    def _clipped_loss(self, log_ratios: Tensor, sample: Sample) -> Tensor:
        settings = self._settings
        if settings.importance_sampling_level == "sequence":
            log_ratios = log_ratios.mean().expand_as(log_ratios)
        ratios = log_ratios.exp()
        # The minimum of the two terms clips only on the side that the advantage pushes towards.
        if sample.advantage >= 0:
            high = settings.grpo_epsilon if settings.grpo_epsilon_high is None else settings.grpo_epsilon_high
            clipped = ratios.clamp(max=1 + high)
        else:
            clipped = ratios.clamp(min=1 - settings.grpo_epsilon)
        if sample.advantage:
            self._clipped[sample] = (clipped != ratios).sum()
        return -sample.advantage * clipped.sum()


def _beside(logprobs: Tensor, on_host: Tensor) -> Tensor:
    return on_host.to(logprobs.device, non_blocking=True)
