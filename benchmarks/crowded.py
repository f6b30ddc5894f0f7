"""Another process takes most of the GPU after the plan is made. Do the ranks plan again, and get the same losses?

torchrun --standalone --nproc-per-node 2 -m benchmarks.crowded

The ranks share one GPU, which nothing else may be using.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.shared_gpu import connect_by_loopback
from engine.cli.rank import run_as_rank
from engine.config.read import from_values
from engine.config.schema import Config
from engine.parallel.ranks import join
from engine.training.loop.train import run
from engine.training.model import Model

# Too little for the first plan of Llama-3.2-1B, and enough for a leaner one.
_LEFT_GIB = {"pipeline": 3, "fsdp": 5}
# The other process: it takes all but argv[1] GiB of the GPU, and holds that until its stdin closes.
_OTHER_PROCESS = """
import sys, torch
taken = torch.empty(torch.cuda.mem_get_info()[0] - int(float(sys.argv[1]) * 2**30), dtype=torch.uint8, device="cuda")
print("taken", flush=True)
sys.stdin.read()
"""


def train(model, mode, left):
    """`left` is how many GiB the other process leaves free. With None, there is no other process."""
    ranks = join()
    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(1000, size=(16, 2048))]
    check_memory = Model.check_memory
    with ExitStack() as stack:

        def check_beside_another_process(self):
            ranks.wait()
            if left and ranks.rank == 0:
                command = [sys.executable, "-c", _OTHER_PROCESS, str(left)]
                other = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                assert other.stdout.readline() == b"taken\n"
            ranks.wait()
            check_memory(self)

        stack.enter_context(patch.object(Model, "check_memory", check_beside_another_process))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # Each rank would otherwise plan for all of the GPU.
        keys = {"parallel": mode, "gpu_memory": 30, "global_batch_size": 8, "learning_rate": 1e-3}
        history, trained = run(from_values(Config, keys | {"model": model, "data": rows, "output_dir": folder}))
    kept = [rank.largest.kept for rank in trained.plan.ranks]
    if ranks.rank == 0:
        losses = ", ".join(f"{line['loss']:.4f}" for line in history)
        print(f"| {mode} | {left or 'all'} | {trained.plan.ranks[0].budget} | {kept} | {losses} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.set_defaults(shape="llama-3.2-1b")
    arguments = parser.parse_args()
    model = join().on_first(lambda: model_from(arguments))
    if join().rank == 0:
        print("| Mode | GiB left | Micro-batch | Layers kept | Losses |", flush=True)
    for mode, too_little in _LEFT_GIB.items():
        for left in (None, too_little):
            train(model, mode, left)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    connect_by_loopback()
    run_as_rank(main)
