"""Keeping a rank within its memory: applying its plan, and taking a leaner one if memory runs out all the same."""

import functools
import gc
import logging
from collections.abc import Callable

import torch

from engine.errors import TrainingError, memory_shortage
from engine.hardware.profile import GIB, free_memory
from engine.layers.batch import Policy
from engine.layers.cost import BatchShape
from engine.model.decoder import Decoder
from engine.parallel.modes.mode import Mode
from engine.planner.description import describe_recompute
from engine.planner.leaner import leaner, leaner_together
from engine.planner.rank_plan import RankPlan, fits_graphs, policies_for
from engine.planner.search import Plan

log = logging.getLogger(__name__)

Attempt = Callable[[RankPlan], None]


class Recovery:
    def __init__(self, plan: Plan, mode: Mode, decoder: Decoder) -> None:
        self.plan = plan
        self.mode = mode
        self.decoder = decoder
        self.ranks = mode.ranks
        self.current = plan.ranks[self.ranks.rank]
        self._apply(self.current)

    def policies_for(self, shape: BatchShape) -> list[Policy]:
        context = self.mode.context
        first = self.ranks.rank - context.index
        sharing = self.plan.ranks[first : first + context.size] if context.size > 1 else ()
        return policies_for(self.plan.job, self.current, shape, sharing)

    def run(self, attempt: Attempt, longest_row: int, start_over: Callable[[], None]) -> None:
        """Call `attempt` until it fits, if this rank can do so alone. `start_over` undoes one that has failed."""
        while cause := self._shortage_in(attempt):
            if not self.mode.can_retry:
                raise self._cannot_redo(cause)
            plan = leaner(self.plan.job, self.current, longest_row)
            if plan is None:
                raise TrainingError(self._advice(cause))
            self._release()
            start_over()
            self._apply(plan)
            # As an error, because only rank 0 shows warnings.
            log.error("Rank %d ran out of memory. It redoes its part with %s.", self.ranks.rank, _described(plan))

    def run_once(self, attempt: Attempt) -> None:
        """For the end of a pipeline's passes, which cannot be redone."""
        if cause := self._shortage_in(attempt):
            raise self._cannot_redo(cause)

    def run_together(self, attempt: Attempt) -> None:
        """The same for ranks that must share one token budget. `attempt` may have no collective."""
        ranks = self.ranks
        while True:
            own_cause = ranks.on_each(lambda: self._shortage_in(attempt))
            failed = [rank for rank, cause in enumerate(ranks.gather(own_cause)) if cause]
            # Also after a success: the stand-in weights' memory is cached for one stream, and real gathers use another.
            self._release()
            if not failed:
                return
            ranks.wait()
            rooms = ranks.gather(self._room())
            plan = leaner_together(self.plan, {rank: rooms[rank] for rank in failed})
            if plan is None:
                raise TrainingError(ranks.gather(self._advice(own_cause or ""))[failed[0]])
            self.plan = plan
            self._apply(plan.ranks[ranks.rank])
            for rank in failed:
                described = _described(plan.ranks[rank])
                log.warning(
                    "Rank %d ran out of memory. All ranks switch to a plan that needs less; this rank now uses %s.",
                    rank,
                    described,
                )

    def start_anew(self) -> None:
        """Free what earlier passes have left, such as CUDA graphs, which keep their adapters alive."""
        self._release()
        self._apply(self.current)

    def _cannot_redo(self, cause: str) -> TrainingError:
        layout = "context_parallel" if self.mode.allows_retry else self.mode.name
        return TrainingError(self._advice(cause, f"{layout} cannot redo a step"))

    def _shortage_in(self, attempt: Attempt) -> str | None:
        """Only once this has returned does the traceback let go of the attempt's tensors."""
        try:
            attempt(self.current)
        except RuntimeError as error:
            if cause := memory_shortage(error):
                return cause
            raise
        return None

    def _release(self) -> None:
        self.decoder.use_graphs(0)
        self.decoder.drop_held_weights()
        gc.collect()
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _room(self) -> int:
        """All that this rank can have now, with what it holds."""
        device = self.ranks.device
        planned = self.current.placement.gpu.memory
        if device.type != "cuda":
            return planned
        return min(planned, free_memory(device) + torch.cuda.memory_allocated(device))

    def _apply(self, plan: RankPlan) -> None:
        self.current = plan
        self.decoder.use_graphs(plan.graph_tokens, functools.partial(fits_graphs, self.plan.job, plan))
        self.decoder.pool.reserve(plan.memory.pinned)

    def _advice(self, cause: str, why: str = "its settings allow no plan that needs less") -> str:
        job = self.plan.job
        memory = self.current.memory
        gpu = self.current.placement.gpu
        keys = [key for key in ("micro_batch_tokens", "recompute") if getattr(job.settings, key) != "auto"]
        remedies = [f"{key}: auto" for key in keys]
        if not self.mode.can_retry or self.current.placement.streamed:
            lower = (memory.peak + gpu.context - memory.activations / 3) / GIB
            remedies.append(f"gpu_memory: {lower:.3g}, for a plan that needs less")
        if job.definition.quantize != "nf4" and not job.definition.already_quantized:
            remedies.append("quantize: nf4")
        remedies.append("a lower max_new_tokens" if job.sampling else "a lower max_length")
        return (
            f"Rank {self.ranks.rank} ({gpu.name}) ran out of memory ({cause}), and {why}. "
            f"Check that nothing else uses the GPU, then set {'; or '.join(remedies)}."
        )


def _described(plan: RankPlan) -> str:
    recomputed = describe_recompute(plan.largest, len(plan.placement.layers))
    return f"micro-batches of up to {plan.budget} tokens and {recomputed}"
