"""The token budget of a micro-batch, and which layers recompute, from an estimate of the activations' size."""

from dataclasses import dataclass

from engine.hardware.profile import CardProfile
from engine.model.block import Policy
from engine.model.decoder import Decoder
from engine.model.head import LOGIT_CHUNK_BYTES
from engine.model.spec import ModelSpec
from engine.parallel.modes import Mode

# Products gain no more speed above the first figure, and lose it quickly below the second.
_FULL_SPEED_TOKENS, _FEWEST_TOKENS = 8192, 1024
# Left for the allocator's fragments and the libraries' workspaces.
_USABLE = 0.9


@dataclass(frozen=True)
class Room:
    """What one rank has for activations."""

    spec: ModelSpec
    layers: int
    in_flight: int
    link_buffers: int
    itemsize: int
    free: int  # bytes left beside the weights, the adapters and the optimizer

    @classmethod
    def left_by(cls, decoder: Decoder, mode: Mode, card: CardProfile) -> "Room":
        spec, itemsize, sizes = decoder.spec, decoder.dtype.itemsize, [unit.layout.bytes for unit in decoder.units()]
        # One unit in use, and the next one twice while it is gathered.
        gathered = 3 * max(sizes) if mode.shards > 1 else 0
        decoded = spec.layer_size * itemsize if decoder.plan.nf4 else 0
        # In fp32: a gradient, and the values with Adam's two moments. Rows also have two copies in 16 bits.
        trained = 16 * len(decoder.adapters.flat) + 8 * len(decoder.row_values)
        trained += 12 * len(mode.row_share.part(decoder.row_gradient))
        memory = card.memory if card.capability else card.memory // mode.ranks.node_size
        free = memory - sum(sizes) // mode.shards - gathered - decoded - trained
        return cls(spec, len(decoder.blocks), mode.in_flight, mode.link_buffers, itemsize, free)

    def fits(self, tokens: int, recomputed: int) -> bool:
        spec = self.spec
        kept = sum(joined.rows + joined.inputs for joined in spec.products.values()) + spec.hidden - spec.intermediate
        held = (self.layers - recomputed) * kept + recomputed * spec.hidden
        # One layer's backward: its activations, their gradients, and attention's workspace.
        working = kept + 2 * spec.intermediate + (8 + self.link_buffers) * spec.hidden
        needed = tokens * self.itemsize * (self.in_flight * held + working) + 2 * LOGIT_CHUNK_BYTES
        return needed <= _USABLE * self.free

    def token_budget(self, longest_row: int, recompute: str | int, sharded: bool) -> int:
        """Smaller micro-batches cost less time than recomputing does, unless each one gathers the whole model."""
        recomputed = self._count(recompute)
        if recomputed is None:
            recomputed = self.layers if sharded else 0
        tokens, fewest = max(_FULL_SPEED_TOKENS, longest_row), max(_FEWEST_TOKENS, longest_row)
        while tokens > fewest and not self.fits(tokens, recomputed):
            tokens = max(tokens - _FEWEST_TOKENS, fewest)
        return tokens

    def policies(self, tokens: int, recompute: str | int) -> list[Policy]:
        """The first layers recompute: by the time backward reaches them, the others' activations are gone."""
        count = self._count(recompute)
        if count is None:
            count = next((count for count in range(self.layers) if self.fits(tokens, count)), self.layers)
        lean: Policy = "offload" if recompute == "offload" else "recompute"
        return [lean if layer < count else "keep" for layer in range(self.layers)]

    def _count(self, recompute: str | int) -> int | None:
        if isinstance(recompute, int):
            return min(recompute, self.layers)
        return {"auto": None, "none": 0, "all": self.layers, "offload": self.layers}[recompute]
