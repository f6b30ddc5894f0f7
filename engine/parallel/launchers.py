"""What the launcher that started this process says, through its environment."""

import os
import subprocess
from dataclasses import dataclass

from engine.errors import InputError, first_line


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    url: str  # of the rendezvous
    restarts: int = 0
    by_torchrun: bool = False


def find_launch() -> Launch | None:
    """torchrun's variables, which accelerate and --nproc set too, win over those of the srun around it."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        place = int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
        return Launch(*place, "env://", int(env.get("TORCHELASTIC_RESTART_COUNT", 0)), "TORCHELASTIC_RUN_ID" in env)
    # A batch script has SLURM_PROCID too, but only srun's tasks belong to a step.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        # Jobs and steps that share a node get different ports, below those that the kernel hands out.
        port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 12000
        url = f"tcp://{env.get('MASTER_ADDR') or _first_slurm_node()}:{port}"
        return Launch(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), url)
    return None


def is_restart() -> bool:
    """Whether SLURM or torchrun has started this command again by itself."""
    return any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _first_slurm_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot name the first node ({first_line(error)}). Set MASTER_ADDR to it.") from None
