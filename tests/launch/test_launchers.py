"""One config gives the same losses from every launcher. The ranks run on the CPU, so any machine has enough."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import reference, tiny
from tests.support.layouts import LEARNING_RATE, reference_steps
from tests.support.ranks import ROOT, free_port
from tests.support.runs import adapter_of, metrics_of

ROWS = tiny.make_rows([1, 3, 9, 27, 4, 6, 2])
PYTHON = sys.executable


def start(*command, **env):
    path = f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": path} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, **pipes)


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture
def config(base, adapter, tmp_path):
    settings = {
        "model": str(base),
        "init_adapter": str(adapter),
        "data": str(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)),
        "output_dir": str(tmp_path / "run"),
        "global_batch_size": 3,
        "shuffle": False,
        "optimizer": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler": "constant",
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "run.yaml"


@pytest.fixture
def check(base, adapter, tmp_path):
    def check(output, mode, ranks):
        expected = reference_steps(reference.load(base, adapter), [ROWS[:3], ROWS[3:6], ROWS[6:]])
        metrics = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
        assert [line["loss"] for line in metrics] == pytest.approx(expected["losses"], rel=1e-5)
        assert output.count(f"{mode}, fp32") == output.count(f"Ranks 0-{ranks - 1}: ") == 1, output
        reference.load(base, tmp_path / "run")

    return check


def test_nproc(config, check):
    check(finish(start(PYTHON, "-m", "engine", "train", config, "--nproc", 2)), "ddp", 2)


@pytest.mark.slow
def test_torchrun_restarts_after_a_dead_rank(config, check):
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=1", "-m", "tests.support.dying_once"]
    settings = ["--parallel", "pipeline", "--save_steps", 1, "--resume", "false"]
    output = finish(start(PYTHON, "-m", "torch.distributed.run", *flags, "train", config, *settings))
    restart = output[output.rindex("pipeline, fp32") :]
    assert "Resuming from" in restart
    check(restart, "pipeline", 2)


@pytest.mark.slow
def test_torchrun_on_two_nodes(config, check):
    env = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [start("launch/torchrun.sh", config, NODE_RANK=str(node), **env) for node in range(2)]
    check("".join(map(finish, nodes)), "ddp", 2)


@pytest.mark.parametrize(
    ("mode", "module"),
    [("fsdp", "engine"), pytest.param("zero3", "tests.support.quick_deepspeed", marks=pytest.mark.slow)],
)
def test_accelerate_picks_the_mode(config, check, mode, module):
    launcher = ["--config_file", f"launch/accelerate/{mode}.yaml", "--main_process_port", free_port()]
    output = finish(start(PYTHON, "-m", "accelerate.commands.launch", *launcher, "-m", module, "train", config))
    check(output, mode, 2)
    assert "no effect" not in output


def slurm_nodes():
    if not shutil.which("sinfo"):
        return 0
    try:
        found = subprocess.run(["sinfo", "-h", "-t", "idle", "-o", "%D"], capture_output=True, text=True, timeout=5)
    except subprocess.TimeoutExpired:
        return 0
    return max(map(int, found.stdout.split()), default=0)


@pytest.fixture
def cluster():
    if slurm_nodes() < 2:
        pytest.skip("needs a SLURM cluster with two idle nodes")


def slurm(*command):
    return finish(start(*command)).strip()


def start_requeued_job():
    """It would wait two minutes."""
    deadline = time.monotonic() + 300
    while not (job := re.search(r"(\d+) BeginTime", slurm("squeue", "-h", "--states=PENDING", "--format=%i %r"))):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    time.sleep(2)  # SLURM refuses to start a job in the second in which it has revoked its credential
    slurm("scontrol", "update", f"JobId={job[1]}", "StartTime=now")


@pytest.fixture
def submit(cluster, tmp_path):
    """Runs the batch script with a `lorafleet` that only says what it got. Returns the job's status and lines."""
    stand_in = tmp_path / "lorafleet"
    stand_in.write_text(
        "#!/bin/sh\n"
        'echo "$SLURM_PROCID $SLURM_STEP_NUM_TASKS $SLURM_NODEID $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES"\n'
        'exit "$2"\n'
    )
    stand_in.chmod(0o755)

    def submit(flags, status=0, meanwhile=lambda: None):
        command = ["sbatch", "--wait", *flags.split(), f"--output={tmp_path}/log-%j", "launch/slurm.sbatch", status]
        job = start(*command, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        meanwhile()
        output = job.communicate(timeout=60)[0]
        assert "Submitted" in output, output
        return job.returncode, [line for log in tmp_path.glob("log-*") for line in log.read_text().splitlines()]

    return submit


@pytest.mark.parametrize(
    ("flags", "gpus_by_node", "cpus"),
    [
        ("--gres=gpu:1", [1], 2),
        ("--nodes=2 --gpus-per-node=1 --cpus-per-gpu=3", [1, 1], 3),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-node=2", [2, 2], 2),
        ("--ntasks-per-node=1 --gres=gpu:2", [2], 2),
        ("--nodes=2 --gpus=3 --mincpus=4", [1, 2], 2),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", [2, 2], 2),
        ("--nodes=1 --ntasks=2 --gpus-per-task=1", [2], 2),
    ],
)
def test_sbatch_starts_a_rank_for_each_gpu(submit, flags, gpus_by_node, cpus):
    status, lines = submit(flags)
    assert status == 0, lines
    ranks, sizes, nodes, shares, visible = zip(*map(str.split, lines), strict=True)
    assert sorted(map(int, ranks)) == list(range(sum(gpus_by_node)))
    assert set(sizes) == {str(len(ranks))}
    assert set(shares) == {str(cpus)}
    assert sorted(map(nodes.count, set(nodes))) == gpus_by_node
    assert [len(gpus.split(",")) for gpus in visible] == list(map(nodes.count, nodes))


def test_each_job_of_an_sbatch_array_counts_only_its_own_gpus(submit):
    status, lines = submit("--array=0-1 --gres=gpu:1")
    assert status == 0, lines
    assert [line.split()[:2] for line in lines] == [["0", "1"], ["0", "1"]]


def test_sbatch_without_gpus_gets_two_on_each_node(submit):
    status, lines = submit("--nodes=2", meanwhile=start_requeued_job)
    assert status == 0, lines
    assert sorted(line for line in lines if line[0].isdigit()) == [f"{rank} 4 {rank // 2} 2 0,1" for rank in range(4)]


def test_sbatch_that_cannot_get_gpus_says_how_to_ask(submit):
    status, lines = submit("--nodes=2 --no-requeue")
    assert status != 0
    assert any("--gpus-per-node" in line for line in lines)


def test_sbatch_ends_with_the_ranks_status(submit):
    assert submit("--gres=gpu:2", status=3)[0] == 3


def test_sbatch_on_two_nodes(cluster, config, check, tmp_path):
    size = ["--nodes=2", "--gpus-per-node=2"]
    command = ["sbatch", "--wait", *size, f"--output={tmp_path}/log", "launch/slurm.sbatch", config]
    finish(start(*command, "--parallel", "fsdp", "--dtype", "fp32"))
    check((tmp_path / "log").read_text(), "fsdp", 4)


def test_a_slurm_job_is_signalled_requeues_and_finishes(cluster, config, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)

    log = tmp_path / "log"
    metrics = tmp_path / "run/metrics.jsonl"
    flags = ["--max_steps", 150, "--dtype", "fp32", "--learning_rate", 0.01]
    size = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1"]
    job = slurm("sbatch", "--parsable", *size, "--time=30", f"--output={log}", "launch/slurm.sbatch", config, *flags)
    wait_for(lambda: metrics.exists() and metrics.read_text())
    slurm("scancel", "--signal=USR1", job)
    start_requeued_job()
    assert "Stopped by SIGUSR1" in log.read_text()
    wait_for(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
    assert "Resuming from" in log.read_text()
    finish(start(PYTHON, "-m", "engine", "train", config, *flags, "--nproc", 2, "--output_dir", tmp_path / "unbroken"))
    reference.assert_same(adapter_of(tmp_path / "run"), adapter_of(tmp_path / "unbroken"))
    assert [line["step"] for line in metrics_of(tmp_path / "run")] == list(range(1, 151))


def test_plain_srun(cluster, config, check):
    check(finish(start("srun", "--nodes=2", "--ntasks=2", "--gpus-per-task=1", "lorafleet", "train", config)), "ddp", 2)


@pytest.mark.slow
def test_the_custom_loop_runs_unchanged_under_torchrun(base, tmp_path, capsys, monkeypatch):
    def losses(output):
        return [float(line.split()[3].rstrip(",")) for line in output.splitlines() if line.startswith("step ")]

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["examples/custom_loop.py", "--model", str(base), "--out", str(tmp_path)])
    if torch.cuda.is_available():  # this process would use the GPU
        alone = losses(finish(start(PYTHON, *sys.argv)))
    else:
        runpy.run_path(sys.argv[0])
        alone = losses(capsys.readouterr().out)
    assert len(alone) == 6
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    together = losses(finish(start(PYTHON, *launcher, *sys.argv, "--parallel", "fsdp")))
    assert together == pytest.approx(alone, abs=2e-4)
