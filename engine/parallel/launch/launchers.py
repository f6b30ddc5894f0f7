"""Reading this process's rank from the environment that torchrun, accelerate, srun or --nproc has set."""

import os
import subprocess
from dataclasses import dataclass

import psutil

from engine.errors import InputError, first_line


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    address: str  # where the ranks meet
    port: int
    restarts: int = 0
    by_torchrun: bool = False
    has_store: bool = False  # whether the launcher listens there; if not, rank 0 does


def find_launch() -> Launch | None:
    """torchrun's variables, which accelerate and --nproc set too, win over those of the srun around it."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Launch(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            address=env.get("MASTER_ADDR", ""),
            port=int(env.get("MASTER_PORT") or 0),
            restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
            by_torchrun="TORCHELASTIC_RUN_ID" in env,
            has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    # A batch script has SLURM_PROCID too, but only srun's tasks belong to a step.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_in_interactive_shell():
        return Launch(
            rank=int(env["SLURM_PROCID"]),
            size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env["SLURM_LOCALID"]),
            address=env.get("MASTER_ADDR") or _first_slurm_node(),
            port=int(env.get("MASTER_PORT") or _slurm_port()),
        )
    return None


def is_restart() -> bool:
    """Whether SLURM or torchrun has started this command again by itself."""
    return any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _is_in_interactive_shell() -> bool:
    """Under `srun -n4 --pty bash`, only task 0 has a terminal, and so only it runs what the user types.

    An srun that is started from there inherits its variables. But its tasks have no terminal, and only an interactive
    shell puts its commands into process groups of their own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return bool(task.terminal()) and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, psutil.Error):  # a container may hide it
        return True


def _slurm_port() -> int:
    """Jobs and steps that share a node get different ports, below those that the kernel hands out."""
    step = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ["SLURM_STEP_ID"])
    return 20000 + step % 12000


def _first_slurm_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot name the first node ({first_line(error)}). Set MASTER_ADDR to it.") from None
