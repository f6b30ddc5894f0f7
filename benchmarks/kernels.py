"""Each Triton kernel against its twin and the card's copy bandwidth, at Llama-3-8B's shapes.

Bytes are the least that the operation must move. Launches are replayed from a CUDA graph, so Python is not timed.
"""

import argparse
from functools import partial

import torch
from triton.testing import do_bench, do_bench_cudagraph

from engine.hardware.profile import CardProfile
from engine.kernels import select_kernels
from engine.kernels.dropout import Dropout
from engine.model.frozen import quantize

HIDDEN, MLP, VOCAB, RANK = 4096, 14336, 128256, 16


def cases(tokens, dtype):
    """Yield a name, the bytes moved, and a function of the kernels."""

    def random(*shape, dtype=dtype):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    def size(*tensors):
        return sum(tensor.nbytes for tensor in tensors)

    x, y, z, out = (random(tokens, HIDDEN) for _ in range(4))
    weight, rstd = random(HIDDEN), torch.ones(tokens, device="cuda")
    yield "norm + residual", 4 * size(x), lambda k: k.norm.forward(x, weight, 1e-5, out, delta=y)
    yield "norm backward", 4 * size(x), lambda k: k.norm.backward(y, x, weight, rstd, out, skip=z)

    qk, angles = random(tokens, 6144)[:, :5120], random(tokens, 64, dtype=torch.float32)
    heads, cos, sin = qk.unflatten(1, (-1, 128)).split([32, 8], dim=1), angles.cos(), angles.sin()
    yield "rope", 2 * size(qk, cos), lambda k: k.rope.rotate(*heads, cos, sin, qk)

    gate_up, hidden, wide = random(tokens, 2 * MLP), random(tokens, MLP), random(tokens, MLP)
    yield "swiglu", size(gate_up, hidden), lambda k: k.glu.forward(*gate_up.chunk(2, dim=1), hidden)
    yield "swiglu backward", 2 * size(gate_up, hidden), lambda k: k.glu.backward(*gate_up.chunk(2, dim=1), hidden)

    logits, targets = random(tokens // 4, VOCAB), torch.randint(VOCAB, (tokens // 4,), device="cuda")
    yield "cross-entropy", 2 * size(logits), lambda k: k.loss.logprobs(logits, targets, rstd[: len(logits)])

    matrix = random(MLP, HIDDEN)
    nf4 = quantize(matrix)
    yield "nf4 decode", size(matrix, *nf4), lambda k: k.quant.decode(nf4, matrix)

    dropout = Dropout(0.05, torch.arange(tokens, dtype=torch.int32, device="cuda"), 1)
    for name, inputs, stack in (("qkv", x, 3 * RANK), ("down", wide, RANK)):
        a, s = random(stack, inputs.shape[1]), random(tokens, stack)
        b, db = (random(inputs.shape[1], RANK, dtype=torch.float32) for _ in range(2))
        for suffix, masks in (("", None), (", dropout", dropout)):
            yield f"lora s, {name}{suffix}", size(inputs), partial(lora, "project", (inputs, a, s, RANK, 1.0, masks))
            yield f"lora dA, {name}{suffix}", size(inputs), partial(lora, "a_grad", (inputs, s, a.float(), RANK, masks))
        yield f"lora dx, {name}, dropout", 2 * size(inputs), partial(lora, "add_dropped", (inputs, s, a, RANK, dropout))
        operands = (inputs, s[:, :RANK], b, random(tokens, RANK), db, 1.0)
        yield f"lora ds + dB, width {len(b)}", size(inputs), partial(lora, "output_grads", operands)


def lora(method, operands, kernels):
    getattr(kernels.lora, method)(*operands)


def milliseconds(function):
    return do_bench_cudagraph(function, rep=10, return_mode="median")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens, card = parser.parse_args().tokens, CardProfile.detect(torch.device("cuda", 0))
    dtype = torch.bfloat16 if card.bf16 else torch.float16
    versions = [select_kernels(kind, card, dtype) for kind in ("triton", "torch")]
    source, target = torch.rand(2, 1 << 28, device="cuda")
    bandwidth = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    print(f"{card.name}, {tokens} tokens, copy bandwidth {bandwidth / 1e6:,.0f} GB/s")
    print(f"{'kernel':28}{'Triton ms':>10}{'twin ms':>10}{'speed-up':>10}{'of bandwidth':>14}")
    for name, moved, run in cases(tokens, dtype):
        ours, twin = (milliseconds(partial(run, kernels)) for kernels in versions)
        print(f"{name:28}{ours:10.3f}{twin:10.3f}{twin / ours:10.1f}{moved / ours / bandwidth:14.0%}", flush=True)


if __name__ == "__main__":
    main()
