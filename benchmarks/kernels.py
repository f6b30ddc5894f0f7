"""Each Triton kernel against its twin, Liger's, and the GPU's copy bandwidth, at Llama-3-8B's shapes.

Bytes are the least that the operation must move. A kernel's own time, and Liger's, come from the profiler, in rounds
that take turns. The whole operation, with any small launches around the kernel, is replayed from a CUDA graph, as is
the twin.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from statistics import median

import torch
from triton.testing import do_bench, do_bench_cudagraph

from benchmarks.trainers import kernel_times
from engine.hardware.profile import GpuProfile
from engine.kernels import select_kernels
from engine.kernels.dropout import Dropout
from engine.kernels.fp8 import Terms
from engine.kernels.glu_lora import Down, GateUp
from engine.kernels.rope import angle_dtype
from engine.weights.store import to_fp8, to_int8, to_nf4

HIDDEN, MLP, VOCAB, RANK = 4096, 14336, 128256, 16
ROUNDS = 5


def cases(tokens, dtype, has_fp8):
    """Yield a name, the bytes moved, and a function of the kernels."""

    def random(*shape, dtype=dtype):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    def size(*tensors):
        return sum(tensor.nbytes for tensor in tensors)

    x, y, z, out = (random(tokens, HIDDEN) for _ in range(4))
    weight, rstd = random(HIDDEN), torch.ones(tokens, device="cuda")
    yield "norm + residual", 4 * size(x), lambda k: k.norm.forward(x, weight, 1e-5, out, delta=y)
    yield "norm backward", 4 * size(x), lambda k: k.norm.backward(y, x, weight, rstd, out, skip=z)

    qk, angles = random(tokens, 6144)[:, :5120], random(tokens, 64, dtype=angle_dtype(dtype))
    heads, cos, sin = qk.unflatten(1, (-1, 128)).split([32, 8], dim=1), angles.cos(), angles.sin()
    yield "rope", 2 * size(qk, cos), lambda k: k.rope.rotate(*heads, cos, sin, qk)

    gate_up, hidden, wide = random(tokens, 2 * MLP), random(tokens, MLP), random(tokens, MLP)
    yield "swiglu", size(gate_up, hidden), lambda k: k.glu.forward(*gate_up.chunk(2, dim=1), hidden)
    operands = (*gate_up.chunk(2, dim=1), hidden)
    yield "swiglu backward", size(gate_up, gate_up, hidden), partial(call, "glu", "backward", operands)
    yield "the same + activation", 2 * size(gate_up, hidden), partial(call, "glu", "backward", (*operands, False, True))

    logits, targets = random(tokens // 4, VOCAB), torch.randint(VOCAB, (tokens // 4,), device="cuda")
    yield "cross-entropy", 2 * size(logits), lambda k: k.loss.logprobs(logits, targets, rstd[: len(logits)])

    matrix = random(MLP, HIDDEN)
    nf4, int8 = to_nf4(matrix), to_int8(matrix)
    yield "nf4 decode", size(matrix, *nf4), lambda k: k.quant.decode(nf4, matrix)
    yield "int8 decode", size(matrix, *int8), lambda k: k.quant.decode(int8, matrix)
    if has_fp8:
        fp8, terms = to_fp8(matrix), Terms(random(tokens, 2 * RANK), random(2 * MLP, 2 * RANK).T)
        peaks = torch.ones(2 * MLP, device="cuda")
        yield "fp8 rounding, 4096", 1.5 * size(x), lambda k: k.fp8.round_rows(x)
        yield "fp8 rounding, 28672", 1.5 * size(gate_up), lambda k: k.fp8.round_rows(gate_up, peaks)
        yield "fp8 transpose", 2 * size(fp8.values), lambda k: k.fp8.transpose(fp8.values)
        yield "fp8 rescale + lora", 2 * size(gate_up), lambda k: k.fp8.rescale(gate_up, rstd, peaks, terms)

    dropout = Dropout(0.05, torch.arange(tokens, dtype=torch.int32, device="cuda"), 1)
    for suffix, masks in (("", None), (", dropout", dropout)):
        s, b = random(tokens, 2 * RANK), random(2 * MLP, RANK, dtype=torch.float32)
        before = GateUp(s, b, s.clone(), b.clone())
        down = Down(random(tokens, RANK), random(RANK, MLP, dtype=torch.float32), masks)
        operands = (gate_up, hidden, random(RANK, MLP), down.ds, 1.0, masks, False)
        yield f"swiglu + s{suffix}", size(gate_up, hidden), partial(call, "glu_lora", "forward", operands)
        operands = (gate_up, hidden, before, down, 1.0, False)
        yield (
            f"swiglu + 3 grads{suffix}",
            size(gate_up, gate_up, hidden),
            partial(call, "glu_lora", "backward", operands),
        )
    products = (("qkv", x, 3 * RANK), ("gate and up", x, 2 * RANK), ("o", x, RANK), ("down", wide, RANK))
    for name, inputs, stack in products:
        a, s = random(stack, inputs.shape[1]), random(tokens, stack)
        for suffix, masks in (("", None), (", dropout", dropout)):
            operands = (inputs, a, s, RANK, 1.0, masks)
            yield f"lora s, {name}{suffix}", size(inputs, a, s), partial(call, "lora", "project", operands)
            operands = (inputs, s, da := a.float(), RANK, masks)
            yield f"lora dA, {name}{suffix}", size(inputs, s, da, da), partial(call, "lora", "a_grad", operands)
        operands = (inputs, s, a, RANK, dropout)
        yield f"lora dx, {name}, dropout", size(inputs, inputs, s, a), partial(call, "lora", "add_dropped", operands)
    for name, bounds in (("qkv", (0, 4096, 5120, 6144)), ("down", (0, HIDDEN)), ("gate and up", (0, MLP, 2 * MLP))):
        spans = [slice(*pair) for pair in pairwise(bounds)]
        dy, s = random(tokens, bounds[-1]), random(tokens, len(spans) * RANK)
        b = random(bounds[-1], RANK, dtype=torch.float32)
        operands = (dy, spans, s, b, s.clone(), b.clone(), 1.0)
        yield f"lora ds + dB, {name}", size(dy, s, s, b, b, b), partial(call, "lora", "output_grads", operands)


def call(operation, method, operands, kernels):
    getattr(getattr(kernels, operation), method)(*operands)


def liger_runs(tokens, dtype):
    from liger_kernel.ops import cross_entropy, fused_add_rms_norm, rope, swiglu

    def random(*shape):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    x, y, weight, wide = random(tokens, HIDDEN), random(tokens, HIDDEN), random(HIDDEN), random(3, tokens, MLP)
    normed = fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x.requires_grad_(), y, weight, 1e-5)
    q, k = (random(1, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = (table(random(1, tokens, 64)).repeat(1, 1, 2) for table in (torch.cos, torch.sin))
    logits, targets = random(tokens // 4, VOCAB).requires_grad_(), torch.randint(VOCAB, (tokens // 4,), device="cuda")
    grads = random(tokens, HIDDEN), random(tokens, HIDDEN)
    return {
        "norm + residual": lambda: fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x, y, weight, 1e-5),
        "norm backward": lambda: torch.autograd.grad(normed, x, grads, retain_graph=True),
        "rope": lambda: rope.rope_forward(q, k, cos, sin),
        "swiglu": lambda: swiglu.swiglu_forward(wide[0], wide[1]),
        "swiglu backward": lambda: swiglu.swiglu_backward(*wide),
        "cross-entropy": lambda: cross_entropy.LigerCrossEntropyFunction.apply(logits, targets, None),
    }


def longest_kernel(run):
    for _ in range(20):
        run()
    return max(kernel_times(run, 50).values())


def milliseconds(function):
    return do_bench_cudagraph(function, rep=10, return_mode="median")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens, gpu = parser.parse_args().tokens, GpuProfile.detect(torch.device("cuda", 0))
    dtype = torch.bfloat16 if gpu.bf16 else torch.float16
    versions = [select_kernels(kind, gpu, dtype) for kind in ("triton", "torch")]
    source, target = torch.rand(2, 1 << 28, device="cuda")
    bandwidth = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    print(f"{gpu.name}, {tokens} tokens, copy bandwidth {bandwidth / 1e6:,.0f} GB/s")
    liger = liger_runs(tokens, dtype) if find_spec("liger_kernel") else {}
    print(f"{'us':32}{'kernel':>10}{'of copy':>8}{'whole':>10}{'of copy':>8}{'twin':>10}{'Liger':>10}  kernel / Liger")
    for name, moved, run in cases(tokens, dtype, gpu.fp8):
        whole, twin = (milliseconds(partial(run, kernels)) for kernels in versions)
        runs = [partial(run, versions[0]), *([liger[name]] if name in liger else [])]
        ours, *theirs = zip(*([longest_kernel(each) for each in runs] for _ in range(ROUNDS)), strict=True)
        line = "".join(f"{1000 * time:10.1f}{moved / time / bandwidth:8.1%}" for time in (median(ours), whole))
        line += f"{1000 * twin:10.0f}"
        for times in theirs:
            ratios = [our / their for our, their in zip(ours, times, strict=True)]
            line += f"{1000 * median(times):10.1f}  {min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name:32}{line}", flush=True)


if __name__ == "__main__":
    main()
