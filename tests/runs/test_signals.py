import os
import signal
import subprocess
import sys

import pytest

from engine.cli.main import main
from engine.training.optimizer import Optimizer
from tests.support.ranks import CONTEXT, ROOT
from tests.support.runs import checkpoints_in, stop_after

PROGRAM = """
import os, queue, signal, time
import triton
from triton.backends.compiler import GPUTarget
from engine.signals import listening

@triton.jit
def nothing():
    pass

received = queue.Queue()
with listening(received.put):
    triton.compile(triton.compiler.ASTSource(nothing, {}), target=GPUTarget("cuda", 80, 32))
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGUSR1)
    print(received.get(timeout=5).name)
"""


def test_a_signal_is_still_handled_after_triton_has_compiled(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, env=env, timeout=100)
    assert done.stdout == "SIGUSR1\n", done.stderr


def test_a_closed_terminal_saves(config):
    assert "Stopped by SIGHUP" in stop_after(config, 2, 1, signal.SIGHUP)


def train_until_the_pipe_closes(flags, under_nohup):
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    sys.stderr = sys.__stderr__
    if under_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    step = Optimizer.step

    def step_and_close(optimizer):
        if optimizer.steps == 1:
            os.close(reader)
        if optimizer.steps == 1 and under_nohup:
            os.kill(os.getpid(), signal.SIGHUP)
        return step(optimizer)

    Optimizer.step = step_and_close
    main(["train", *flags])


@pytest.mark.parametrize(("under_nohup", "steps", "status"), [(False, 1000, 75), (True, 6, 0)])
def test_a_closed_pipe_saves_and_nohup_goes_on(config, under_nohup, steps, status):
    flags = [f"--{key}={config[key]}" for key in ("model", "data", "output_dir", "val_size")]
    flags += ["--add_tokens=<new>", "--eval_steps=1", f"--max_steps={steps}", "--nproc=1"]
    process = CONTEXT.Process(target=train_until_the_pipe_closes, args=(flags, under_nohup))
    process.start()
    process.join()
    assert process.exitcode == status
    assert checkpoints_in(config["output_dir"])[-1] >= 2
