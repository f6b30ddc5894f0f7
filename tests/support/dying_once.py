"""The command line, with a rank 1 that is killed in its third step, unless torchrun has restarted it."""

import os
import signal

from engine.cli.main import main
from engine.training.optimizer import Optimizer

step = Optimizer.step


def step_or_die(optimizer):
    if (optimizer.steps, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step(optimizer)


if __name__ == "__main__":
    Optimizer.step = step_or_die
    main()
