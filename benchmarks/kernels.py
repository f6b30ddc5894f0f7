"""Times each Triton kernel at Llama-3-8B's shapes, against its PyTorch reference, Liger, and the GPU's copy bandwidth.

An operation's bytes are the fewest that it must move. The main kernel's time, ours and Liger's, comes from the
profiler, in alternating rounds. The whole operation, with any small launches around that kernel, is replayed from a
CUDA graph, and so is the PyTorch reference. `xa` is an adapter's input times A.T, and `d_xa` is its gradient.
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
from engine.kernels.attention.heads import HeadLayout
from engine.kernels.dropout import Dropout
from engine.kernels.fp8.terms import Terms
from engine.kernels.glu_lora import Down, GateUp
from engine.kernels.rope import angle_dtype
from engine.weights.quantizing import to_fp8, to_int8, to_nf4

HIDDEN = 4096
MLP = 14336
VOCAB = 128256
RANK = 16
ROUNDS = 5


def size(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def call(operation, method, *operands, **options):
    """A function of the kernels that runs one method of one operation."""
    return lambda kernels: getattr(getattr(kernels, operation), method)(*operands, **options)


def cases(tokens, dtype, has_fp8):
    """Yield each case's name, the bytes that it moves, and a function of the kernels that runs it."""
    random = partial(torch.randn, device="cuda", dtype=dtype)
    dropout = Dropout(0.05, torch.arange(tokens, dtype=torch.int32, device="cuda"), 1)
    yield from layer_cases(tokens, random, dtype)
    yield from weight_cases(tokens, random, has_fp8)
    yield from glu_lora_cases(tokens, random, dropout)
    yield from lora_cases(tokens, random, dropout)


