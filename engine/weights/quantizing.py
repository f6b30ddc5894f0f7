"""Quantizing a matrix, whole or a few rows at a time."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from engine.kernels.fp8.rounding import FP8, FP8_MAX, SMALLEST_PEAK, Fp8
from engine.kernels.quant import NF4_BLOCK, SCALE_BLOCK, Int8, Nf4, Quantized
from engine.weights.bnb import import_bitsandbytes

_VALUES_AT_A_TIME = 1 << 24  # the chunk size for converting to fp32


def tensors_of(weight: Quantized | Fp8) -> dict[str, Tensor]:
    return {field: tensor for field, tensor in weight._asdict().items() if isinstance(tensor, Tensor)}


def write_in_turn(parts: Iterable[Mapping[str, Tensor]], stored: Mapping[str, Tensor]) -> None:
    """Concatenate the parts' tensors into `stored`, field by field."""
    filled = dict.fromkeys(stored, 0)
    for part in parts:
        for field, values in part.items():
            start = filled[field]
            filled[field] += values.numel()
            stored[field].view(-1)[start : filled[field]].copy_(values.reshape(-1))


def _in_whole_blocks(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same values, flat, and cut only between blocks of NF4."""
    left_over = None
    for part in parts:
        values = part.flatten() if left_over is None else torch.cat([left_over, part.flatten()])
        whole = len(values) // NF4_BLOCK * NF4_BLOCK
        left_over = values[whole:] if whole < len(values) else None
        if whole:
            yield values[:whole]
    if left_over is not None:
        yield left_over


def to_nf4(matrix: Tensor) -> Nf4:
    quantize_4bit = import_bitsandbytes().functional.quantize_4bit
    packed, state = quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, compress_statistics=True, quant_type="nf4")
    return Nf4(packed.flatten(), state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset.view(1))


def parts_to_nf4(parts: Iterable[Tensor], stored: Mapping[str, Tensor]) -> None:
    """Fill `stored` with what `to_nf4` gives for the matrix in which these lie one above the other.

    The scales are quantized last, since their offset is the mean of them all.
    """
    functional = import_bitsandbytes().functional
    scales = stored["scales"].new_empty(len(stored["scales"]), dtype=torch.float32)

    def quantize(values: Tensor) -> dict[str, Tensor]:
        packed, state = functional.quantize_4bit(values, blocksize=NF4_BLOCK, quant_type="nf4")
        return {"packed": packed, "scales": state.absmax}

    write_in_turn(map(quantize, _in_whole_blocks(parts)), {"packed": stored["packed"], "scales": scales})
    offset = scales.mean()
    quantized, state = functional.quantize_blockwise(scales.sub_(offset), blocksize=SCALE_BLOCK)
    code = functional.get_4bit_type("nf4", device=scales.device)
    rest = {"code": code, "scales": quantized, "scale_code": state.code, "scale_scales": state.absmax}
    write_in_turn([rest | {"offset": offset}], stored)


def to_int8(matrix: Tensor) -> Int8:
    """bitsandbytes' own function takes only fp16, which not every weight survives."""
    weight = Int8(matrix.new_empty(matrix.shape, dtype=torch.int8), matrix.new_empty(len(matrix), dtype=torch.float32))
    step = _rows_at_a_time(matrix)
    for rows, values, peaks in zip(
        matrix.split(step), weight.values.split(step), weight.peaks.split(step), strict=True
    ):
        peaks.copy_(rows.abs().amax(1))
        values.copy_((rows * (127 / peaks.clamp(min=1e-30))[:, None]).round_())
    return weight


def to_fp8(matrix: Tensor) -> Fp8:
    """Unlike an activation, a weight is scaled by its rows' exact peaks."""
    chunks = matrix.split(_rows_at_a_time(matrix))
    peaks = [rows.abs().amax(1).float().clamp_(min=SMALLEST_PEAK.value) for rows in chunks]
    values = [(rows * (FP8_MAX.value / own)[:, None]).to(FP8) for rows, own in zip(chunks, peaks, strict=True)]
    return Fp8(torch.cat(values), torch.cat(peaks))


def _rows_at_a_time(matrix: Tensor) -> int:
    return max(_VALUES_AT_A_TIME // matrix.shape[1], 1)
