"""Reward functions as TRL's users write them. Runs load this file by its path."""

import os

# The reward `fragile` fails in the way that the file of this name, beside the row's `folder`, says.
FAULT_FILE = "fault"


def low_ids(completion_ids, limit, **others):
    """The share of an answer's tokens whose id is below its row's limit. It abstains for rows without one."""
    return [
        None if most is None else sum(token < most for token in ids) / len(ids)
        for ids, most in zip(completion_ids, limit, strict=True)
    ]


async def short(prompts, completions, completion_ids, trainer_state, log_metric, **others):
    """It abstains for answers of three tokens, and gives all answers to the last prompt the same."""
    assert [message["role"] for (message,) in completions] == ["assistant"] * len(prompts)
    log_metric("steps_done", trainer_state.global_step)
    return [
        None if len(ids) == 3 else 1.0 if "same" in prompt[-1]["content"] else 1 / len(ids)
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def constant(completions, **others):
    return [0.1] * len(completions)


def fragile(completion_ids, limit, folder, trainer_state, **others):
    values = low_ids(completion_ids, limit)
    path = os.path.join(folder[0], FAULT_FILE)
    if trainer_state.global_step < 2 or not os.path.exists(path):
        return values
    with open(path) as file:
        fault = file.read()
    if fault == "count":
        return values[1:]
    if fault == "nan":
        return [float("nan") if most == 200 else value for value, most in zip(values, limit, strict=True)]
    return [1 / (most - 200) if most else None for most in limit]
