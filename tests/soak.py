"""Kills a random rank or the launcher of `lorafleet train` at seeded random moments, and starts it again each time.

Every restart must go on, no process may be left, and the end must equal an unbroken run's to the bit.

usage: python -m tests.soak [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from engine.cli import spawn
from engine.cli.main import main
from tests.support import reference, tiny
from tests.support.ranks import CONTEXT, ROOT
from tests.support.runs import ROWS, SETTINGS, adapter_of, checkpoints_in, metrics_of

_STEPS_PER_KILL = 8


class Kill(NamedTuple):
    victim: str
    moment: str
    delay: float
    number: signal.Signals


class Command:
    """With `forked`, the launcher and its ranks skip the imports, which are most of a start."""

    def __init__(self, words, log, forked):
        if forked:
            self.process = CONTEXT.Process(target=_forked_command, args=(words, log))
            self.process.start()
        else:
            with log.open("w") as output:
                env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
                command = [sys.executable, "-m", "engine", *words]
                self.process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=env)
        self.log = log
        self.launcher = psutil.Process(self.process.pid)

    def status(self):
        return self.process.poll() if isinstance(self.process, subprocess.Popen) else self.process.exitcode

    def ranks(self):
        children = sorted(self.launcher.children(), key=lambda child: child.pid)
        return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]

    def run_until(self, condition):
        while not condition():
            assert self.status() is None, f"it ended by itself:\n{self.log.read_text()}"
            time.sleep(0.002)

    def finish(self):
        _wait_for(lambda: self.status() is not None, 600)
        assert self.status() == 0, self.log.read_text()


def _forked_command(words, log):
    spawn._START_METHOD = "fork"
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    main(words)


def _wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)


def _is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _newest(folder):
    return max(checkpoints_in(folder), default=0)


def _kill_once(command, folder, kill):
    before = _newest(folder)
    command.run_until(lambda: len(command.ranks()) == 2)
    processes = dict(zip(("launcher", "rank 0", "rank 1"), (command.launcher, *command.ranks()), strict=True))
    if kill.moment != "starting":
        command.run_until(lambda: _newest(folder) > before)
        resumed_from = re.findall(r"Resuming from \S+-(\d+)", command.log.read_text())
        assert resumed_from == ([str(before)] if before else [])
    if kill.moment == "saving":
        command.run_until(lambda: any(folder.glob(".partial-checkpoint-*")))
    time.sleep(kill.delay)
    processes[kill.victim].send_signal(kill.number)
    _wait_for(lambda: command.status() is not None and all(map(_is_gone, processes.values())), 60)
    printed = command.log.read_text()
    assert command.status() != 0
    assert "Traceback" not in printed, printed
    assert "damaged" not in printed, printed
    assert _newest(folder) >= before


def run(folder, kills, seed, forked):
    generator = random.Random(seed)
    base = tiny.write_model(folder / "base", tie_word_embeddings=True)
    settings = SETTINGS | {"model": base, "data": tiny.write_jsonl(folder / "rows.jsonl", ROWS), "add_tokens": "<new>"}
    settings |= {"max_steps": _STEPS_PER_KILL * (kills + 1), "save_steps": 1, "save_total_limit": 1, "parallel": "fsdp"}
    words = ["train", "--nproc=2", *(f"--{key}={value}" for key, value in settings.items())]
    done = []

    def start(name):
        return Command([*words, f"--output_dir={folder / name}"], folder / "log", forked)

    for _ in range(kills):
        moment = generator.choices(["starting", "training", "saving"], [1, 3, 4])[0]
        delay = generator.uniform(0, {"starting": 0.2 if forked else 6, "training": 0.1, "saving": 0.005}[moment])
        number = generator.choices([signal.SIGKILL, signal.SIGTERM], [4, 1])[0]
        kill = Kill(generator.choice(["launcher", "rank 0", "rank 1"]), moment, delay, number)
        done.append(kill)
        _kill_once(start("run"), folder / "run", kill)
        note = ", in a save" if any((folder / "run").glob(".partial-checkpoint-*")) else ""
        print(
            f"{number.name} to {kill.victim} while {moment}: at checkpoint {_newest(folder / 'run')}{note}", flush=True
        )
    for name in ("run", "unbroken"):
        start(name).finish()
    reference.assert_same(adapter_of(folder / "run"), adapter_of(folder / "unbroken"), 0)
    assert metrics_of(folder / "run") == metrics_of(folder / "unbroken")
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.kills, arguments.seed, forked=False)
    print("The end equals the unbroken run's.")
