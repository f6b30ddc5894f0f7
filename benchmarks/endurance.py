"""A `train` run of 300 steps of mixed lengths with two saves: does memory stay flat, and what does a save cost?

An epoch is 50 steps and is not shuffled, so the steps after a save can be compared with the same steps without one.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import engine
from benchmarks.shapes import add_model_arguments, model_from
from engine.reporting.recorder import Recorder

STEPS = 300
EPOCH = 50
SAVE_STEPS = 120
STEPS_TIMED_AFTER_SAVE = 30
ROWS = 4


class Sample(NamedTuple):
    """Taken at the end of a step."""

    time: float
    allocated_gib: float
    reserved_gib: float
    host_gib: float


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--length", type=int, default=1024)
    arguments = parser.parse_args()
    model = model_from(arguments)
    generator = random.Random(0)
    samples = {}
    record = Recorder.record

    def sample(recorder, metrics):
        memory = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss]
        samples[metrics["step"]] = Sample(time.perf_counter(), *(size / 2**30 for size in memory))
        record(recorder, metrics)

    Recorder.record = sample
    with tempfile.TemporaryDirectory() as folder:
        lengths = [generator.randint(8, arguments.length) for _ in range(EPOCH * ROWS)]
        rows = [json.dumps({"input_ids": generator.choices(range(3, 32000), k=length)}) for length in lengths]
        Path(folder, "rows.jsonl").write_text("\n".join(rows))
        config = {"model": model, "data": f"{folder}/rows.jsonl", "output_dir": f"{folder}/run", "shuffle": False}
        engine.train(config | {"global_batch_size": ROWS, "max_steps": STEPS, "save_steps": SAVE_STEPS})
        size = sum(path.stat().st_size for path in Path(folder, f"run/checkpoint-{STEPS}").iterdir())
    print("| Step | Allocated GiB | Reserved GiB | Host GiB |\n|---|---|---|---|")
    for step in (1, *range(EPOCH, STEPS + 1, EPOCH)):
        print(f"| {step} | {' | '.join(f'{each:.3f}' for each in samples[step][1:])} |")

    def seconds_after(step):
        return samples[step + STEPS_TIMED_AFTER_SAVE].time - samples[step].time

    for step in range(SAVE_STEPS, STEPS - STEPS_TIMED_AFTER_SAVE, SAVE_STEPS):
        saving = seconds_after(step)
        not_saving = seconds_after(step - EPOCH)
        print(
            f"Saving {size >> 20} MiB at step {step} cost {saving - not_saving:.2f} s ({saving:.2f} - {not_saving:.2f})"
        )


if __name__ == "__main__":
    main()
