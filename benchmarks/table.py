"""The headline table: lorafleet beside Unsloth at its best settings, in one run. Every job is a new process.

On an H100 it takes 11 to 14 minutes.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import engine
from benchmarks import trainers, workers
from benchmarks.shapes import add_model_arguments, write_model

USUAL = {"shape": "llama-3-8b", "rows": 4, "length": 2048, "quantize": "none", "recompute": "none", "dropout": 0.0}
NF4 = {"quantize": "nf4"}
DROPOUT = {"dropout": 0.05}
OFFLOAD = {"recompute": "offload"}
# gpu_memory includes CUDA's context, and torch's figures do not.
_CONTEXT_GIB = 1
# The planner leaves at least this much unallocated, for the allocator's fragmentation.
_GAPS_GIB = 0.25
# For the profile: each part of a step, with a pattern for its kernels' names. The first that matches counts.
_PARTS = {
    "attention": "cudnn|flash|fmha",
    "matmuls": "nvjet|gemm|cutlass|splitK",
    "GLU with its LoRA": "_glu",
    "other LoRA": "_project|_prepare_dropout|_dropout_matmuls|_output_grads|_a_grad|_add_dropped|_sum_splits|_stage",
    "norms, RoPE and loss": "_normalize|_rotate|_log_softmax",
    "decoding and FP8's passes": "_decode|_round_rows|_rescale|^_transpose",
    "transfers beside the kernels": "Pinned",
    "copies and the optimizer": "",
}


class Setting(NamedTuple):
    job: dict
    peers: tuple[dict, ...] = ({},)  # Unsloth's ways to run it; the fastest counts
    is_capped: bool = False  # whether lorafleet gets only as much memory as the leanest of those used


SETTINGS = {
    "16-bit": Setting({}),
    "nf4": Setting(NF4),
    "16-bit-dropout": Setting(DROPOUT),
    "nf4-dropout": Setting(NF4 | DROPOUT),
    "nf4-lean": Setting(NF4 | {"recompute": "auto"}, ({"recompute": "all"}, OFFLOAD), is_capped=True),
    "nf4-16k": Setting(NF4 | {"recompute": "auto", "rows": 1, "length": 16384, "steps": 3}, (OFFLOAD,), is_capped=True),
    "512": Setting({"rows": 1, "length": 512, "steps": 15}),
    "1b": Setting({"shape": "llama-3.2-1b", "steps": 15}),
    "alpaca": Setting(NF4 | {"rows": 8, "data": None}, ({"padding_free": True}, {"padding_free": False})),
    "fp8": Setting({"quantize": "fp8"}, ({"quantize": "none"},)),
    "fp8-both": Setting({"quantize": "fp8"}),  # Unsloth's needs torchao
}


def write_ids(data, tokenizer, count, path):
    rows = engine.read_examples(data, tokenizer, USUAL["length"])[:count]
    path.write_text("".join(json.dumps({"input_ids": row.input_ids.tolist()}) + "\n" for row in rows))
    return str(path)


def plan_jobs(arguments, folder):
    """For each setting, Unsloth's jobs and then ours."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    planned = {}
    for name in arguments.settings:
        job = USUAL | {"steps": arguments.steps} | SETTINGS[name].job
        job["model"] = str(write_model(job["shape"], arguments.models / job["shape"], tokenizer).resolve())
        if "data" in job:
            job["data"] = write_ids(arguments.data, tokenizer, job["rows"] * arguments.data_steps, folder / "ids.jsonl")
        peers = [job | peer | {"trainer": "unsloth"} for peer in SETTINGS[name].peers if not arguments.alone]
        planned[name] = [*peers, job | {"trainer": "lorafleet", "profile": name in arguments.profile}]
    torch.cuda.empty_cache()
    return planned


def describe(result):
    if "error" in result:
        return f"failed: {result['error']}"
    memory = "{peak_gib:.1f} GiB allocated, {reserved_gib:.1f} reserved".format(**result)
    loss = "{first_loss:.3f} to {last_loss:.3f}".format(**result)
    return f"{result['tokens_per_second']:,.0f} ({memory}; loss {loss})"


def print_profile(result):
    parts = Counter()
    for kernel, time in result["kernels"].items():
        parts[next(part for part, pattern in _PARTS.items() if re.search(pattern, kernel))] += time
    step = 1000 * result["rows"] * result["length"] / result["tokens_per_second"]
    print(f"  a step of {step:.1f} ms:", ", ".join(f"{part} {time:.1f}" for part, time in parts.most_common()))


def run(arguments, folder):
    planned = plan_jobs(arguments, folder)
    done = {}
    table = {}
    queue = list({json.dumps(job): job for jobs in planned.values() for job in jobs}.values())
    results = workers.run_jobs(trainers.__name__, queue)

    def result_of(job):
        """A job that two settings share runs once."""
        key = json.dumps(job)
        if key not in done:
            done[key] = next(results)
        return done[key]

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Tokens/s, peak memory, first and last loss.")
    for name, (*peers, job) in planned.items():
        for peer in peers:
            print(f"{name:15} unsloth    {describe(result_of(peer))}", flush=True)
        theirs = [result for result in map(result_of, peers) if "error" not in result]
        if SETTINGS[name].is_capped:
            caps = [min(result["reserved_gib"], result["peak_gib"] + _GAPS_GIB) for result in theirs]
            job["gpu_memory"] = min(caps, default=arguments.cap) + _CONTEXT_GIB
        ours = result_of(job)
        table[name] = {"lorafleet": ours, "unsloth": theirs}
        ratio = ""
        if theirs and "error" not in ours:
            best = max(result["tokens_per_second"] for result in theirs)
            ratio = f"  ratio {ours['tokens_per_second'] / best:.3f}"
        print(f"{name:15} lorafleet  {describe(ours)}{ratio}", flush=True)
        if ours.get("kernels"):
            print_profile(ours)
        if arguments.json:
            arguments.json.write_text(json.dumps(table, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Alpaca rows, for the trainers' own loops")
    add_model_arguments(parser, with_shape=False)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after three to warm up")
    parser.add_argument("--data-steps", type=int, default=124)
    parser.add_argument("--profile", nargs="*", choices=SETTINGS, default=["16-bit"], help="where our step's time goes")
    parser.add_argument("--alone", action="store_true", help="without Unsloth")
    parser.add_argument("--cap", type=float, default=10, help="GiB for the lean settings, if Unsloth gives no figure")
    parser.add_argument("--json", type=Path, help="write the results there too, for benchmarks.plot")
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
