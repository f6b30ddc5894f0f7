import os
from contextlib import redirect_stdout

import pytest
import torch

from engine.cli.doctor import examine_ranks
from engine.errors import TrainingError
from tests.support.ranks import run_command, run_ranks


@pytest.mark.slow
def test_a_healthy_machine_passes_every_check():
    ranks = torch.cuda.device_count() or 2
    done = run_command("doctor", "--nproc", ranks)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(line.startswith("ok ") for line in done.stdout.splitlines())
    assert f"rank {ranks - 1}: " in done.stdout
    assert ("arrives intact" in done.stdout) == (ranks > 1)
    assert ("Triton kernels: glu" in done.stdout) == torch.cuda.is_available()
    assert ("attention works" in done.stdout) == torch.cuda.is_available()


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch must see no GPU")
def test_gpus_that_torch_does_not_see(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce GTX 1070'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(TrainingError, match="1 of 2 checks failed"):
        examine_ranks()
    assert "FAIL nvidia-smi lists GPUs that torch does not see" in capsys.readouterr().out


def print_benchmark(path):
    with open(path, "a") as file, redirect_stdout(file):
        examine_ranks(benchmark_seconds=0)


def test_the_benchmark_has_a_line_for_each_mode(tmp_path):
    run_ranks(2, print_benchmark, tmp_path / "out")
    printed = (tmp_path / "out").read_text()
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| ")][1:]
    assert [row[0] for row in rows] == ["one rank", "ddp", "fsdp", "pipeline", "zero1", "zero2", "zero3"]
    speeds = [float(row[1].replace(",", "")) for row in rows]
    assert [float(row[3][:-1]) for row in rows] == pytest.approx([speed / speeds[0] for speed in speeds], abs=0.01)
    assert "in a broadcast to all ranks" in printed
