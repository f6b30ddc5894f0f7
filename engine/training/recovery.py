"""Keeping a rank within its memory: applying its plan, and taking a leaner one if memory runs out all the same."""

import gc
import logging
from collections.abc import Callable

import torch

from engine.errors import TrainingError, memory_shortage
from engine.hardware.profile import GIB
from engine.model.decoder import Decoder
from engine.parallel.modes import Mode
from engine.planner.search import Plan, RankPlan, leaner

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, plan: Plan, mode: Mode, decoder: Decoder) -> None:
        self.job, self.mode, self.decoder = plan.job, mode, decoder
        self._apply(plan.ranks[mode.ranks.rank])

    def run(self, attempt: Callable[[int], None], longest_row: int, begin_again: Callable[[], None]) -> None:
        """Call `attempt` with the token budget until it fits. `begin_again` undoes one that has failed."""
        while True:
            try:
                return attempt(self.current.budget)
            except RuntimeError as error:
                if (cause := memory_shortage(error)) is None:
                    raise
            # Only out here has the traceback let go of the attempt's tensors.
            plan = leaner(self.job, self.current, longest_row) if self.mode.can_retry else None
            if plan is None:
                raise TrainingError(self._advice(cause))
            self.decoder.use_graphs(0)
            gc.collect()
            if self.mode.ranks.device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            begin_again()
            self._apply(plan)
            # As an error, because only rank 0 shows warnings.
            log.error(
                "Rank %d ran out of memory. It redoes its part with micro-batches of up to %d tokens and %d of %d "
                "layers recomputed, %d of them offloaded.",
                self.mode.ranks.rank, plan.budget, plan.seat.layers - plan.kept, plan.seat.layers, plan.offloaded,
            )  # fmt: skip

    def _apply(self, plan: RankPlan) -> None:
        self.current = plan
        self.decoder.set_policies(plan.policies)
        self.decoder.use_graphs(plan.graph_tokens)
        self.decoder.pool.reserve(plan.memory.pinned)

    def _advice(self, cause: str) -> str:
        plan, settings, card = self.current, self.job.settings, self.current.seat.card
        remedies = [f"{key}: auto" for key in ("micro_batch_tokens", "recompute") if getattr(settings, key) != "auto"]
        if not self.mode.can_retry:
            lower = (plan.memory.peak + card.context - plan.memory.activations / 3) / GIB
            remedies.append(f"gpu_memory: {lower:.3g}, for a leaner plan")
        remedies += ["quantize: nf4"] * (self.job.blueprint.quantize != "nf4") + ["a lower max_length"]
        why = "its settings allow no leaner plan" if self.mode.can_retry else f"{self.mode.name} cannot redo a step"
        return (
            f"Rank {self.mode.ranks.rank} ({card.name}) ran out of memory ({cause}), and {why}. "
            f"Check that nothing else uses the card, then set {'; or '.join(remedies)}."
        )
