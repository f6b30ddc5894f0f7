"""How many of a sweep's runs train at once."""

from dataclasses import replace

import pytest

from engine.planner.remedies import make_plan
from tests.support.jobs import job_for


def plans(gpus, ranks, **keys):
    """Of the largest run alone, and of the sweep."""
    job = job_for("llama-7b", gpus, **keys)
    definitions = [replace(job.definition, lora=job.definition.lora.with_rank(rank)) for rank in ranks]
    sweep = job.for_sweep(definitions, ["adamw"] * len(ranks))
    return make_plan(replace(job, definition=sweep.definition)), make_plan(sweep)


def test_spare_memory_takes_all_the_runs_and_counts_each_as_large_as_it_is():
    alone, sweep = plans("h100", [8, 8, 32, 32], max_length=256, global_batch_size=8)
    assert sweep.job.at_once == 4
    assert sweep.ranks[0].memory.training == 2.5 * alone.ranks[0].memory.training
    assert sweep.ranks[0].memory.weights == alone.ranks[0].memory.weights
    assert sweep.ranks[0].graph_tokens == alone.ranks[0].graph_tokens > 0


def test_more_runs_at_once_are_not_bought_with_recomputation():
    alone, sweep = plans("rtx3090", [64] * 4, global_batch_size=8)
    assert sweep.job.at_once == 1
    assert sweep.seconds == alone.seconds


def test_runs_that_do_not_all_fit_go_in_equal_groups():
    _, sweep = plans("h100", [128] * 12, max_length=256, global_batch_size=8)
    assert sweep.job.at_once in (4, 6)
    assert not sweep.shortfall


@pytest.mark.parametrize(
    ("gpus", "keys", "gain"),
    [
        ("gtx1070x5", {"max_length": 512, "global_batch_size": 8}, 1.25),
        ("rtx3090x2", {"max_length": 256, "global_batch_size": 4, "parallel": "fsdp"}, 3),
    ],
    ids=["pipeline", "fsdp"],
)
def test_runs_together_fill_gaps_and_share_fetches(gpus, keys, gain):
    alone, sweep = plans(gpus, [8, 8, 32, 32], **keys)
    assert sweep.job.at_once == 4
    assert alone.seconds > gain * sweep.seconds
