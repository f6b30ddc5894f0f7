"""Ranks that are missing, duplicated, or cannot use NCCL are named, with the remedy."""

import ctypes
import os
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import engine
from engine.cli.main import main
from engine.cli.rank import run_as_rank
from engine.parallel import nccl
from engine.parallel.launch import rendezvous
from tests.support.ranks import run_to_failure

CLONE_NEWNS = 0x20000
# As torch 2.11 with NCCL 2.28 raised them.
START = "NCCL error in: ProcessGroupNCCL.cpp:3780, unhandled system error, NCCL version 2.28.9\nLast error:\n"
SMALL_SHM = "Error while creating shared memory segment /dev/shm/nccl-AJTe3R (size 34210176), error: No space left (28)"


def arrive_late(late):
    rendezvous._FIRST_NOTICE_SECONDS = 0.5
    if int(os.environ["RANK"]) in late:
        time.sleep(2)
    main(["plan", "--help"])


@pytest.mark.parametrize(
    ("late", "message"),
    [([1, 2], "Rank 0 is waiting for ranks 1, 2 of 3."), ([0], "Rank 2 is waiting for rank 0 at 127.0.0.1:")],
)
def test_waiting_ranks_name_the_late_ones(late, message):
    statuses, printed = run_to_failure(3, arrive_late, late, joined=False)
    assert statuses == [0, 0, 0]
    assert message in printed


def start_with(variables):
    os.environ.update(variables.get(int(os.environ["RANK"]), {}))
    main(["plan", "--help"])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({2: {"RANK": "1"}}, "Two processes have rank 1"),
        ({rank: {"WORLD_SIZE": "4"} for rank in (1, 2)}, "Give all one WORLD_SIZE"),
        ({rank: {"MASTER_ADDR": ""} for rank in range(3)}, "MASTER_ADDR or MASTER_PORT is not set"),
    ],
)
def test_a_launch_that_cannot_work(variables, message):
    statuses, printed = run_to_failure(3, start_with, variables, joined=False)
    assert statuses == [2, 2, 2]
    assert message in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        (SMALL_SHM, "--shm-size"),
        ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 60", "Two ranks are on one GPU"),
        ("Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
        ("Cuda failure 'invalid device ordinal'", "--gpus-per-node"),
        ("Something new", "NCCL_DEBUG=INFO"),
    ],
)
def test_an_nccl_error_gives_its_own_cause(cause, remedy):
    text = nccl.explain(RuntimeError(START + cause))
    assert text.startswith(cause)
    assert remedy in text
    assert "BIOS" not in text


def fail_on_rank_1(base):
    all_reduce = dist.all_reduce

    def failing(tensor, *arguments, **options):
        if tensor.dtype == torch.int32 and os.environ["RANK"] == "1":
            raise dist.DistBackendError(START + SMALL_SHM)
        return all_reduce(tensor, *arguments, **options)

    dist.all_reduce = failing
    engine.load(base)


def test_only_the_rank_that_fails_reports_an_error(short_base):
    statuses, printed = run_to_failure(2, fail_on_rank_1, short_base)
    assert statuses == [1, 1]
    assert printed.count("lorafleet: ") == printed.count("--shm-size") == 1, printed


def load_without_separate_host_ids(base):
    del os.environ["NCCL_HOSTID"]
    engine.load(base)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one GPU")
def test_two_ranks_on_one_gpu(short_base):
    statuses, printed = run_to_failure(2, load_without_separate_host_ids, short_base)
    assert statuses == [1, 1]
    assert "Two ranks are on one GPU" in printed


def load_with_a_small_dev_shm(base):
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == 0
    subprocess.run("mount --make-rprivate / && mount -t tmpfs -o size=1m small /dev/shm", shell=True, check=True)
    run_as_rank(lambda: engine.load(base))


@pytest.mark.gpu
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a mount namespace")
def test_a_small_dev_shm(short_base):
    statuses, printed = run_to_failure(2, load_with_a_small_dev_shm, short_base, joined=False)
    assert statuses == [1, 1]
    assert "--shm-size" in printed
