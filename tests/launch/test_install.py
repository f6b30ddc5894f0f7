"""launch/install.sh, copied into an empty folder and run against stand-ins for nvidia-smi, uname and Python."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT

# Runs `-c` code as if it were another version, copies itself for `-m venv`, and logs pip's arguments.
PYTHON = """\
case "$1 $2" in
  "-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; cp "$0" .venv/bin/pip ;;
  "-m pip") shift 4; echo "$*" >> pip.log ;;
  *) exec "{real}" -S -c "import sys; sys.version_info = ({version}, 0); $2" ;;
esac"""
PASCAL_AND_BLACKWELL = "6.1 12.0"


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_python(path, version):
    write_program(path, PYTHON.format(real=sys.executable, version=version.replace(".", ", ")))


@pytest.fixture
def install(tmp_path):
    (tmp_path / "launch").mkdir()
    script = shutil.copy(ROOT / "launch/install.sh", tmp_path / "launch")
    programs = tmp_path / "bin"

    def run(*arguments, gpus="", driver=580, machine="x86_64", python="3.12", venv=None, smi=None, **variables):
        rows = [f"{gpu}, {driver}.159.04, {index}, GPU-{index}abc-def" for index, gpu in enumerate(gpus.split())]
        write_program(programs / "nvidia-smi", smi or "\n".join(f"echo '{row}'" for row in rows))
        write_program(programs / "uname", f"echo {machine}")
        write_python(programs / "python3", python)
        write_python(programs / "python3.13", "3.13")
        if venv:
            write_python(tmp_path / ".venv/bin/python", venv)
            write_python(tmp_path / ".venv/bin/pip", venv)
        env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"} | variables
        return subprocess.run([script, *arguments], capture_output=True, text=True, env=env)

    return run


def describe(value):
    return ",".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ({}, "2.13.0+cpu"),
        ({"smi": "exit 9"}, "2.13.0+cpu"),
        ({"machine": "aarch64", "python": "3.14"}, "2.13.0+cpu"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "2.13.0+cpu"),
        ({"gpus": "9.0"}, "2.13.0"),
        ({"gpus": "12.0 8.6", "driver": 590}, "2.13.0"),
        ({"gpus": "8.6", "driver": 535}, "2.10.0"),
        ({"gpus": "7.5", "driver": 525, "python": "3.10"}, "2.10.0"),
        ({"gpus": "7.0 7.0"}, "2.10.0"),
        ({"gpus": "7.0 12.0"}, "2.10.0"),
        ({"gpus": "12.0", "driver": 570}, "2.10.0"),
        ({"gpus": "7.0 6.1 8.6", "driver": 570}, "2.7.1"),
        ({"gpus": "6.1", "python": "3.14"}, "2.13.0+cu126"),
        ({"gpus": "6.1", "python": "3.14", "PYTHON": "python3.13"}, "2.7.1"),
        ({"gpus": "6.1", "venv": "3.14"}, "2.13.0+cu126"),
        ({"gpus": "6.1", "venv": "3.13", "python": "3.14"}, "2.7.1"),
        ({"gpus": "12.1", "machine": "aarch64"}, "2.13.0"),
        ({"gpus": "9.0", "machine": "aarch64", "driver": 535}, "2.10.0+cu128"),
        ({"gpus": "10.0", "machine": "aarch64", "driver": 570}, "2.10.0+cu128"),
        ({"gpus": PASCAL_AND_BLACKWELL, "CUDA_VISIBLE_DEVICES": "0"}, "2.7.1"),
        ({"gpus": PASCAL_AND_BLACKWELL, "CUDA_VISIBLE_DEVICES": "1"}, "2.13.0"),
        ({"gpus": PASCAL_AND_BLACKWELL, "CUDA_VISIBLE_DEVICES": "GPU-1a"}, "2.13.0"),
        ({"gpus": PASCAL_AND_BLACKWELL, "CUDA_VISIBLE_DEVICES": "1,-1,0"}, "2.13.0"),
        ({"gpus": "5.2 7.0 8.6", "CUDA_VISIBLE_DEVICES": "2,1"}, "2.10.0"),
        ({"gpus": "9.0", "CUDA_VISIBLE_DEVICES": ""}, "2.13.0"),
        ({"gpus": "9.0", "CUDA_VISIBLE_DEVICES": "-1"}, "2.13.0"),
        ({"gpus": "9.0", "CUDA_VISIBLE_DEVICES": "MIG-1234"}, "2.13.0"),
    ],
    ids=describe,
)
def test_the_build_suits_the_gpus_the_driver_the_machine_and_python(install, setup, expected):
    result = install("--which", **setup)
    assert (result.stdout, result.returncode) == (f"{expected}\n", 0)


@pytest.mark.parametrize(
    ("setup", "cause", "remedy"),
    [
        ({"gpus": "5.2", "driver": 570}, "capability 5.2", "6.0 (Pascal) or newer"),
        ({"smi": '[ "$1" = -L ] && echo "GPU 0: Tesla T4"'}, "driver is too old", "525 or newer"),
        ({"gpus": "8.6", "driver": 515}, "driver 515", "525 or newer"),
        ({"gpus": "6.1", "driver": 515}, "driver 515", "525 or newer"),
        ({"gpus": "9.0", "driver": 520, "machine": "aarch64"}, "driver 520", "525 or newer"),
        ({"gpus": "8.6 12.0", "driver": 565}, "driver 565", "570 or newer"),
        ({"gpus": "12.1", "driver": 570, "machine": "aarch64"}, "driver 570", "580 or newer"),
        ({"gpus": PASCAL_AND_BLACKWELL}, "6.1 and 12.0", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": "10.0 8.6 6.0", "python": "3.14"}, "6.0 and 10.0", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": "7.5", "machine": "aarch64"}, "7.5 on aarch64", "pip install ."),
        ({"gpus": "8.7", "machine": "aarch64", "driver": 540}, "Jetson Orin", "pip install ."),
        ({"gpus": "13.0"}, "13.0 on x86_64", "pip install ."),
        ({"gpus": "8.6 [N/A]"}, "cannot read a GPU", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": "8.6", "CUDA_VISIBLE_DEVICES": "0,3"}, "names 3", "unset it"),
        ({"gpus": "7.0", "machine": "ppc64le"}, "ppc64le", "x86_64 or aarch64"),
        ({"machine": "arm64"}, "arm64", "Linux"),
        ({"python": "3.9"}, "older than 3.10", "Set PYTHON"),
        ({"python": "3.15"}, "3.15 is too new", "Set PYTHON to python3.14"),
        ({"python": "3.15", "gpus": "6.1"}, "3.15 is too new", "Set PYTHON to python3.14"),
        ({"python": "3.15", "gpus": "8.6", "driver": 535}, "3.15 is too new", "Set PYTHON to python3.14"),
        ({"venv": "3.15"}, "3.15 is too new", "Remove .venv"),
        ({"venv": "3.9"}, "older than 3.10", "Remove .venv"),
        ({"PYTHON": "no-such-python"}, "does not run", "Set PYTHON"),
        ({"venv": "3.14", "PYTHON": "python3.13"}, "not made by Python 3.13", "Remove .venv"),
    ],
    ids=describe,
)
def test_a_refusal_is_one_line_with_cause_and_remedy_and_installs_nothing(install, tmp_path, setup, cause, remedy):
    result = install(**setup)
    assert (result.stdout, result.returncode) == ("", 2)
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert remedy in line
    assert not (tmp_path / "pip.log").exists()


@pytest.mark.parametrize(
    ("setup", "commands"),
    [
        ({}, ["torch==2.13.0+cpu", "triton==3.7.1", "--editable .[dev] torch==2.13.0"]),
        ({"gpus": "9.0", "venv": "3.12"}, ["torch===2.13.0", "--editable .[dev] torch==2.13.0"]),
        (
            {"gpus": "6.1", "python": "3.14"},
            [
                "--extra-index-url https://download.pytorch.org/whl/cu126 torch==2.13.0+cu126",
                "--editable .[dev] torch==2.13.0+cu126",
            ],
        ),
    ],
    ids=describe,
)
def test_pip_is_asked_for_exactly_the_chosen_build(install, tmp_path, setup, commands):
    assert install("dev", **setup).returncode == 0
    assert (tmp_path / "pip.log").read_text().splitlines() == commands


def test_numbers_that_torch_may_read_differently_get_a_warning(install):
    setup = {"gpus": PASCAL_AND_BLACKWELL, "CUDA_VISIBLE_DEVICES": "1"}
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in install("--which", **setup).stderr
    assert install("--which", **setup, CUDA_DEVICE_ORDER="PCI_BUS_ID").stderr == ""
