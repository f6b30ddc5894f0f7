"""How throughput grows with the GPUs, each of which gets 4 x 2048 tokens a step.

With several GPUs it measures `lorafleet train` on 1, 2, 4, ... of them. With --estimate it needs none: it works the
figures out from one GPU's step and the bytes that docs/parallel.md gives, for link rates that you state.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.shapes import SHAPES, add_model_arguments, model_from

ROWS = 4
LENGTH = 2048
RANK = 16
MODES = ("ddp", "fsdp", "pipeline")
_WARM_UP_STEPS = 3


def measured(model, mode, ranks, arguments):
    steps = _WARM_UP_STEPS + arguments.steps
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = random.integers(3, arguments.largest_id, (steps * ROWS * ranks, arguments.length)).tolist()
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        keys = {
            "model": model,
            "data": f"{folder}/rows.jsonl",
            "cache_dir": folder,
            "output_dir": f"{folder}/run",
            "parallel": mode,
            "nproc": ranks,
            "global_batch_size": ROWS * ranks,
            "max_length": arguments.length,
        }
        subprocess.run([sys.executable, "-m", "engine", "train", *(f"--{k}={v}" for k, v in keys.items())], check=True)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()[_WARM_UP_STEPS:]
    return statistics.median(json.loads(line)["tokens_per_second"] for line in lines)


def estimated(mode, ranks, arguments):
    """Tokens/s for Llama-3-8B in bf16. fsdp and pipelines stay inside a node. A pipeline's micro-batch is a row."""
    shape = SHAPES["llama-3-8b"]
    hidden = shape["hidden_size"]
    layers = shape["num_hidden_layers"]
    matrices = [(hidden, hidden)] * 2 + [(hidden, hidden // 4)] * 2 + [(hidden, shape["intermediate_size"])] * 3
    gradient_bytes = 4 * layers * RANK * sum(map(sum, matrices))
    layer_bytes = 2 * sum(rows * columns for rows, columns in matrices)
    head_bytes = 2 * shape["vocab_size"] * hidden
    frozen_bytes = layers * layer_bytes + head_bytes

    per_node = min(ranks, arguments.node_size)
    nodes = ranks // per_node
    link = arguments.link * 1e9
    network = arguments.network * 1e9
    compute_seconds = ROWS * LENGTH / arguments.estimate

    # The gradient's all-reduce counts twice. fsdp then gathers the updated adapters too.
    transfers = 3 if mode == "fsdp" else 2
    seconds = transfers * gradient_bytes * (nodes - 1) / nodes / network
    if mode == "pipeline":
        # Whole layers cannot be shared out evenly beside the head, and the pipeline fills and drains once.
        head_in_layers = head_bytes / layer_bytes
        slowest_stage = min(
            max(math.ceil((layers - in_last_stage) / (per_node - 1)), in_last_stage + head_in_layers)
            for in_last_stage in range(1, layers)
        )
        stage_seconds = compute_seconds / ROWS * slowest_stage / (layers + head_in_layers)
        send_seconds = 2 * 2 * LENGTH * hidden / link
        micro_batches = ROWS * per_node
        seconds += (micro_batches + per_node - 1) * (stage_seconds + send_seconds)
    else:
        share_sent = (per_node - 1) / per_node
        if mode == "fsdp" and per_node > 1:
            # The weights are gathered for forward and again for backward, while the layers compute.
            seconds += max(compute_seconds / arguments.fsdp_share, 2 * frozen_bytes * share_sent / link)
        else:
            seconds += compute_seconds
        seconds += transfers * gradient_bytes * share_sent / link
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
    parser.add_argument("--fsdp-share", type=float, default=0.97, help="fsdp's speed over ddp's, from benchmarks.modes")
    arguments = parser.parse_args()
    most = 64 if arguments.estimate else torch.cuda.device_count()
    counts = arguments.ranks or [2**power for power in range(1, most.bit_length())]
    if not counts:
        sys.exit("Measuring needs two GPUs. Pass --estimate, or --ranks for CPU ranks.")
    model = None if arguments.estimate else arguments.model or model_from(arguments)
    one_gpu = arguments.estimate or measured(model, "ddp", 1, arguments)
    lines = []
    for ranks in counts:
        if model:
            speeds = [measured(model, mode, ranks, arguments) for mode in arguments.modes]
        else:
            speeds = [estimated(mode, ranks, arguments) for mode in arguments.modes]
        lines.append(f"| {ranks} | " + " | ".join(f"{speed / one_gpu:.1f}" for speed in speeds) + " |")
    print(f"{'Measured' if model else 'Estimated'} speed over one GPU's {one_gpu:,.0f} tokens/s")
    print(f"| GPUs | {' | '.join(arguments.modes)} |", *lines, sep="\n")


if __name__ == "__main__":
    main()
