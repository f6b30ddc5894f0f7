"""Whole runs that are stopped, and what they leave behind."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time

from safetensors.torch import load_file

import engine
from engine.layers.layer import Layer
from engine.parallel.ranks import join
from engine.training.checkpointing import autosave
from engine.training.optimizer import Optimizer
from engine.training.trainable import TrainableState
from tests.support import tiny
from tests.support.ranks import run_to_failure

ROWS = tiny.make_rows([1, 3, 9, 27, 4, 6, 2, 8, 30, 1, 5, 12, 7, 3, 2, 5], vocab=tiny.VOCAB + 1)
# Every setting that makes a step depend on those before it. An epoch has four steps, and the last is short.
SETTINGS = {
    "add_tokens": ["<new>"],
    "lora_r": 4,
    "lora_dropout": 0.1,
    "global_batch_size": 4,
    "val_size": 2,
    "eval_steps": 3,
    "learning_rate": 1e-3,
    "lr_scheduler": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "epochs": 2,
    "dtype": "fp32",
}


def train_until(config, step, number=signal.SIGTERM, rank=0):
    """The signal comes in the middle of the step after `step`, which never ends. The save has 20 seconds."""
    optimizers = []
    make = Optimizer.__init__
    run_backward = Layer.run_backward
    local_slices = TrainableState.local_slices

    def remember(optimizer, /, *arguments, **options):
        make(optimizer, *arguments, **options)
        optimizers.append(optimizer)

    def slow_backward(*arguments):
        if optimizers[0].steps == step:
            faulthandler.dump_traceback_later(15, file=sys.__stderr__)  # shows what a late save waits for
        if optimizers[0].steps == step and join().rank == rank % join().size:
            os.kill(os.getpid(), number)
            time.sleep(20)
            os._exit(20)
        return run_backward(*arguments)

    def slices_outside_a_stop(state):
        assert state._mode.can_retry or threading.current_thread() is threading.main_thread(), "the GPU may be busy"
        return local_slices(state)

    autosave.LONG_STEP_SECONDS = 0
    TrainableState.local_slices = slices_outside_a_stop
    Optimizer.__init__ = remember
    Layer.run_backward = slow_backward
    engine.train(config)


def stop_after(config, step, ranks=1, *signal_and_rank):
    statuses, printed = run_to_failure(ranks, train_until, config, step, *signal_and_rank)
    assert statuses == [75] * ranks, printed
    assert printed.count("lorafleet: ") == printed.count(f"resume from {config['output_dir']}/checkpoint-{step}.") == 1
    assert [line["step"] for line in metrics_of(config["output_dir"])] == list(range(1, step + 1))
    return printed


def metrics_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line if key not in ("tokens_per_second", "peak_memory_gib")} for line in lines]


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))
