"""How throughput grows with the GPUs, each of which gets 4 x 2048 tokens a step.

With several GPUs it measures `lorafleet train` on 1, 2, 4, ... of them. With --estimate it needs none: it works the
figures out from one GPU's step and the bytes that docs/parallel.md gives, for link rates that you state.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.shapes import SHAPES, add_model_arguments, model_from

ROWS, LENGTH, RANK, MODES = 4, 2048, 16, ("ddp", "fsdp", "pipeline")
_WARM_UP_STEPS = 3


def measured(model, mode, ranks, arguments):
    steps, random = _WARM_UP_STEPS + arguments.steps, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = random.integers(3, arguments.largest_id, (steps * ROWS * ranks, arguments.length)).tolist()
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        keys = {
            "model": model, "data": f"{folder}/rows.jsonl", "cache_dir": folder, "output_dir": f"{folder}/run",
            "parallel": mode, "nproc": ranks, "global_batch_size": ROWS * ranks, "max_length": arguments.length,
        }  # fmt: skip
        subprocess.run([sys.executable, "-m", "engine", "train", *(f"--{k}={v}" for k, v in keys.items())], check=True)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()[_WARM_UP_STEPS:]
    return statistics.median(json.loads(line)["tokens_per_second"] for line in lines)


def estimated(mode, ranks, arguments):
    """Llama-3-8B in bf16. fsdp shards inside a node, and a pipeline stays inside one, with a row a micro-batch."""
    shape, compute, node = SHAPES["llama-3-8b"], ROWS * LENGTH / arguments.estimate, min(ranks, arguments.node_size)
    hidden, wide, layers = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    matrices = [(hidden, hidden)] * 2 + [(hidden, hidden // 4)] * 2 + [(hidden, wide)] * 3
    gradient, head = 4 * layers * RANK * sum(map(sum, matrices)), 2 * shape["vocab_size"] * hidden
    frozen = 2 * layers * sum(rows * columns for rows, columns in matrices) + head
    link, network, nodes = arguments.link * 1e9, arguments.network * 1e9, ranks // node
    seconds = 2 * gradient * (nodes - 1) / nodes / network
    if mode == "pipeline":
        # Whole layers cannot be shared out evenly beside the head, and the pipeline fills and drains once.
        slowest = min(
            max(-(-(layers - last) // (node - 1)), last + head / ((frozen - head) / layers))
            for last in range(1, layers)
        )
        share, count = slowest / (layers * frozen / (frozen - head)), ROWS * node
        seconds += (count + node - 1) * (compute / ROWS * share + 2 * 2 * LENGTH * hidden / link)
    else:
        gathers = 2 * frozen * (node - 1) / node / link if mode == "fsdp" else 0
        seconds += (
            max(compute / (arguments.fsdp_share if gathers else 1), gathers) + 2 * gradient * (node - 1) / node / link
        )
    return ranks * ROWS * LENGTH / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.add_argument("--model", help="a model of your own, in place of --shape")
    parser.add_argument("--ranks", type=int, nargs="+", help="by default, powers of two up to the GPUs here")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=LENGTH)
    parser.add_argument("--largest-id", type=int, default=32000)
    parser.add_argument("--estimate", type=float, metavar="TOKENS_PER_SECOND", help="one GPU's measured speed")
    parser.add_argument("--link", type=float, default=120, help="GB/s that a GPU can send inside a node")
    parser.add_argument("--network", type=float, default=3, help="GB/s that a node can send")
    parser.add_argument("--node-size", type=int, default=8)
    parser.add_argument("--fsdp-share", type=float, default=0.97, help="from benchmarks.modes")
    arguments = parser.parse_args()
    most = 64 if arguments.estimate else torch.cuda.device_count()
    counts = arguments.ranks or [2**power for power in range(1, most.bit_length())]
    if not counts:
        sys.exit("Measuring needs two GPUs. Pass --estimate, or --ranks for CPU ranks.")
    model = None if arguments.estimate else arguments.model or model_from(arguments)
    one, lines = arguments.estimate or measured(model, "ddp", 1, arguments), []
    for ranks in counts:
        speeds = [
            measured(model, m, ranks, arguments) if model else estimated(m, ranks, arguments) for m in arguments.modes
        ]
        lines.append(f"| {ranks} | " + " | ".join(f"{speed / one:.1f}" for speed in speeds) + " |")
    print(f"{'Measured' if model else 'Estimated'} speed over one GPU's {one:,.0f} tokens/s")
    print(f"| GPUs | {' | '.join(arguments.modes)} |", *lines, sep="\n")


if __name__ == "__main__":
    main()
