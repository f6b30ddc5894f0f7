"""Times FP8 beside 16 bits: single matrices of several sizes, or with --shapes whole steps of 4 x 2048 tokens.

The jobs of a shape warm up together as far as the GPU's memory allows, and each is timed while the others are paused.
"""

import argparse
import os

import torch
import transformers
from triton.testing import do_bench_cudagraph

from benchmarks import trainers, workers
from benchmarks.shapes import SHAPES, add_model_arguments, write_model
from engine.hardware.profile import GpuProfile
from engine.hardware.timing import measured_speed
from engine.kernels import select_kernels
from engine.kernels.fp8.terms import Terms
from engine.weights.quantizing import to_fp8

RANK = 16
# Inputs and outputs, from models of 135 million to 8 billion parameters.
MATRICES = [(576, 576), (576, 3072), (2048, 1024), (1024, 6144), (2048, 2048), (2048, 16384), (4096, 4096)]
STEP = {"rows": 4, "length": 2048, "recompute": "none", "dropout": 0.0, "steps": 9}


def fp8_speedup(tokens, inputs, outputs):
    """Of y and dx together, with LoRA's terms. FP8's time includes rounding both operands and transposing."""
    fp8 = select_kernels("auto", GpuProfile.detect(torch.device("cuda", 0)), torch.bfloat16).fp8

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x = random(tokens, inputs + RANK)
    dy = random(tokens, outputs + RANK)
    matrix = random(outputs + RANK, inputs + RANK)
    weight = to_fp8(matrix[:outputs, :inputs])
    y = random(tokens, outputs)
    dx = random(tokens, inputs)

    def in_16_bits():
        torch.mm(x, matrix[:outputs].T, out=y)
        torch.mm(dy, matrix[:, :inputs], out=dx)

    def in_fp8():
        fp8.forward(fp8.round_rows(x[:, :inputs]), weight, Terms(x[:, inputs:], matrix[:outputs, inputs:].T), y)
        rounded = fp8.round_rows(dy[:, :outputs], weight.peaks)
        fp8.backward(rounded, weight, Terms(dy[:, outputs:], matrix[outputs:, :inputs]), dx)

    return do_bench_cudagraph(in_16_bits) / do_bench_cudagraph(in_fp8)


def compare_matrices(tokens):
    for inputs, outputs in MATRICES:
        size = inputs * outputs // (inputs + outputs)
        print(f"{inputs} x {outputs}, of size {size}: FP8 has {fp8_speedup(tokens, inputs, outputs):.2f}x the speed")


def plan_jobs(arguments, shape):
    common = STEP | {"trainer": "lorafleet", "model": str((arguments.models / shape).resolve())}
    common |= {"gib": arguments.gib, "timeout": arguments.timeout}
    ours = {"quantize": "fp8", "gpu_memory": arguments.gib}
    jobs = {"fp8": ours | {"profile": True}, "16-bit": {"quantize": "none"}}
    jobs["unsloth"] = {"quantize": "none", "trainer": "unsloth"}
    if arguments.checkout:
        path = os.pathsep.join([arguments.checkout, os.getcwd(), os.environ.get("PYTHONPATH", "")])
        environment = {"PYTHONSAFEPATH": "1", "PYTHONPATH": path}
        jobs["checkout"] = ours | {"trainer": "lorafleet-checkout", "environment": environment}
    return [common | job | {"name": name} for name, job in jobs.items() if name in ("fp8", *arguments.beside)]


def compare_steps(arguments, shape):
    with workers.started(trainers.__name__, plan_jobs(arguments, shape)) as group:
        write_model(shape, arguments.models / shape, transformers.AutoTokenizer.from_pretrained(arguments.tokenizer))
        measured_speed(torch.device("cuda", 0), again=True)
        speeds = {}
        for worker in workers.run_together(group, torch.cuda.mem_get_info()[0] / 2**30, lambda _: True):
            result = worker.result
            if "error" in result:
                continue
            speeds[result["name"]] = result["tokens_per_second"]
            facts = "{tokens_per_second:,.0f} tokens/s in {peak_gib:.1f} GiB, losses {first_loss:.3f} {last_loss:.3f}"
            print(f"{shape}, {result['name']}: {facts.format(**result)}", flush=True)
            trainers.print_kernels(result["kernels"])
    for name in speeds.keys() - {"fp8"}:
        print(f"{shape}: FP8 has {speeds['fp8'] / speeds[name]:.3f}x the speed of {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser, with_shape=False)
    parser.add_argument("--tokens", type=int, default=8192, help="for single matrices")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, metavar="SHAPE", default=[])
    parser.add_argument("--beside", nargs="*", choices=["16-bit", "unsloth", "checkout"], default=["16-bit"])
    parser.add_argument("--checkout", help="the folder of another version of lorafleet, which runs in FP8")
    parser.add_argument("--gib", type=float, default=45, help="of GPU memory for each job")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a job is given up")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for shape in arguments.shapes:
        compare_steps(arguments, shape)
    if not arguments.shapes:
        compare_matrices(arguments.tokens)


if __name__ == "__main__":
    main()
