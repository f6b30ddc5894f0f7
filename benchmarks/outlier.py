"""What one very long row costs the other steps: the same run twice, once with that row in place of a short one.

Each run is a new process, since cuBLAS would otherwise know the second run's shapes from the first.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import engine
from benchmarks import workers
from benchmarks.shapes import add_model_arguments, model_from


def measure(job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["tokenizer"])
    examples = engine.read_examples(job["data"], tokenizer, job["length"])
    rows = [{"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()} for row in examples]
    middle = len(rows) // 2
    if job["has_long_row"]:
        ids = np.random.default_rng(0).integers(len(tokenizer), size=job["length"]).tolist()
        rows[middle] = {"input_ids": ids, "labels": ids}
    with tempfile.TemporaryDirectory() as folder:
        metrics = engine.train(
            {
                "model": job["model"],
                "data": rows,
                "output_dir": folder,
                "quantize": "nf4",
                "gpu_memory": job["gpu_memory"],
                "max_length": job["length"],
                "global_batch_size": job["batch_size"],
                "shuffle": False,
                "epochs": 1,
            }
        )
    left_out = (1, middle // job["batch_size"] + 1)  # the step that may compile, and the long row's own
    lines = [line for line in metrics if line["step"] not in left_out]
    seconds = sum(line["tokens"] / line["tokens_per_second"] for line in lines)
    return {
        "tokens_per_second": sum(line["tokens"] for line in lines) / seconds,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
    }


def describe(result):
    return "{tokens_per_second:,.0f} ({reserved_gib:.1f})".format(**result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Alpaca rows")
    add_model_arguments(parser)
    parser.add_argument("--length", type=int, default=16384, help="of the long row")
    parser.add_argument("--gpu-memory", type=float, default=23)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32])
    arguments = parser.parse_args()

    common = {
        "trainer": "lorafleet",
        "model": str(model_from(arguments)),
        "data": str(arguments.data),
        "tokenizer": arguments.tokenizer,
        "length": arguments.length,
        "gpu_memory": arguments.gpu_memory,
    }
    torch.cuda.empty_cache()
    jobs = [
        common | {"batch_size": batch_size, "has_long_row": has_long_row}
        for batch_size in arguments.batch_sizes
        for has_long_row in (True, False)
    ]
    results = workers.run_jobs("benchmarks.outlier", jobs)
    print("Tokens/s in the other steps, with peak reserved GiB.")
    print("| Rows a step | Without the row | With it | Ratio |\n|---|---|---|---|")
    for batch_size in arguments.batch_sizes:
        with_row = next(results)
        without = next(results)
        if error := with_row.get("error") or without.get("error"):
            sys.exit(error)
        ratio = with_row["tokens_per_second"] / without["tokens_per_second"]
        print(f"| {batch_size} | {describe(without)} | {describe(with_row)} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    if "--worker" in sys.argv:
        workers.serve({"lorafleet": ["engine.training.loop.train"]}, measure)
    else:
        main()
