"""A sweep of four, over two learning rates and two ranks, against its runs in turn on one GPU.

Each is a whole call of `train` in this process, so starting Python and importing, which runs in turn would each repeat,
is not counted. The kernels compile beforehand, in a sweep on the model's first layers. The learning rate does not
change a run's time, so unless `--all` is given, one run of each rank is timed and counted twice.
The exit status is 1 if a run's losses differ from those that it has in the sweep.
"""

import argparse
import gc
import json
import math
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.memory import checkpoint
from benchmarks.shapes import add_model_arguments
from engine.config.sweep import combinations
from engine.training.loop import train

RATES = [1e-4, 2e-4]
# Relative. The matrices' strides differ, so cuBLAS may round otherwise in 16 bits.
LOSS_TOLERANCE = 5e-3


class Timing(NamedTuple):
    steps: float  # seconds in the optimizer steps, with recording their CUDA graphs
    loaded: float  # from when the weights are loaded: also the memory check, checkpoints and reports
    whole: float


def timed(config):
    """Returns the timing, and each run's metrics."""
    load_model = train.load_model
    loaded_at = []

    def load_and_note(*arguments, **options):
        model = load_model(*arguments, **options)
        loaded_at.append(time.perf_counter())
        return model

    gc.collect()
    torch.cuda.empty_cache()
    train.load_model = load_and_note
    start = time.perf_counter()
    history, model = train.run(config)
    end = time.perf_counter()
    train.load_model = load_model
    histories = history if config.sweep else {Path(config.output_dir).name: history}
    steps = sum(line["tokens"] / line["tokens_per_second"] for lines in histories.values() for line in lines)
    timing = Timing(steps, end - loaded_at[0], end - start)
    print(
        f"{Path(config.output_dir).name}: {model.plan.job.at_once} at once, {model.decoder.graph_replays} replays, "
        f"{', '.join(f'{name} {seconds:.2f} s' for name, seconds in timing._asdict().items())}",
        flush=True,
    )
    shutil.rmtree(config.output_dir)
    return timing, histories


def first_layers(model, folder):
    """The same checkpoint with a config of two layers."""
    folder.mkdir()
    for path in model.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 2}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:2]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_rows(path, vocab, arguments):
    generator = random.Random(0)
    lengths = [
        generator.randint(arguments.length // 2, arguments.length) for _ in range(arguments.rows * arguments.steps)
    ]
    rows = [{"input_ids": generator.choices(range(vocab), k=length)} for length in lengths]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--ranks", type=int, nargs=2, default=[8, 32], help="of LoRA")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--length", type=int, default=320, help="rows have from half as many tokens to this many")
    parser.add_argument("--all", action="store_true", help="time all four runs in turn")
    arguments = parser.parse_args()
    model = checkpoint(arguments.shape, arguments.models)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder / "rows.jsonl", json.loads((model / "config.json").read_text())["vocab_size"], arguments)
        keys = {"model": model, "data": folder / "rows.jsonl", "cache_dir": folder / "cache"}
        keys |= {"global_batch_size": arguments.rows, "max_steps": arguments.steps, "output_dir": folder / "sweep"}
        keys |= {"sweep": {"learning_rate": RATES, "lora_r": arguments.ranks}}
        warm_up = {"model": first_layers(model, folder / "short"), "output_dir": folder / "warm-up", "max_steps": 3}
        timed(train.as_config(keys | warm_up | {"sweep": {"lora_r": arguments.ranks}}))

        config = train.as_config(keys)
        together, histories = timed(config)
        runs = list(combinations(config).values())
        alone = [timed(run) for run in (runs if arguments.all else runs[:2])]
    in_turn = [sum(seconds) * len(runs) / len(alone) for seconds in zip(*(timing for timing, _ in alone), strict=True)]
    print("| Seconds | Sweep | In turn | In turn / sweep |")
    for title, ours, theirs in zip(("Steps", "Without loading", "With loading"), together, in_turn, strict=True):
        print(f"| {title} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.3f} |")
    for _, own in alone:
        ((name, lines),) = own.items()
        pairs = zip(lines, histories[name], strict=True)
        if not all(math.isclose(one["loss"], other["loss"], rel_tol=LOSS_TOLERANCE) for one, other in pairs):
            sys.exit(f"The losses of {name} differ from those in the sweep.")


if __name__ == "__main__":
    main()
