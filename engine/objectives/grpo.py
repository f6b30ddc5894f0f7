"""Group relative policy optimization: sample answers to each prompt, and make those with a higher reward likelier."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from transformers import TrainerState

from engine.config.schema import RunSettings
from engine.data.packing import Group
from engine.data.prompts import Question
from engine.data.questions import stored_question
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.model.spec import DecoderSpec
from engine.objectives.advantages import group_advantages, has_signal
from engine.objectives.grading import Grader, Grades, short_names
from engine.objectives.grpo_loss import GrpoLoss
from engine.objectives.interface import AsBeforeTraining, BatchLoss, Objective, TrainedModel
from engine.objectives.rewards import EXACT_MATCH
from engine.objectives.samples import Sample, Samples
from engine.parallel.ranks import Ranks
from engine.planner import data_workloads
from engine.planner.sampling import SamplingLoad
from engine.planner.workload import Workload
from engine.sampling.requests import Completion

log = logging.getLogger(__name__)


class Grpo(Objective):
    name = "grpo"
    title = "GRPO"
    keys = (
        "reward",
        "reward_weights",
        "num_generations",
        "max_new_tokens",
        "temperature",
        "top_p",
        "grpo_loss",
        "grpo_beta",
        "grpo_epsilon",
        "grpo_epsilon_high",
        "importance_sampling_level",
        "scale_rewards",
        "mask_truncated_completions",
        "num_iterations",
    )
    learning_rate = 2e-5

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        if settings.train_on_inputs:
            raise InputError("train_on_inputs: GRPO trains only on the answers that it samples. Leave it out.")
        if settings.max_new_tokens >= settings.max_length:
            raise InputError(
                f"max_new_tokens: answers of {settings.max_new_tokens:,} tokens leave no room for a prompt within "
                f"max_length {settings.max_length:,}. Raise max_length, or lower max_new_tokens."
            )
        self._grader: Grader | None = None  # only rank 0 has one
        self._has_balancing_loss = False
        self._samples: Samples | None = None
        self._loss: GrpoLoss | None = None
        self._is_grading = False
        self._has_warned = False

    @property
    def needs_start(self) -> bool:
        return self.settings.grpo_beta > 0

    def own_settings(self) -> dict[str, Any]:
        """A reward's file may move, and may be corrected after it has ended the run."""
        return super().own_settings() | {"reward": short_names(self.settings.reward)}

    def plots(self) -> dict[str, tuple[str, str]]:
        plots = {"reward": ("reward", "Reward")}
        names = short_names(self.settings.reward)
        if len(names) > 1:
            plots |= {f"reward_{name}": (f"rewards/{name}/mean", f"Reward: {name}") for name in names}
        return plots | {
            "spread": ("reward_std", "Standard deviation of the reward"),
            "no_signal": ("no_signal_share", "Share of prompts whose answers all have one reward"),
            "answer_tokens": ("answer_tokens", "Tokens per answer"),
            "cut_off": ("cut_off_share", "Share of answers that are cut off"),
            "kl": ("kl", "KL divergence from the starting model"),
            "clipped": ("clipped_share", "Share of tokens that are clipped"),
            "loss": ("loss", "Loss"),
        }

    def check_rows(self, splits: Sequence[Rows]) -> None:
        if EXACT_MATCH not in self.settings.reward:
            return
        for rows in filter(None, splits):
            places = [question.place for question in map(_question, rows) if not question.expected_ids]
            if len(places) == len(rows):
                raise InputError(
                    f"{places[0]}: no row has an answer for {EXACT_MATCH} to compare with. Name its column with "
                    "--columns output=YOURS, or --answer_format '{YOURS}'."
                )
            if places:
                log.warning(
                    "%s gives no reward for %d of %d rows, whose answer is missing or is not text (first %s).",
                    EXACT_MATCH,
                    len(places),
                    len(rows),
                    places[0],
                )

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        return self._workload(train.of_rows("length").tolist(), spec)

    def sampling_load(self, train: Rows, held_out: Rows) -> SamplingLoad:
        load = self._sampling_load(train.of_rows("length").tolist())
        return load._replace(longest_prompt=int(held_out.of_examples("length").max(initial=load.longest_prompt)))

    def assumed_work(self, max_length: int, batch_size: int, spec: DecoderSpec) -> tuple[Workload, SamplingLoad]:
        lengths = [max(max_length - self.settings.max_new_tokens, 1)] * min(batch_size, 1 << 16)
        return self._workload(lengths, spec), self._sampling_load(lengths)

    def adapt_definition(self, definition: ModelDefinition) -> ModelDefinition:
        if not definition.lora.dropout:
            return definition
        log.warning("lora_dropout is off under GRPO: the trained model must match the one that samples.")
        return replace(definition, lora=replace(definition.lora, dropout=0.0))

    def load(self, ranks: Ranks, definition: ModelDefinition) -> None:
        settings = self.settings
        if not settings.reward:
            raise InputError(
                f"reward is not set, and GRPO needs one. Pass --reward FILE.py:FUNCTION, or {EXACT_MATCH}."
            )
        self._has_balancing_loss = bool(definition.balancing_coefficient)
        self._grader = ranks.on_each(
            lambda: Grader(settings.reward, settings.reward_weights, definition) if ranks.rank == 0 else None
        )

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        if checkpoint:
            self._samples = model.ranks.on_first(lambda: Samples.read(checkpoint))

    def saver(self, steps_done: int) -> Callable[[Path], None]:
        samples = self._samples
        return samples.save if samples and steps_done % self.settings.num_iterations else self.save

    def progress(self) -> int:
        """A reward function may take long, as one does that runs tests or asks another model."""
        return int(time.monotonic()) if self._is_grading else 0

    def rows_for(self, model: TrainedModel, batch: Sequence[Group], as_before: AsBeforeTraining) -> Sequence[Group]:
        settings = self.settings
        number = self.standing.steps_done // settings.num_iterations
        origin = json.dumps([number, self.own_settings()])
        if not self._samples or self._samples.origin != origin:
            self._samples = self._sample(model, list(map(_question, batch)), number, origin, as_before)
        return self._samples.rows

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        assert self._samples
        self._loss = GrpoLoss(self.settings, self._samples.rows)
        return self._loss.of_batch(self._has_balancing_loss)

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        assert self._samples
        assert self._loss
        return self._samples.metrics | self._loss.metrics(model)

    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        """Of one greedy answer to each prompt, as `lorafleet eval` does it."""
        questions = list(map(_question, held_out))
        prompts = [question.ids for question in questions]
        completions = model.generate(prompts, max_new_tokens=self.settings.max_new_tokens)
        return self._grade(model, questions, completions).metrics() | _length_metrics(completions)

    def describe_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        return [f"reward {metrics['reward']:.3f}", f"{metrics['cut_off_share']:.0%} cut off"]

    def _workload(self, prompt_lengths: list[int], spec: DecoderSpec) -> Workload:
        load = self._sampling_load(prompt_lengths)
        return data_workloads.of_answers(prompt_lengths, load.prompts, load.answers, load.new_tokens, spec)

    def _sampling_load(self, prompt_lengths: list[int]) -> SamplingLoad:
        settings = self.settings
        return SamplingLoad(
            prompts=min(settings.global_batch_size, len(prompt_lengths)),
            answers=settings.num_generations,
            longest_prompt=max(prompt_lengths),
            mean_prompt=fmean(prompt_lengths),
            new_tokens=settings.max_new_tokens,
            steps=settings.num_iterations,
        )

    def _sample(
        self, model: TrainedModel, questions: list[Question], number: int, origin: str, as_before: AsBeforeTraining
    ) -> Samples:
        """For the run's batch of this `number`."""
        settings = self.settings
        completions = model.generate(
            [question.ids for question in questions],
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            n=settings.num_generations,
            seed=settings.seed + (number << 32),
        )
        grades = self._grade(model, questions, completions)
        rewards = grades.total.reshape(len(questions), -1)
        advantages = group_advantages(rewards, settings.scale_rewards).tolist()
        rows = []
        for question, answers, own_advantages in zip(questions, completions, advantages, strict=True):
            for answer, advantage in zip(answers, own_advantages, strict=True):
                is_masked = settings.mask_truncated_completions and not answer.stopped
                rows.append(Sample(question.ids, answer.token_ids, question.place, advantage, is_masked))
        self._add_logprobs(model, [row for row in rows if not row.is_masked], as_before)
        no_signal = {"no_signal_share": fmean(not has_signal(group) for group in rewards)}
        return Samples(rows, grades.metrics() | _length_metrics(completions) | no_signal, origin)

    def _add_logprobs(self, model: TrainedModel, rows: list[Sample], as_before: AsBeforeTraining) -> None:
        """The sampler's own would round otherwise than the training pass's, so that no ratio would start at 1."""
        settings = self.settings
        if not settings.grpo_beta:
            rows = [row for row in rows if row.advantage]
        if rows and settings.num_iterations > 1:
            for row, logprobs in zip(rows, model.logprobs(rows, settings.temperature), strict=True):
                row.old_logprobs = logprobs
        if rows and settings.grpo_beta:
            with as_before():
                of_start = model.logprobs(rows, settings.temperature)
            for row, logprobs in zip(rows, of_start, strict=True):
                row.reference_logprobs = logprobs

    def _grade(self, model: TrainedModel, questions: list[Question], completions: list[list[Completion]]) -> Grades:
        """Rank 0 calls the functions on all answers at once, so that what they see does not depend on the layout."""

        def grade() -> Grades:
            assert self._grader
            steps_done, total_steps, steps_per_epoch = self.standing
            state = TrainerState(global_step=steps_done, max_steps=total_steps, epoch=steps_done / steps_per_epoch)
            self._is_grading = True
            grades = self._grader.grade(self._grader.answers(questions, completions), state)
            self._is_grading = False
            return grades

        grades = model.ranks.on_first(grade)
        unscored = np.flatnonzero(np.isnan(grades.total))
        if len(unscored) and not self._has_warned:
            place = questions[unscored[0] // len(completions[0])].place
            log.warning("Every reward is None for an answer to %s. Nothing is learned from such answers.", place)
            self._has_warned = True
        return grades


def _question(row: Group) -> Question:
    question = stored_question(row)
    assert question
    return question


def _length_metrics(completions: Sequence[Sequence[Completion]]) -> dict[str, float]:
    answers = [answer for own in completions for answer in own]
    return {
        "answer_tokens": fmean(len(answer.token_ids) for answer in answers),
        "cut_off_share": fmean(not answer.stopped for answer in answers),
    }
