"""Times the experts' grouped matmuls at published shapes, with uneven routing, beside torch._grouped_mm.

Ours gathers each token's row as it reads, and can add an adapter's product. torch is given rows that are already
gathered, and no adapter. The rates count the base matrices' arithmetic only.
"""

import argparse
from functools import partial
from typing import NamedTuple

import torch
from triton.testing import do_bench

from engine.hardware.profile import GpuProfile
from engine.kernels import select_kernels
from engine.kernels.experts.matmul import LoraTerm, Matrices
from engine.kernels.experts.routing import Rows

RANK = 16


class Mixture(NamedTuple):
    experts: int
    active: int
    hidden: int
    intermediate: int


MIXTURES = {
    "qwen3-30b-a3b": Mixture(128, 8, 2048, 768),
    "qwen3.5-35b-a3b": Mixture(256, 8, 2048, 512),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880),
}


def products(mixture, tokens, random):
    """Yield each matmul's name, its input and its matrices."""
    slots = tokens * mixture.active
    gate_up = random(mixture.experts, 2 * mixture.intermediate, mixture.hidden)
    down = random(mixture.experts, mixture.hidden, mixture.intermediate)
    x = Rows(random(tokens, mixture.hidden), by_token=True)
    yield "gate_up", x, gate_up
    yield "down", Rows(random(slots, mixture.intermediate)), down
    yield "down's dx", x, down.mT
    yield "gate_up's dx", Rows(random(slots, 2 * mixture.intermediate)), gate_up.mT


def runs(x, matrices, routing, kernels, cublas, random):
    """For each column of the table, a function that computes the product."""
    experts, outputs, _ = matrices.shape
    slots = len(routing.tokens)
    operands = (x, Matrices(matrices, range(experts)), routing, random(slots, outputs))
    lora = LoraTerm(random(slots, RANK), random(experts, outputs, RANK))
    gathered = x.values[routing.tokens] if x.by_token else x.values
    return [
        partial(kernels.grouped_matmul.multiply, *operands),
        partial(kernels.grouped_matmul.multiply, *operands, lora),
        partial(cublas.grouped_matmul.multiply, *operands),
        partial(torch._grouped_mm, gathered, matrices.mT, routing.bounds[1:].clone()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--shapes", nargs="+", choices=MIXTURES, default=list(MIXTURES))
    arguments = parser.parse_args()
    gpu = GpuProfile.detect(torch.device("cuda", 0))
    kernels = select_kernels("triton", gpu, torch.bfloat16)
    cublas = select_kernels("torch", gpu, torch.bfloat16)
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    torch.manual_seed(0)
    print(f"{gpu.name}, torch {torch.__version__}, TFLOP/s")
    print(f"{'shape':16}{'tokens':>7}  {'matmul':13}{'ours':>12}{'with LoRA':>12}{'cuBLAS':>12}{'_grouped_mm':>12}")
    for shape in arguments.shapes:
        mixture = MIXTURES[shape]
        for tokens in arguments.tokens:
            # An expert whose scores spread more widely is chosen more often.
            scores = random(tokens, mixture.experts) * random(mixture.experts).mul(0.3).exp()
            routing = kernels.routing.route(scores, mixture.active)
            for name, x, matrices in products(mixture, tokens, random):
                flops = 2 * len(routing.tokens) * matrices[0].numel()
                line = f"{shape:16}{tokens:7}  {name:13}"
                for run in runs(x, matrices, routing, kernels, cublas, random):
                    milliseconds = do_bench(run, warmup=5, rep=20, return_mode="median")
                    line += f"{flops / milliseconds / 1e9:12.0f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
