import os
import subprocess

import pytest

from tests.support.ranks import ROOT

GPUS = "0, 8192, GPU-aa, GeForce GTX 1070\n1, 16384, GPU-bb, Tesla V100-PCIE-16GB\n2, 8192, GPU-cc, GeForce GTX 1070"
SHOW = 'echo "$CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES $NCCL_P2P_DISABLE $*"'


def launch(folder, gpus, launcher="mixed.sh", **env):
    for name, script in {"nvidia-smi": f"echo '{gpus}'" if gpus else "exit 9", "torchrun": SHOW}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    env["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run([ROOT / "launch" / launcher, "run.yaml"], capture_output=True, text=True, env=env)


def test_the_largest_gpu_comes_first_and_direct_copies_are_off(tmp_path):
    done = launch(tmp_path, GPUS)
    assert done.stdout == "PCI_BUS_ID 1,0,2 1 --standalone --nproc-per-node 3 -m engine train run.yaml\n"
    assert done.stderr.splitlines() == [
        "rank 0: GPU 1, Tesla V100-PCIE-16GB, 16384 MiB",
        "rank 1: GPU 0, GeForce GTX 1070, 8192 MiB",
        "rank 2: GPU 2, GeForce GTX 1070, 8192 MiB",
    ]


def test_the_users_choices_win(tmp_path):
    done = launch(tmp_path, GPUS, CUDA_VISIBLE_DEVICES="2,GPU-b", NCCL_P2P_DISABLE="0")
    assert done.stdout.startswith("PCI_BUS_ID 2,GPU-b 0 --standalone --nproc-per-node 2 ")
    assert "rank 1: GPU 1, Tesla" in done.stderr


@pytest.mark.parametrize(("gpus", "visible", "message"), [("", "", "lists no GPU"), (GPUS, "0,7", "names 7")])
def test_missing_gpus(tmp_path, gpus, visible, message):
    done = launch(tmp_path, gpus, CUDA_VISIBLE_DEVICES=visible)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
@pytest.mark.parametrize(("gpus", "ranks"), [(GPUS, "gpu"), ("", "1")])
def test_torchrun_counts_gpus_only_where_there_is_a_driver(tmp_path, gpus, ranks):
    assert f"--nproc-per-node {ranks} " in launch(tmp_path, gpus, "torchrun.sh").stdout
