"""How much better each answer is than the others to its prompt. NaN stands for an answer without a reward."""

import numpy as np
from numpy.typing import NDArray

_SMALLEST_SPREAD = 1e-4


def group_advantages(rewards: NDArray[np.float64], scale: str) -> NDArray[np.float64]:
    """`rewards` has a row for each prompt. `scale` is the key scale_rewards. An answer without a reward gets 0."""
    advantages = np.zeros_like(rewards)
    batch_spread = spread(rewards)
    for group, result in zip(rewards, advantages, strict=True):
        # The mean of equal rewards may round away from them, which the division would magnify.
        if not has_signal(group):
            continue
        result[:] = group - np.nanmean(group)
        if scale != "none":
            result /= (spread(group) if scale == "group" else batch_spread) + _SMALLEST_SPREAD
    return np.nan_to_num(advantages, nan=0.0)


def has_signal(group: NDArray[np.float64]) -> bool:
    """Whether some answer is better than another."""
    return len(np.unique(_known(group))) > 1


def mean(rewards: NDArray[np.float64]) -> float:
    known = _known(rewards)
    return float(known.mean()) if len(known) else np.nan


def spread(rewards: NDArray[np.float64]) -> float:
    """The sample's standard deviation."""
    known = _known(rewards)
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def _known(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    return rewards[~np.isnan(rewards)]
