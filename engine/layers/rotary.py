"""RoPE's tables, from the family's own module in transformers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.kernels.rope import angle_dtype

Angles = tuple[Tensor, Tensor]  # cos and sin, `[tokens, rotated / 2]`


def longest_with_fixed_angles(config: Any) -> int | None:
    """Beyond this length, a row's angles depend on its length."""
    ropes = [rope for rope in config.rope_parameters.values() if isinstance(rope, dict)] or [config.rope_parameters]
    limits = [
        min(config.max_position_embeddings, rope.get("original_max_position_embeddings") or 1 << 62)
        for rope in ropes
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


class Rotary:
    def __init__(self, module: Any, kinds: Iterable[str | None], device: torch.device, dtype: torch.dtype) -> None:
        self.module, self.kinds = module.to(device), list(dict.fromkeys(kinds))
        self.fixed = longest_with_fixed_angles(module.config)
        self.tables: dict[str | None, Angles] = {}
        self.length, self.dtype = 0, angle_dtype(dtype)

    def angles(self, positions: Tensor, lengths: Sequence[int]) -> dict[str | None, Angles]:
        if self.fixed and max(lengths) > self.fixed:
            # The module remembers the longest row that it has seen, so each long row gets a new one.
            return self._compute(
                (self.module if len(row) <= self.fixed else type(self.module)(self.module.config).to(row.device), row)
                for row in positions.split(list(lengths))
            )
        # The GPU idles while a step starts, and looking up takes a tenth of the module's calls.
        if max(lengths) > self.length:
            self.tables = self._compute([(self.module, torch.arange(max(lengths), device=positions.device))])
            self.length = max(lengths)
        return {kind: (cos[positions], sin[positions]) for kind, (cos, sin) in self.tables.items()}

    def _compute(self, calls: Iterable[tuple[Any, Tensor]]) -> dict[str | None, Angles]:
        calls, found = list(calls), {}
        for kind in self.kinds:
            tables = [module(row.float(), row[None], *[kind] * bool(kind)) for module, row in calls]
            cos, sin = (
                torch.cat([table[0].chunk(2, dim=1)[0] for table in part]) for part in zip(*tables, strict=True)
            )
            found[kind] = cos.to(self.dtype), sin.to(self.dtype)
        return found
