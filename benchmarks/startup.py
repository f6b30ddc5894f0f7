"""Seconds from the command to the end of step 1, in NF4 on Alpaca rows, with empty caches and then with full ones.

The caches are those of Triton, Inductor, CUDA, Unsloth and lorafleet. The weights are in the page cache both times.
The trainers run side by side. Ours then trains on rows of other lengths, for which Triton should compile nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.table import ALPACA, USUAL, unsloth_targets, write_ids

_CACHES = (
    "XDG_CACHE_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "UNSLOTH_MEGA_CACHE_DIR",
)
# Triton would treat multiples of 16 apart, and a chunked kernel rows of one chunk.
_OTHER_LENGTHS = (2, 17, 64, 333, 1024, 1999, 2048)


def command_for(job, output):
    if job["trainer"] != "lorafleet":
        return [sys.executable, "-m", "benchmarks.trainers", "--worker", job["trainer"], "--plain-imports"]
    flags = [f"--{key}={job[key]}" for key in ("model", "data", "quantize", "gpu_memory")]
    flags += [f"--output_dir={output}", f"--global_batch_size={job['rows']}", "--nproc=1"]
    return [sys.executable, "-m", "engine", "train", *flags]


def seconds_to_step(step, job, caches, output):
    """The run is ended there."""
    metrics = output / "metrics.jsonl"
    output.mkdir()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    env = os.environ | {name: str(caches / name) for name in _CACHES} | {"PYTHONPATH": path}

    def has_arrived():
        return metrics.exists() and metrics.read_text().count("\n") >= step

    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
        process = subprocess.Popen(command_for(job, output), cwd=caches, env=env, start_new_session=True, **pipes)
        print(json.dumps(job | {"step_1_file": str(metrics)}), file=process.stdin, flush=True)
        while not has_arrived() and process.poll() is None:
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if not has_arrived():
            log.seek(0)
            sys.exit(log.read()[-8000:])
    return seconds


def compiled_for_other_lengths(job, caches):
    """The names of the kernels that Triton compiles in a run with one row a step, each of another length."""
    data = caches / "lengths.jsonl"
    data.write_text("".join(json.dumps({"input_ids": list(range(length))}) + "\n" for length in _OTHER_LENGTHS))
    before = set(caches.rglob("*.cubin"))
    seconds_to_step(len(_OTHER_LENGTHS), job | {"data": str(data), "rows": 1}, caches, caches / "lengths")
    return sorted(path.stem for path in set(caches.rglob("*.cubin")) - before)


def measure(job):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        caches = Path(name)
        for run in ("cold", "warm"):
            print(f"{job['trainer']:10} {run} {seconds_to_step(1, job, caches, caches / run):.1f} s", flush=True)
        if job["trainer"] == "lorafleet":
            kernels = len(list(caches.rglob("*.cubin")))
            further = compiled_for_other_lengths(job, caches)
            print(f"lorafleet  compiled {kernels} kernels, and for other row lengths {len(further)} more", *further)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Alpaca rows")
    parser.add_argument("--trainers", nargs="+", choices=["lorafleet", "unsloth"], default=["lorafleet", "unsloth"])
    parser.add_argument("--gpu-memory", type=float, default=24, help="GiB for lorafleet, which shares the GPU")
    add_model_arguments(parser)
    arguments = parser.parse_args()
    model = model_from(arguments).resolve()
    torch.cuda.empty_cache()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        job = USUAL | ALPACA | {"model": str(model), "gpu_memory": arguments.gpu_memory, "is_timed": False}
        job["data"] = write_ids(arguments.data, tokenizer, None, Path(folder, "ids.jsonl"))
        job["targets"] = unsloth_targets(arguments.shape, Path(folder))
        list(pool.map(measure, [job | {"trainer": trainer} for trainer in arguments.trainers]))


if __name__ == "__main__":
    main()
