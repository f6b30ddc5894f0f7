"""Whatever happens to one rank, all end soon, and the cause is reported once."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch

import engine
from engine.layers.layer import Layer
from engine.parallel import heartbeat, ranks
from engine.training.loop.dataset import Dataset
from engine.training.optimizer import Optimizer
from tests import soak
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import checkpoints_in


def with_a_fault(config, rank, fault):
    heartbeat.SILENT_SECONDS = 3
    heartbeat.STALL_WARNING_SECONDS = 2
    heartbeat.STALL_LIMIT_SECONDS = 4
    step = Optimizer.step

    def stuck_here(*_, **__):
        match fault:
            case "raises":
                raise ZeroDivisionError("the first error")
            case "sleeps":
                time.sleep(600)
        os.kill(os.getpid(), fault)

    def then_fail(optimizer):
        if optimizer.steps == 2 and ranks.join().rank == rank:
            Layer.run_forward = stuck_here
        return step(optimizer)

    Optimizer.step = then_fail
    engine.train(config | {"save_steps": 1})


def test_an_error_on_one_rank(config):
    statuses, printed = run_to_failure(3, with_a_fault, config | {"parallel": "fsdp"}, 2, "raises")
    assert statuses == [1, 1, 1]
    assert printed.count("Traceback") == printed.count("ZeroDivisionError: the first error") == 1, printed
    assert "lorafleet: " not in printed


def test_a_rank_that_is_killed_while_the_others_are_in_a_collective(config):
    statuses, printed = run_to_failure(3, with_a_fault, config | {"parallel": "pipeline"}, 1, signal.SIGKILL)
    assert statuses == [1, -signal.SIGKILL, 1]
    assert printed.count("lorafleet: ") == printed.count("Rank 1 is gone") == 1, printed
    assert "Traceback" not in printed
    assert max(checkpoints_in(config["output_dir"])) >= 2


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_a_rank_that_falls_silent_is_named(config, rank):
    statuses, printed = run_to_failure(3, with_a_fault, config, rank, signal.SIGSTOP, ending=2)
    assert statuses == [None if each == rank else 1 for each in range(3)]
    assert printed.count("lorafleet: ") == printed.count(f"Rank {rank} has not answered") == 1, printed


@pytest.mark.parametrize("mode", [pytest.param("ddp", marks=pytest.mark.slow), "pipeline"])
def test_a_stalled_collective_names_the_missing_rank(config, mode):
    statuses, printed = run_to_failure(3, with_a_fault, config | {"parallel": mode}, 1, "sleeps")
    assert statuses == [1, 1, 1]
    assert printed.count("lorafleet: ") == 1
    assert re.findall(r"rank (\d) is in (\w+)", printed) == [("1", "stuck_here")] * 2, "a warning, and then the end"


def with_slow_data(config, fails):
    """The collectives of training give up after 3 seconds."""
    read = Dataset.read

    def slow_read(*arguments):
        if ranks.join().rank == 1:
            if fails:
                raise engine.InputError("rows.jsonl: only this rank cannot read it.")
            time.sleep(5)
        return read(*arguments)

    ranks.join()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    Dataset.read = slow_read
    heartbeat.SILENT_SECONDS = 3
    return len(engine.train(config))


@pytest.mark.slow
def test_data_may_take_longer_than_the_collectives_timeout(config):
    assert run_ranks(2, with_slow_data, config, False) == [8, 8]


def test_data_that_fails_on_one_rank(config):
    statuses, printed = run_to_failure(2, with_slow_data, config, True)
    assert statuses == [2, 2]
    assert printed.splitlines()[1:] == ["lorafleet: rows.jsonl: only this rank cannot read it."]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the forked ranks run on the CPU")
def test_a_short_soak(tmp_path):
    assert {kill.victim for kill in soak.run(tmp_path, kills=5, seed=0, forked=True)} == {
        "launcher",
        "rank 0",
        "rank 1",
    }
