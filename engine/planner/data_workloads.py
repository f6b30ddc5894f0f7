"""The workload of a run's rows: the lengths of all that is packed into micro-batches, and how many a batch can have."""

from collections.abc import Sequence
from dataclasses import replace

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
    workload = Workload.of(lengths.tolist(), min(batch_size, len(train)), group=2)
    if workload.attended > spec.longest_sharing_row:
        return workload
    # What is not trained on is the prompt, which both sides have.
    untrained = 1 - train.of_examples("targets").sum() / train.of_examples("length").sum()
    return workload.sharing(float(untrained * workload.mean / 2))


def of_answers(
    prompt_lengths: Sequence[int], batch_size: int, answers: int, new_tokens: int, spec: DecoderSpec
) -> Workload:
    """Each of a step's `batch_size` prompts has `answers` rows, with up to `new_tokens` tokens after it."""
    prompts = np.repeat(prompt_lengths, answers)
    workload = Workload.of((prompts + new_tokens).tolist(), batch_size * answers)
    # An answer may end after one token.
    shortest_rows = tuple(length - new_tokens + 1 for length in workload.shortest_rows)
    workload = replace(workload, shortest=shortest_rows[0], shortest_rows=shortest_rows)
    if workload.attended > spec.longest_sharing_row:
        return workload
    return workload.sharing(workload.mean - new_tokens, answers)
