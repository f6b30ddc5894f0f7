"""What the objectives share whose loss is a mean over pairs of a chosen and a rejected answer."""

from collections.abc import Iterator, Sequence

from engine.data.example import Example
from engine.data.packing import Group, rows_of
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.spec import DecoderSpec
from engine.objectives.interface import TrainedModel, eval_batches
from engine.objectives.preference import PreferenceObjective, Terms
from engine.planner import data_workloads
from engine.planner.workload import Workload


class PairObjective(PreferenceObjective):
    needs_pairs = True

    def check_rows(self, splits: Sequence[Rows]) -> None:
        pair = _first_example([rows[rows.is_pair] for rows in splits])
        single = _first_example([rows[~rows.is_pair] for rows in splits])
        if single is not None:
            why = f"objective is {self.name}" if pair is None else f"{pair.place} is a preference pair"
            raise InputError(
                f"{single.place}: it has no chosen and rejected, but {why}. Give pairs only, or set objective: sft."
            )

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        return data_workloads.of_pairs(train, held_out, self.settings.global_batch_size, spec)

    def held_out_terms(self, model: TrainedModel, held_out: Sequence[Group]) -> Iterator[Terms]:
        for batch in eval_batches(held_out):
            yield from map(self.terms, model.logprobs(batch), batch)


def _first_example(splits: list[Rows]) -> Example | None:
    for rows in splits:
        for group in rows[:1]:
            return rows_of(group)[0]
    return None
