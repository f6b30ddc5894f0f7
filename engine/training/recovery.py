"""Keeping a rank within its memory: applying its plan, and taking a leaner one if memory runs out all the same."""

import gc
import logging
from collections.abc import Callable

import torch

from engine.errors import TrainingError, memory_shortage
from engine.hardware.profile import GIB, free_memory
from engine.model.decoder import Decoder
from engine.parallel.modes.choice import Mode
from engine.planner.leaner import leaner, leaner_together
from engine.planner.search import Plan, RankPlan

log = logging.getLogger(__name__)

Attempt = Callable[[int], None]  # takes the token budget


class Recovery:
    def __init__(self, plan: Plan, mode: Mode, decoder: Decoder) -> None:
        self.plan = plan
        self.mode = mode
        self.decoder = decoder
        self._apply(plan.ranks[mode.ranks.rank])

    def run(self, attempt: Attempt, longest_row: int, begin_again: Callable[[], None]) -> None:
        """Call `attempt` until it fits, if this rank can do so alone. `begin_again` undoes one that has failed."""
        while cause := self._shortage_in(attempt):
            if not self.mode.can_retry:
                raise TrainingError(self._advice(cause, f"{self.mode.name} cannot redo a step"))
            plan = leaner(self.plan.job, self.current, longest_row)
            if plan is None:
                raise TrainingError(self._advice(cause))
            self._release()
            begin_again()
            self._apply(plan)
            # As an error, because only rank 0 shows warnings.
            log.error("Rank %d ran out of memory. It redoes its part with %s.", self.mode.ranks.rank, _described(plan))

    def run_together(self, attempt: Attempt) -> None:
        """The same for ranks that must share one token budget. `attempt` may have no collective."""
        ranks = self.mode.ranks
        while any(causes := ranks.gather(cause := ranks.on_each(lambda: self._shortage_in(attempt)))):
            self._release()
            ranks.wait()
            rooms = ranks.gather(self._room())
            failed = {rank: rooms[rank] for rank, its_cause in enumerate(causes) if its_cause}
            plan = leaner_together(self.plan, failed)
            if plan is None:
                raise TrainingError(ranks.gather(self._advice(cause or ""))[min(failed)])
            self.plan = plan
            self._apply(plan.ranks[ranks.rank])
            for rank in failed:
                log.warning(
                    "Rank %d ran out of memory. All plan again, and it takes %s.", rank, _described(plan.ranks[rank])
                )
        # The stand-ins' memory is cached for one stream, and the real gathers use another.
        self._release()

    def _shortage_in(self, attempt: Attempt) -> str | None:
        """Only once this has returned does the traceback let go of the attempt's tensors."""
        try:
            attempt(self.current.budget)
        except RuntimeError as error:
            if cause := memory_shortage(error):
                return cause
            raise
        return None

    def _release(self) -> None:
        self.decoder.use_graphs(0)
        gc.collect()
        if self.mode.ranks.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _room(self) -> int:
        """All that this rank can have now, with what it holds."""
        device = self.mode.ranks.device
        planned = self.current.placement.gpu.memory
        return (
            min(planned, free_memory(device) + torch.cuda.memory_allocated(device))
            if device.type == "cuda"
            else planned
        )

    def _apply(self, plan: RankPlan) -> None:
        self.current = plan
        self.decoder.set_policies(plan.policies)
        self.decoder.use_graphs(plan.graph_tokens)
        self.decoder.pool.reserve(plan.memory.pinned)

    def _advice(self, cause: str, why: str = "its settings allow no leaner plan") -> str:
        plan = self.current
        job = self.plan.job
        gpu = plan.placement.gpu
        remedies = [
            f"{key}: auto" for key in ("micro_batch_tokens", "recompute") if getattr(job.settings, key) != "auto"
        ]
        if not self.mode.can_retry:
            lower = (plan.memory.peak + gpu.context - plan.memory.activations / 3) / GIB
            remedies.append(f"gpu_memory: {lower:.3g}, for a leaner plan")
        if job.definition.quantize != "nf4":
            remedies.append("quantize: nf4")
        return (
            f"Rank {self.mode.ranks.rank} ({gpu.name}) ran out of memory ({cause}), and {why}. "
            f"Check that nothing else uses the GPU, then set {'; or '.join([*remedies, 'a lower max_length'])}."
        )


def _described(plan: RankPlan) -> str:
    layers = plan.placement.layers
    return (
        f"micro-batches of up to {plan.budget} tokens and {layers - plan.kept} of {layers} layers "
        f"recomputed, {plan.offloaded} of them offloaded"
    )
