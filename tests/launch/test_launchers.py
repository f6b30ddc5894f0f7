"""One config gives the same losses from every launcher. The ranks run on the CPU, so any machine has enough."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import reference, tiny
from tests.support.layouts import LEARNING_RATE, reference_steps
from tests.support.ranks import ROOT, free_port

ROWS = tiny.make_rows([1, 3, 9, 27, 4, 6, 2])
PYTHON = sys.executable


def start(*command, **env):
    path = f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": path, "GLOO_SOCKET_IFNAME": "lo"} | env
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, **pipes)


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture
def config(base, adapter, tmp_path):
    settings = {
        "model": str(base), "init_adapter": str(adapter), "data": str(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)),
        "output_dir": str(tmp_path / "run"), "global_batch_size": 3, "shuffle": False, "optimizer": "sgd",
        "learning_rate": LEARNING_RATE, "lr_scheduler": "constant",
    }  # fmt: skip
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


def test_torchrun_on_one_node(config, check):
    check(finish(start("launch/torchrun.sh", config, "--parallel", "pipeline", NPROC_PER_NODE="2")), "pipeline", 2)


def test_torchrun_on_two_nodes(config, check):
    env = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [start("launch/torchrun.sh", config, NODE_RANK=str(node), **env) for node in range(2)]
    check("".join(map(finish, nodes)), "ddp", 2)


@pytest.mark.parametrize(("mode", "module"), [("fsdp", "engine"), ("zero3", "tests.support.quick_deepspeed")])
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


def test_sbatch_on_two_nodes(config, check, tmp_path):
    if slurm_nodes() < 2:
        pytest.skip("needs a SLURM cluster with two idle nodes")
    command = ["sbatch", "--wait", "--nodes=2", f"--output={tmp_path}/log", "launch/slurm.sbatch", config]
    finish(start(*command, "--parallel", "fsdp", "--dtype", "fp32"))
    check((tmp_path / "log").read_text(), "fsdp", 4)


def test_plain_srun(config, check):
    if slurm_nodes() < 2:
        pytest.skip("needs a SLURM cluster with two idle nodes")
    check(finish(start("srun", "--nodes=2", "--ntasks=2", "--gpus-per-task=1", "lorafleet", "train", config)), "ddp", 2)


def test_the_custom_loop_runs_unchanged_under_torchrun(base, tmp_path, capsys, monkeypatch):
    def losses(output):
        return [float(line.split()[3].rstrip(",")) for line in output.splitlines() if line.startswith("step ")]

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["examples/custom_loop.py", "--model", str(base), "--out", str(tmp_path)])
    if torch.cuda.is_available():  # this process would use the card
        alone = losses(finish(start(PYTHON, *sys.argv)))
    else:
        runpy.run_path(sys.argv[0])
        alone = losses(capsys.readouterr().out)
    assert len(alone) == 6
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    together = losses(finish(start(PYTHON, *launcher, *sys.argv, "--parallel", "fsdp")))
    assert together == pytest.approx(alone, abs=2e-4)
