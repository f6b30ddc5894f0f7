"""Each Triton kernel against its twin. It runs as a child process, because a compiler that fails may abort.

usage: python -m engine.kernels.selftest.compare DEVICE DTYPE MAJOR MINOR NAME...
"""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.errors import first_line
from engine.hardware.data_sheets import CPU_SPEED
from engine.hardware.profile import DTYPES, GpuProfile
from engine.kernels import Kernels, select_kernels
from engine.kernels.dropout import Dropout
from engine.kernels.fp8 import Terms, TorchFp8
from engine.kernels.glu_lora import Down, GateUp
from engine.kernels.quant import Int8, Nf4
from engine.kernels.rope import HeadNorms, angle_dtype

MARK, READY, PASSED = "@selftest", "ready", "passed"
# A 7B model's widths, since a kernel's use of registers and shared memory depends on them.
_TOKENS, _HIDDEN, _VOCAB, _RANK = 3, 4096, 32000, 16
# This is to catch garbage, not to grade rounding.
_TOLERANCE = 0.03

Random = Callable[..., Tensor]


def _norm(kernels: Kernels, random: Random) -> list[Tensor]:
    (x, delta, grad, plain, added), weight = (random(_TOKENS, _HIDDEN) for _ in range(5)), random(_HIDDEN)
    rstd = kernels.norm.forward(x, weight, 1e-5, plain)
    kernels.norm.forward(x, weight, 1e-5, added, delta, copy := torch.empty_like(x))
    gradients = [torch.empty_like(x), torch.empty_like(x)]
    for out, skip in zip(gradients, (None, delta), strict=True):
        kernels.norm.backward(grad, x, weight, rstd, out, skip)
    return [plain, added, copy, *gradients]


def _rope(kernels: Kernels, random: Random) -> list[Tensor]:
    norms, results = HeadNorms(random(128), random(128), 1e-5, random(_TOKENS, 40 * 128)), []
    for half, backward, its_norms in ((48, False, None), (64, True, norms)):
        heads = random(_TOKENS, 40, 128)
        angles = random(_TOKENS, half).to(angle_dtype(heads.dtype))
        (q, k), out = heads.split([32, 8], dim=1), random(_TOKENS, 48 * 128)
        kernels.rope.rotate(q, k, angles.cos(), angles.sin(), out, its_norms, dv=k if backward else None)
        results.append(out)
    return results


