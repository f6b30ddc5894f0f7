"""What one very long row costs the other steps: the same run twice, once with that row in place of a short one."""

import argparse
import gc
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import engine
from benchmarks.shapes import add_model_arguments, model_from


def train(arguments, model, rows, batch_size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "model": model,
            "data": rows,
            "output_dir": folder,
            "quantize": "nf4",
            "gpu_memory": arguments.gpu_memory,
            "max_length": arguments.length,
            "global_batch_size": batch_size,
            "shuffle": False,
            "epochs": 1,
        }
        return engine.train(config), torch.cuda.max_memory_reserved() / 2**30


def tokens_per_second(metrics, left_out):
    lines = [line for line in metrics if line["step"] not in left_out]
    return sum(line["tokens"] for line in lines) / sum(line["tokens"] / line["tokens_per_second"] for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Alpaca rows")
    add_model_arguments(parser)
    parser.add_argument("--length", type=int, default=16384, help="of the long row")
    parser.add_argument("--gpu-memory", type=float, default=23)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()

    model = model_from(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    examples = engine.read_examples(arguments.data, tokenizer, arguments.length)
    rows = [{"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()} for row in examples]
    long_ids = np.random.default_rng(0).integers(len(tokenizer), size=arguments.length).tolist()
    middle = len(rows) // 2
    with_long_row = [*rows[:middle], {"input_ids": long_ids, "labels": long_ids}, *rows[middle + 1 :]]

    print("| Rows a step | Without the row | With it | Ratio | Reserved GiB |\n|---|---|---|---|---|")
    for batch_size in arguments.batch_sizes:
        # The run with the row goes first, so that whatever a process pays once counts against it.
        with_metrics, with_peak = train(arguments, model, with_long_row, batch_size)
        without_metrics, without_peak = train(arguments, model, rows, batch_size)
        left_out = {1, middle // batch_size + 1}  # the step that compiles, and the long row's own
        with_speed = tokens_per_second(with_metrics, left_out)
        without_speed = tokens_per_second(without_metrics, left_out)
        print(
            f"| {batch_size} | {without_speed:,.0f} | {with_speed:,.0f} | {with_speed / without_speed:.3f} "
            f"| {without_peak:.1f}, {with_peak:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
