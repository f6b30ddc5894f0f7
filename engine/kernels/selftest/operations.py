"""Runs each operation on small inputs, so that every one of its kernels is launched with each of its branches."""

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.dropout import Dropout
from engine.kernels.glu_lora import Down, GateUp
from engine.kernels.quant import BlockFp8, Int8, Mxfp4, Nf4
from engine.kernels.selftest import attention, deltanet, experts, fp8, sampling
from engine.kernels.selftest.inputs import HIDDEN, RANK, TOKENS, VOCAB, Random


def _norm(kernels: Kernels, random: Random) -> list[Tensor]:
    x, delta, grad, out, out_of_sum = (random(TOKENS, HIDDEN) for _ in range(5))
    weight = random(HIDDEN)
    copy, dx, dx_with_skip = (torch.empty_like(x) for _ in range(3))
    rstd = kernels.norm.forward(x, weight, 1e-5, out)
    kernels.norm.forward(x, weight, 1e-5, out_of_sum, delta, copy)
    kernels.norm.backward(grad, x, weight, rstd, dx)
    kernels.norm.backward(grad, x, weight, rstd, dx_with_skip, skip=delta)
    added = torch.empty_like(x)
    dx_with_factor = torch.empty_like(x)
    factor = random(1).float()
    kernels.norm.add_normalized(x, weight, 1.0, delta, added, factor, y_scales=random(TOKENS).float())
    kernels.norm.backward(grad, x, weight, rstd, dx_with_factor, factor=factor)
    return [out, out_of_sum, copy, dx, dx_with_skip, added, dx_with_factor, grad]


def _glu(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up = random(TOKENS, 2 * HIDDEN)
    out = random(TOKENS, HIDDEN)
    grad = random(TOKENS, HIDDEN)
    gate, up = gate_up.chunk(2, dim=1)
    kernels.glu.forward(gate, up, out)
    gate_up *= 4  # so that the scales are not 1
    scaled = torch.empty_like(out)
    scales = kernels.glu.scales(gate, up, gelu=True)
    kernels.glu.forward(gate, up, scaled, gelu=True, scales=scales)
    kernels.glu.backward(gate, up, grad, gelu=True, remake=True, scales=scales)
    return [out, scaled, gate_up, grad]


def _loss(kernels: Kernels, random: Random) -> list[Tensor]:
    logits = random(TOKENS, VOCAB)
    weights = random(TOKENS).float()
    targets = torch.arange(TOKENS, device=logits.device) * 15000
    plain = kernels.loss.logprobs(logits, targets)
    return [plain, kernels.loss.logprobs(logits, targets, weights, cap=3.0, temperature=0.7), logits]


def _quant(kernels: Kernels, random: Random) -> list[Tensor]:
    from_nf4 = random(4, HIDDEN)
    from_double_quantized = random(4, HIDDEN)
    code = random(16).float()
    packed = (random(2 * HIDDEN).float() * 1000).int().to(torch.uint8)
    kernels.quant.decode(Nf4(packed, code, random(256).float()), from_nf4)
    scale_code, scale_scales, offset = (random(size).float() for size in (256, 1, 1))
    kernels.quant.decode(Nf4(packed, code, packed[:256], scale_code, scale_scales, offset), from_double_quantized)
    int8 = Int8(packed.view(torch.int8), random(2).float())
    from_int8 = random(2, HIDDEN)
    kernels.quant.decode(int8, from_int8)
    from_fp8 = random(1, HIDDEN)
    without_nan = packed & 0xFE
    kernels.quant.decode(BlockFp8(without_nan, random(1, 32).float(), (128, 128)), from_fp8, first_row=1)
    from_mxfp4 = random(3, HIDDEN)
    kernels.quant.decode(Mxfp4(packed, packed[:512] % 8 + 120), from_mxfp4, first_row=1)
    return [from_nf4, from_double_quantized, from_int8, from_fp8, from_mxfp4]


def _lora(kernels: Kernels, random: Random) -> list[Tensor]:
    tokens = 128 + TOKENS  # a whole tile, and part of another
    x = random(tokens, 512)
    a = random(3 * RANK, 512)
    b = random(512, RANK).float()
    with_dropout = Dropout(0.25, torch.arange(tokens, dtype=torch.int32, device=x.device), 1)
    results = []
    for dropout in (None, with_dropout):
        xa = random(tokens, len(a))
        da = torch.zeros_like(a, dtype=torch.float32)
        kernels.lora.project(x, a, xa, RANK, 0.1, dropout)
        kernels.lora.a_grad(x, xa, da, RANK, dropout)
        results += [xa, da]
    d_xa = torch.empty_like(xa)
    db = torch.zeros_like(b)
    dx = x.clone()
    kernels.lora.output_grads(x, [slice(0, 384), slice(384, 448), slice(448, 512)], xa, b, d_xa, db, 0.1)
    kernels.lora.add_dropped(dx, xa, a, RANK, with_dropout)
    return [*results, d_xa, db, dx]


def _glu_lora(kernels: Kernels, random: Random) -> list[Tensor]:
    gate_up = random(TOKENS, 1024)
    out = random(TOKENS, 512)
    grad = random(TOKENS, 512)
    a = random(RANK, 512)
    b = random(1024, RANK).float()
    xa = random(TOKENS, RANK)
    dropout = Dropout(0.25, torch.arange(TOKENS, dtype=torch.int32, device=a.device), 1)
    kernels.glu_lora.forward(gate_up, out, a, xa, 0.1, dropout, gelu=False)
    adapters = GateUp(random(TOKENS, 2 * RANK), b, random(TOKENS, 2 * RANK), torch.zeros_like(b))
    down = Down(random(TOKENS, RANK), torch.zeros_like(a, dtype=torch.float32), dropout)
    kernels.glu_lora.backward(gate_up, grad, adapters, down, 0.1, gelu=False)
    return [out, xa, gate_up, adapters.d_xa, adapters.db, down.da]


def _staging(kernels: Kernels, random: Random) -> list[Tensor]:
    a = random(2 * RANK, 512).float()
    b = random(384, RANK).float()
    b_out = random(512, 3 * RANK)
    a_out = random(3 * RANK, 512)
    kernels.staging.stage(a, b, [slice(0, 256), slice(384, 512)], a_out, b_out, with_b=True)
    return [a_out, b_out]


_OPERATIONS = {
    "glu_lora": _glu_lora,
    "fp8": fp8.fp8,
    "norm": _norm,
    "glu": _glu,
    "loss": _loss,
    "quant": _quant,
    "lora": _lora,
    "staging": _staging,
    **attention.OPERATIONS,
    **deltanet.OPERATIONS,
    **experts.OPERATIONS,
    **sampling.OPERATIONS,
}


def exercise(name: str, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The results of one operation, on inputs that are always the same."""
    generator = torch.Generator().manual_seed(0)
    return _OPERATIONS[name](kernels, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))
