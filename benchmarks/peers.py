"""lorafleet beside Unsloth, Liger + PEFT and plain PEFT: whole optimizer steps on the same tokens and GPU."""

import argparse
import itertools

import torch

from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.trainers import add_step_arguments, run_jobs

TRAINERS = ["lorafleet", "unsloth", "liger", "peft", "fuse"]  # the last is PEFT with engine.fuse


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    add_step_arguments(parser)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--quantize", nargs="+", choices=["none", "nf4", "int8"], default=["none", "nf4"])
    parser.add_argument("--recompute", nargs="+", choices=["none", "all", "offload"], default=["none", "all"])
    arguments = parser.parse_args()
    model = model_from(arguments)
    torch.cuda.empty_cache()

    jobs = []
    for quantize, recompute, trainer in itertools.product(arguments.quantize, arguments.recompute, arguments.trainers):
        if quantize == "int8" and trainer != "lorafleet":
            continue
        # Unsloth has two kinds of checkpointing, and either may be its best.
        kinds = ["all", "offload"] if (trainer, recompute) == ("unsloth", "all") else [recompute]
        jobs += [{"trainer": trainer, "quantize": quantize, "recompute": kind} for kind in kinds]

    step = f"{arguments.shape}, {arguments.rows} x {arguments.length}"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {step}")
    print("trainer   quantize  recompute  tokens/s  peak GiB  first loss  lorafleet's ratio")
    ours = {}
    for result in run_jobs(jobs, arguments, model):
        line = "{trainer:10}{quantize:10}{recompute:10}".format(**result)
        if "error" in result:
            print(f"{line}failed: {result['error']}", flush=True)
            continue
        line += "{tokens_per_second:9,.0f}{peak_gib:10.1f}{first_loss:12.4f}".format(**result)
        case = (result["quantize"], result["recompute"] == "none")
        if result["trainer"] == "lorafleet":
            ours[case] = result["tokens_per_second"]
        elif case in ours:
            line += f"  {ours[case] / result['tokens_per_second']:.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
