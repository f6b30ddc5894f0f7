"""A frozen base on the GPUs, and the passes through it. Any number of adapters take turns on it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from engine.data.packing import Group, tokens_in
from engine.model.decoder import Decoder
from engine.model.micro_batch import FetchGroup, Task, to_device
from engine.parallel.modes.mode import Mode, Queued
from engine.planner.rank_plan import RankPlan
from engine.planner.search import Plan
from engine.training.micro_batches import fetch_groups
from engine.training.recovery import Recovery


@dataclass(eq=False)
class Work:
    """One adapter's batch, on its way through the base."""

    task: Task
    groups: Sequence[Group]
    may_share: bool  # whether its rows may share prefixes
    start_over: Callable[[], None]  # undoes an attempt that has run out of memory
    last_call: int = 0  # the number of the call of the mode that took its last micro-batch


class LoadedBase:
    """Every rank makes the same calls."""

    def __init__(self, plan: Plan, mode: Mode, decoder: Decoder, fingerprint: str) -> None:
        self.mode = mode
        self.decoder = decoder
        self.recovery = Recovery(plan, mode, decoder)
        self.fingerprint = fingerprint  # of its weights
        self._calls = 0

    def start(self, batches: Sequence[Work]) -> None:
        """Forward, and backward too if gradients are enabled. In a pipeline, the end of that is left to `finish`."""

        def attempt(plan: RankPlan) -> None:
            by_adapters = {work.task.adapters: work for work in batches}
            to_split = [(work.task, work.groups, work.may_share) for work in batches]
            for group in fetch_groups(to_split, self.mode, self.recovery.plan, plan):
                self.mode.run(self.decoder, self.queued(group))
                self._calls += 1
                for task, _ in group:
                    by_adapters[task.adapters].last_call = self._calls

        def start_over() -> None:
            for work in batches:
                work.start_over()

        longest = max((tokens_in(group) for work in batches for group in work.groups), default=1)
        with torch.autocast(self.decoder.device.type, enabled=False):
            self.recovery.run(attempt, longest, start_over)

    def finish(self, work: Work) -> None:
        """Batches that were started after it may stay under way."""
        self.recovery.run_once(lambda _: self.mode.flush(leaving=self._calls - work.last_call))

    def run(self, work: Work) -> None:
        """For a pass whose result is needed at once."""
        self.start([work])
        self.finish(work)

    def queued(self, group: FetchGroup, trades: bool = True) -> Queued:
        """Without `trades`, ranks that share rows send each other nothing."""
        context = self.mode.context if trades else replace(self.mode.context, group=None)
        return functools.partial(to_device, group, self.decoder, self.recovery.policies_for, context)
