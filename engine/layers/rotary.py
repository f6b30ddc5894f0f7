"""RoPE's cosines and sines, from the model's own rotary module in transformers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.rope import angle_dtype

# The type of RoPE in a model that has just one. A model with several names them after its layer types.
ONLY_ROPE = "only"


class Angles(NamedTuple):
    """Each is `[tokens, rotated / 2]`."""

    cos: Tensor
    sin: Tensor


def longest_with_fixed_angles(config: Any) -> int | None:
    """Beyond this length, a row's angles depend on its length."""
    return _first_limit(config, ("dynamic", "longrope"))


def longest_with_short_angles(config: Any) -> int | None:
    """A row that outgrows this length gets other angles at all its positions, once, which outdates a cache."""
    return _first_limit(config, ("longrope",))


def _first_limit(config: Any, rope_types: Sequence[str]) -> int | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]
    limits = [
        min(config.max_position_embeddings, rope.get("original_max_position_embeddings") or 1 << 62)
        for rope in ropes
        if rope.get("rope_type") in rope_types
    ]
    return min(limits, default=None)


def angle_bytes(head_dim: int, tokens: int, longest_row: int) -> int:
    """Of one type of RoPE, in fp32 at most: the micro-batch's angles, and those that they are looked up in."""
    return 4 * head_dim * (tokens + longest_row)


class Rotary:
    def __init__(self, module: Any, rope_types: Iterable[str], device: torch.device, dtype: torch.dtype) -> None:
        self._module = module.to(device)
        self._rope_types = list(dict.fromkeys(rope_types))
        self._dtype = angle_dtype(dtype)
        self._longest_fixed = longest_with_fixed_angles(module.config)
        self._cached: dict[str, Angles] = {}
        self._cached_length = 0

    def angles(self, positions: Tensor, lengths: Sequence[int]) -> dict[str, Angles]:
        longest = max(lengths)
        if self._longest_fixed and longest > self._longest_fixed:
            return self._compute([(self._module_for(row), row) for row in positions.split(list(lengths))])
        # The GPU idles while a step starts, and looking the angles up takes a tenth of the module's calls into torch.
        if longest > self._cached_length:
            self._cached = self._compute([(self._module, torch.arange(longest, device=positions.device))])
            self._cached_length = longest
        return {rope: Angles(cos[positions], sin[positions]) for rope, (cos, sin) in self._cached.items()}

    def for_new_tokens(self, longest: int, device: torch.device) -> dict[str, Angles]:
        """By position, for rows that grow a token at a time, and are all on one side of `longest_with_short_angles`."""
        positions = torch.arange(longest, device=device)
        fixed = self._longest_fixed
        if fixed is None or longest <= fixed or longest_with_short_angles(self._module.config):
            return self.angles(positions, [longest])
        # Dynamic RoPE: as in transformers, each token has the angles of the row that it ended.
        growing = self._module_for(positions)
        return self._compute([(self._module, positions[:fixed]), *((growing, one) for one in positions[fixed:, None])])

    def _module_for(self, row: Tensor) -> Any:
        if self._longest_fixed is None or len(row) <= self._longest_fixed:
            return self._module
        # The module remembers the longest row that it has seen, so each long row gets a new one.
        return type(self._module)(self._module.config).to(row.device)

    def _compute(self, rows: Sequence[tuple[Any, Tensor]]) -> dict[str, Angles]:
        """Of the positions in `rows`, each with the module to ask."""
        # M-RoPE has positions along several axes, for images. Text's are the same on all, so one is broadcast.
        leading = (1, 1) if hasattr(self._module, "mrope_section") else (1,)
        angles = {}
        for rope in self._rope_types:
            layer_type = () if rope == ONLY_ROPE else (rope,)
            by_row = [module(row.float(), row.view(*leading, -1), *layer_type) for module, row in rows]
            cosines, sines = zip(*by_row, strict=True)
            pairs = len(self._module.get_buffer("inv_freq" if rope == ONLY_ROPE else f"{rope}_inv_freq"))
            angles[rope] = Angles(self._joined(cosines, pairs), self._joined(sines, pairs))
        return angles

    def _joined(self, by_row: Sequence[Tensor], pairs: int) -> Tensor:
        """Most of transformers' modules give each angle twice, once for each half of a head."""
        return torch.cat([values[0, :, :pairs] for values in by_row]).to(self._dtype)