def _glu(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up, out, grad = random(_TOKENS, 2 * _HIDDEN), random(_TOKENS, _HIDDEN), random(_TOKENS, _HIDDEN)
    gate, up = gate_up.chunk(2, dim=1)
    kernels.glu.forward(gate, up, out)
    kernels.glu.backward(gate, up, grad, gelu=True, remake=True)
    return [out, gate_up, grad]


def _loss(kernels: Kernels, random: Random) -> list[Tensor]:
    logits, weights = random(_TOKENS, _VOCAB), random(_TOKENS).float()
    targets = torch.arange(_TOKENS, device=logits.device) * 15000
    return [kernels.loss.logprobs(logits, targets), kernels.loss.logprobs(logits, targets, weights, 3.0), logits]


def _softcap(kernels: Kernels, random: Random) -> list[Tensor]:
    scores, grad = random(2, _TOKENS, 2048), random(2, _TOKENS, 2048)
    kernels.softcap.softmax(scores, torch.arange(_TOKENS, dtype=torch.int32, device=grad.device) * 900, 3.0, grad)
    return [scores, grad]


def _quant(kernels: Kernels, random: Random) -> list[Tensor]:
    plain, nested, code = random(4, _HIDDEN), random(4, _HIDDEN), random(16).float()
    packed = (random(2 * _HIDDEN).float() * 1000).int().to(torch.uint8)
    kernels.quant.decode(Nf4(packed, code, random(256).float()), plain)
    kernels.quant.decode(Nf4(packed, code, packed[:256], *(random(size).float() for size in (256, 1, 1))), nested)
    kernels.quant.decode(Int8(packed.view(torch.int8), random(2).float()), bytewise := random(2, _HIDDEN))
    return [plain, nested, bytewise]


def _lora(kernels: Kernels, random: Random) -> list[Tensor]:
    tokens = 128 + _TOKENS  # a whole tile, and part of another
    x, a, b, results = random(tokens, 512), random(3 * _RANK, 512), random(512, _RANK).float(), []
    dropping = Dropout(0.25, torch.arange(tokens, dtype=torch.int32, device=x.device), 1)
    for dropout in (None, dropping):
        s, da = random(tokens, len(a)), torch.zeros_like(a, dtype=torch.float32)
        kernels.lora.project(x, a, s, _RANK, 0.1, dropout)
        kernels.lora.a_grad(x, s, da, _RANK, dropout)
        results += [s, da]
    ds, db, dx = torch.empty_like(s), torch.zeros_like(b), x.clone()
    kernels.lora.output_grads(x, [slice(0, 384), slice(384, 448), slice(448, 512)], s, b, ds, db, 0.1)
    kernels.lora.add_dropped(dx, s, a, _RANK, dropping)
    return [*results, ds, db, dx]


def _glu_lora(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up, out, grad, a = random(_TOKENS, 1024), random(_TOKENS, 512), random(_TOKENS, 512), random(_RANK, 512)
    dropout = Dropout(0.25, torch.arange(_TOKENS, dtype=torch.int32, device=a.device), 1)
    b, s = random(1024, _RANK).float(), random(_TOKENS, _RANK)
    kernels.glu_lora.forward(gate_up, out, a, s, 0.1, dropout, gelu=False)
    before = GateUp(random(_TOKENS, 2 * _RANK), b, random(_TOKENS, 2 * _RANK), torch.zeros_like(b))
    down = Down(random(_TOKENS, _RANK), torch.zeros_like(a, dtype=torch.float32), dropout)
    kernels.glu_lora.backward(gate_up, grad, before, down, 0.1, gelu=False)
    return [out, s, gate_up, before.ds, before.db, down.da]


def _staging(kernels: Kernels, random: Random) -> list[Tensor]:
    a, b, beside = random(2 * _RANK, 512).float(), random(384, _RANK).float(), random(512, 3 * _RANK)
    kernels.staging.stage(a, b, [slice(0, 256), slice(384, 512)], below := random(3 * _RANK, 512), beside, True)
    return [below, beside]


def _fp8(kernels: Kernels, random: Random) -> list[Tensor]:
    weight, x = TorchFp8().round_rows(random(256, 256)), random(_TOKENS, 256)
    terms = Terms(random(_TOKENS, _RANK), random(_RANK, 256), random(_TOKENS, 256))
    return [kernels.fp8.forward(x, weight, terms), kernels.fp8.backward(x, weight, Terms())]


_EXERCISES = {
    "glu_lora": _glu_lora,
    "fp8": _fp8,
    "norm": _norm,
    "rope": _rope,
    "glu": _glu,
    "loss": _loss,
    "quant": _quant,
    "lora": _lora,
    "softcap": _softcap,
    "staging": _staging,
}


def exercise(name: str, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Launch every kernel of one operation, with each of its branches, on inputs that are always the same."""
    generator = torch.Generator().manual_seed(0)
    return _EXERCISES[name](kernels, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))


def _verdict(name: str, gpu: GpuProfile, device: torch.device, dtype: torch.dtype) -> str:
    try:
        ours, twins = (exercise(name, select_kernels(kind, gpu, dtype), device, dtype) for kind in ("triton", "torch"))
        pairs = [(a.float(), b.float()) for a, b in zip(ours, twins, strict=True)]
        return PASSED if all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs) else "its results are wrong"
    except Exception as error:  # compilers raise classes of their own
        return first_line(error)


def main(arguments: Sequence[str]) -> None:
    device, dtype, names = torch.device(arguments[0]), DTYPES[arguments[1]], arguments[4:]
    gpu = GpuProfile.of_gpu("", 0, (int(arguments[2]), int(arguments[3])), CPU_SPEED)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    print(MARK, READY, flush=True)
    for name in names:
        verdict = _verdict(name, gpu, device, dtype)
        print(MARK, verdict, flush=True)
        if verdict != PASSED:
            return  # it may have left CUDA unusable, and the next kernel would get the blame


if __name__ == "__main__":
    main(sys.argv[1:])