def layer_cases(tokens, random, dtype):
    x, y, z, out = (random(tokens, HIDDEN) for _ in range(4))
    weight = random(HIDDEN)
    ones = torch.ones(tokens, device="cuda")
    yield "norm + residual", 4 * size(x), call("norm", "forward", x, weight, 1e-5, out, delta=y)
    yield "norm backward", 4 * size(x), call("norm", "backward", y, x, weight, ones, out, skip=z)

    qkv = random(tokens, 6144)
    layout = HeadLayout(32, 8, 128)
    heads = layout.split(qkv)
    angles = random(tokens, 64, dtype=angle_dtype(dtype))
    rope = call("rope", "forward", qkv, layout, angles.cos(), angles.sin(), None, heads)
    yield "rope", 2 * size(heads.q, heads.k, angles), rope

    gate_up = random(tokens, 2 * MLP)
    gate, up = gate_up.chunk(2, dim=1)
    hidden = random(tokens, MLP)
    yield "swiglu", size(gate_up, hidden), call("glu", "forward", gate, up, hidden)
    yield "swiglu backward", size(gate_up, gate_up, hidden), call("glu", "backward", gate, up, hidden)
    yield "the same + activation", 2 * size(gate_up, hidden), call("glu", "backward", gate, up, hidden, remake=True)

    logits = random(tokens // 4, VOCAB)
    targets = torch.randint(VOCAB, (len(logits),), device="cuda")
    yield "cross-entropy", 2 * size(logits), call("loss", "logprobs", logits, targets, ones[: len(logits)])


def weight_cases(tokens, random, has_fp8):
    matrix = random(MLP, HIDDEN)
    nf4 = to_nf4(matrix)
    int8 = to_int8(matrix)
    yield "nf4 decode", size(matrix, *nf4), call("quant", "decode", nf4, matrix)
    yield "int8 decode", size(matrix, *int8), call("quant", "decode", int8, matrix)
    if not has_fp8:
        return
    x = random(tokens, HIDDEN)
    gate_up = random(tokens, 2 * MLP)
    values = to_fp8(matrix).values
    terms = Terms(random(tokens, 2 * RANK), random(2 * MLP, 2 * RANK).T)
    row_peaks = torch.ones(tokens, device="cuda")
    column_peaks = torch.ones(2 * MLP, device="cuda")
    yield "fp8 rounding, 4096", 1.5 * size(x), call("fp8", "round_rows", x)
    yield "fp8 rounding, 28672", 1.5 * size(gate_up), call("fp8", "round_rows", gate_up, column_peaks)
    yield "fp8 transpose", 2 * size(values), call("fp8", "transpose", values)
    yield "fp8 rescale + lora", 2 * size(gate_up), call("fp8", "rescale", gate_up, row_peaks, column_peaks, terms)


def glu_lora_cases(tokens, random, dropout):
    gate_up = random(tokens, 2 * MLP)
    hidden = random(tokens, MLP)
    for suffix, its_dropout in (("", None), (", dropout", dropout)):
        xa = random(tokens, 2 * RANK)
        b = random(2 * MLP, RANK, dtype=torch.float32)
        adapters = GateUp(xa, b, xa.clone(), b.clone())
        down = Down(random(tokens, RANK), random(RANK, MLP, dtype=torch.float32), its_dropout)
        forward = call("glu_lora", "forward", gate_up, hidden, random(RANK, MLP), down.d_xa, 1.0, its_dropout, False)
        yield f"swiglu + xa{suffix}", size(gate_up, hidden), forward
        backward = call("glu_lora", "backward", gate_up, hidden, adapters, down, 1.0, False)
        yield f"swiglu + 3 grads{suffix}", size(gate_up, gate_up, hidden), backward


def lora_cases(tokens, random, dropout):
    for name, width, adapters in (("qkv", HIDDEN, 3), ("gate and up", HIDDEN, 2), ("o", HIDDEN, 1), ("down", MLP, 1)):
        x = random(tokens, width)
        a = random(adapters * RANK, width)
        da = a.float()
        xa = random(tokens, adapters * RANK)
        for suffix, its_dropout in (("", None), (", dropout", dropout)):
            yield f"lora xa, {name}{suffix}", size(x, a, xa), call("lora", "project", x, a, xa, RANK, 1.0, its_dropout)
            yield f"lora dA, {name}{suffix}", size(x, xa, da, da), call("lora", "a_grad", x, xa, da, RANK, its_dropout)
        yield f"lora dx, {name}, dropout", size(x, x, xa, a), call("lora", "add_dropped", x, xa, a, RANK, dropout)
    for name, bounds in (("qkv", (0, 4096, 5120, 6144)), ("down", (0, HIDDEN)), ("gate and up", (0, MLP, 2 * MLP))):
        spans = [slice(*pair) for pair in pairwise(bounds)]
        dy = random(tokens, bounds[-1])
        xa = random(tokens, len(spans) * RANK)
        b = random(bounds[-1], RANK, dtype=torch.float32)
        output_grads = call("lora", "output_grads", dy, spans, xa, b, xa.clone(), b.clone(), 1.0)
        yield f"lora d_xa + dB, {name}", size(dy, xa, xa, b, b, b), output_grads


def liger_runs(tokens, dtype):
    from liger_kernel.ops import cross_entropy, fused_add_rms_norm, rope, swiglu

    def random(*shape):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    x = random(tokens, HIDDEN)
    y = random(tokens, HIDDEN)
    weight = random(HIDDEN)
    wide = random(3, tokens, MLP)
    normed = fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x.requires_grad_(), y, weight, 1e-5)
    q, k = (random(1, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = (function(random(1, tokens, 64)).repeat(1, 1, 2) for function in (torch.cos, torch.sin))
    logits = random(tokens // 4, VOCAB).requires_grad_()
    targets = torch.randint(VOCAB, (tokens // 4,), device="cuda")
    grads = (random(tokens, HIDDEN), random(tokens, HIDDEN))
    return {
        "norm + residual": lambda: fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x, y, weight, 1e-5),
        "norm backward": lambda: torch.autograd.grad(normed, x, grads, retain_graph=True),
        "rope": lambda: rope.rope_forward(q, k, cos, sin),
        "swiglu": lambda: swiglu.swiglu_forward(wide[0], wide[1]),
        "swiglu backward": lambda: swiglu.swiglu_backward(*wide),
        "cross-entropy": lambda: cross_entropy.LigerCrossEntropyFunction.apply(logits, targets, None),
    }


def longest_kernel(run):
    """The milliseconds of the slowest kernel that `run` launches."""
    for _ in range(20):
        run()
    return max(kernel_times(run, 50).values())


def milliseconds(function):
    return do_bench_cudagraph(function, rep=10, return_mode="median")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens = parser.parse_args().tokens
    gpu = GpuProfile.detect(torch.device("cuda", 0))
    dtype = torch.bfloat16 if gpu.bf16 else torch.float16
    versions = [select_kernels(kind, gpu, dtype) for kind in ("triton", "torch")]
    source, target = torch.rand(2, 1 << 28, device="cuda")
    bandwidth = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    print(f"{gpu.name}, {tokens} tokens, copy bandwidth {bandwidth / 1e6:,.0f} GB/s")
    liger = liger_runs(tokens, dtype) if find_spec("liger_kernel") else {}
    print(
        f"{'us':32}{'kernel':>10}{'of copy':>8}{'whole':>10}{'of copy':>8}{'PyTorch':>10}{'Liger':>10}  kernel / Liger"
    )
    for name, moved, run in cases(tokens, dtype, gpu.fp8):
        whole, reference = (milliseconds(partial(run, kernels)) for kernels in versions)
        ours = []
        theirs = []
        for _ in range(ROUNDS):
            ours.append(longest_kernel(partial(run, versions[0])))
            if name in liger:
                theirs.append(longest_kernel(liger[name]))
        line = "".join(f"{1000 * time:10.1f}{moved / time / bandwidth:8.1%}" for time in (median(ours), whole))
        line += f"{1000 * reference:10.0f}"
        if theirs:
            ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
            line += f"{1000 * median(theirs):10.1f}  {min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name:32}{line}", flush=True)


if __name__ == "__main__":
    main()
