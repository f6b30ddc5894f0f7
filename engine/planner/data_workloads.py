"""The workload of a run's rows: the lengths of all that is packed into micro-batches, and how many a batch can have."""

from collections.abc import Sequence

import numpy as np

from engine.data.token_file import Rows
from engine.model.spec import DecoderSpec
from engine.planner.workload import Workload


def of_rows(train: Rows, held_out: Rows, batch_size: int) -> Workload:
    """Each piece of a conversation is packed as a row of its own."""
    lengths = np.concatenate([rows.of_examples("length") for rows in (train, held_out)])
    most_pieces = np.sort(train.sizes)[::-1][:batch_size].sum()
    return Workload.of(lengths.tolist(), int(most_pieces))


def of_pairs(train: Rows, held_out: Rows, batch_size: int, spec: DecoderSpec) -> Workload:
    if spec.pads_rows:
        # The shorter side of a pair is padded to the longer one.
        lengths = 2 * np.concatenate([rows.of_rows("length", np.maximum) for rows in (train, held_out)])
    else:
        lengths = np.concatenate([rows.of_rows("length") for rows in (train, held_out)])
    return Workload.of(lengths.tolist(), min(batch_size, len(train)), group=2)


def of_answers(
    prompt_lengths: Sequence[int], batch_size: int, answers: int, new_tokens: int, spec: DecoderSpec
) -> Workload:
    """Each of a step's `batch_size` prompts has `answers` rows, with up to `new_tokens` tokens after it."""
    lengths = np.repeat(np.asarray(prompt_lengths) + new_tokens, answers)
    return Workload.of(lengths.tolist(), batch_size * answers)
