"""Seconds from the command to the end of step 1, in NF4 on Alpaca rows, with empty caches and then with full ones.

The caches are those of Triton, Inductor, CUDA, Unsloth and lorafleet. The weights are in the page cache both times.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.table import NF4, USUAL, write_ids

_CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def seconds_to_step_1(trainer, job, caches, output):
    done = output / "metrics.jsonl"
    output.mkdir()
    flags = [f"--{key}={job[key]}" for key in ("model", "data", "quantize")]
    if trainer == "lorafleet":
        module = [
            "engine",
            "train",
            *flags,
            f"--output_dir={output}",
            f"--global_batch_size={job['rows']}",
            "--nproc=1",
        ]
    else:
        module = ["benchmarks.trainers", "--worker", trainer, "--plain-imports"]
    command = [sys.executable, "-m", *module]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    env = os.environ | {name: str(caches / name) for name in _CACHES} | {"PYTHONPATH": path}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
        process = subprocess.Popen(command, cwd=caches, env=env, start_new_session=True, **pipes)
        print(json.dumps(job | {"step_1_file": str(done)}), file=process.stdin, flush=True)
        while not (done.exists() and done.stat().st_size):
            if process.poll() is not None:
                log.seek(0)
                sys.exit(log.read()[-2000:])
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Alpaca rows")
    parser.add_argument("--trainers", nargs="+", choices=["lorafleet", "unsloth"], default=["lorafleet", "unsloth"])
    add_model_arguments(parser)
    arguments = parser.parse_args()
    model = model_from(arguments).resolve()
    for trainer in arguments.trainers:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            data = write_ids(arguments.data, tokenizer, None, folder / "ids.jsonl")
            job = USUAL | NF4 | {"trainer": trainer, "model": str(model), "data": data, "rows": 8, "padding_free": True}
            cold, warm = (seconds_to_step_1(trainer, job, folder, folder / run) for run in ("cold", "warm"))
        print(f"{trainer:10} cold {cold:.1f} s, warm {warm:.1f} s", flush=True)


if __name__ == "__main__":
    main()
