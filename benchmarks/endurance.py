"""A `train` run of 300 steps of mixed lengths with two saves: does memory stay flat, and what does a save cost?

An epoch is 50 steps and is not shuffled, so the steps after a save can be compared with the same steps without one.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import psutil
import torch

import engine
from benchmarks.shapes import add_model_arguments, model_from
from engine.reporting.recorder import Recorder

STEPS, EPOCH, SAVE_STEPS, AFTER_A_SAVE, ROWS = 300, 50, 120, 30, 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--length", type=int, default=1024)
    arguments = parser.parse_args()
    model, generator, seen, record = model_from(arguments), random.Random(0), {}, Recorder.record

    def sample(recorder, metrics):
        memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
        seen[metrics["step"]] = time.perf_counter(), *(size / 2**30 for size in memory)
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
        print(f"| {step} | {' | '.join(f'{each:.3f}' for each in seen[step][1:])} |")

    def seconds_after(step):
        return seen[step + AFTER_A_SAVE][0] - seen[step][0]

    for step in range(SAVE_STEPS, STEPS - AFTER_A_SAVE, SAVE_STEPS):
        saving, plain = seconds_after(step), seconds_after(step - EPOCH)
        print(f"Saving {size >> 20} MiB at step {step} cost {saving - plain:.2f} s ({saving:.2f} - {plain:.2f})")


if __name__ == "__main__":
    main()
