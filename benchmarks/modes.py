"""The overhead of each parallel mode: it is forced on with one rank, and compared with ddp, which then adds none."""

import argparse

import torch

from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.trainers import add_step_arguments, run_jobs

MODES = ["ddp", "fsdp", "zero1", "zero2", "zero3", "pipeline"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    add_step_arguments(parser)
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none")
    parser.add_argument("--modes", nargs="+", choices=MODES[1:], default=MODES[1:])
    arguments = parser.parse_args()
    model = model_from(arguments)
    torch.cuda.empty_cache()
    common = {"trainer": "lorafleet", "quantize": arguments.quantize, "recompute": "none"}
    print(f"{'mode':10}{'tokens/s':>9}{'peak GiB':>10}{'first loss':>12}  of ddp")
    ddp_speed = None
    for result in run_jobs([common | {"parallel": mode} for mode in ["ddp", *arguments.modes]], arguments, model):
        if "error" in result:
            print("{parallel:10}failed: {error}".format(**result), flush=True)
            continue
        ddp_speed = ddp_speed or result["tokens_per_second"]
        line = "{parallel:10}{tokens_per_second:9,.0f}{peak_gib:10.1f}{first_loss:12.4f}".format(**result)
        print(f"{line}  {result['tokens_per_second'] / ddp_speed:.1%}", flush=True)


if __name__ == "__main__":
    main()
