"""`lorafleet eval`: the loss and the greedy answers' scores, with and without the adapter."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from transformers import TrainerState

from engine.config.result_settings import EvalSettings
from engine.data.example import Pair
from engine.data.packing import Group, rows_of
from engine.data.prompts import PromptReader, PromptRow, Question
from engine.data.rated import is_bad
from engine.data.reading.columns import RATING
from engine.data.rows import read_rows
from engine.errors import InputError
from engine.export.inference import RunOrModel, as_base, prints_on_stderr
from engine.export.run_data import RunData, given_data, held_out_data
from engine.objectives.grading import Grader
from engine.objectives.rewards import exact_match
from engine.objectives.sft import Sft
from engine.parallel.ranks import join
from engine.sampling.requests import Completion
from engine.text import printable
from engine.training.model import Model

log = logging.getLogger(__name__)

# The default for max_new_tokens is at least this, if a reward function reads the answers or the model reasons.
_NEW_TOKENS_FOR_REWARD = 256
_NEW_TOKENS_FOR_REASONING = 1024
# A correct answer may have more tokens than the row's, because of whitespace or a different tokenization.
_SPARE_TOKENS = 16

Scores = dict[str, Any]


def print_scores(name: str, settings: EvalSettings, as_json: bool) -> None:
    """Every rank calls it, and rank 0 prints."""
    with prints_on_stderr():
        scores = evaluate(name, settings)
    if join().rank == 0:
        print(json.dumps(scores) if as_json else _as_table(scores), flush=True)


def evaluate(name: str, settings: EvalSettings) -> dict[str, Scores]:
    """The scores of the `base`, and of the `adapter` if there is one."""
    ranks = join()
    evaluation = ranks.per_node_first(lambda: _Evaluation(RunOrModel.open(name, settings), settings, ranks.rank == 0))
    model = evaluation.load()
    with as_base(model):
        scores = {"base": evaluation.score(model, "base model")}
    if model.definition.stored:
        scores["adapter"] = evaluation.score(model, "adapter")
    return scores


class _Evaluation:
    def __init__(self, opened: RunOrModel, settings: EvalSettings, grades: bool) -> None:
        """It reads and checks the rows. Only the rank that `grades` runs the reward functions' files."""
        self._opened = opened
        self._settings = settings
        self._data = given_data(opened) if settings.data else held_out_data(opened)
        self._grader = Grader(settings.reward, settings.reward_weights, opened.definition) if grades else None
        reader, rows = self._data.read_prompts(opened.tokenizer)
        self._chat = reader.chat
        self._is_of_grpo = reader.recipe.reads_prompts
        if self._data.held_out is not None:
            places = {rows_of(group)[0].place for group in self._data.held_out}
            rows = [row for row in rows if row.place in places]
        if not settings.reward:
            rows = [row for row in rows if row.values.get(RATING) is not False]
        has_targets = any(row.shape == "text" or reader.has_answer(row) for row in rows)
        has_loss = (has_targets or not settings.reward) and not self._is_of_grpo
        self._loss_rows = _rows_for_loss(self._data, opened) if has_loss else []
        self._questions = self._questions_of(reader, rows)
        self._max_new_tokens = settings.max_new_tokens or self._enough_new_tokens()

    def load(self) -> Model:
        longest_prompt = max((len(question.ids) for question in self._questions), default=1)
        longest_row = max((len(row) for group in self._loss_rows for row in rows_of(group)), default=0)
        return self._opened.load(longest_prompt, self._max_new_tokens, longest_row)

    def score(self, model: Model, title: str) -> Scores:
        log.info("Evaluating the %s.", title)
        loss = Sft(self._data.settings).evaluate(model, self._loss_rows)["loss"] if self._loss_rows else math.nan
        completions = []
        if self._questions:
            prompts = [question.ids for question in self._questions]
            completions = [first for (first,) in model.generate(prompts, max_new_tokens=self._max_new_tokens)]
        if cut_off := sum(not completion.stopped for completion in completions):
            log.info(
                "%d of %d answers were cut off at %d tokens (--max_new_tokens).",
                cut_off,
                len(completions),
                self._max_new_tokens,
            )
        scores = {"loss": loss if math.isfinite(loss) else None}
        return scores | model.ranks.on_first(lambda: self._score_answers(completions))

    def _score_answers(self, completions: Sequence[Completion]) -> Scores:
        assert self._grader
        answers = self._grader.answers(self._questions, [[completion] for completion in completions])
        scores: Scores = {"exact_match": _mean(exact_match(answers))}
        if not self._settings.reward:
            return scores
        grades = self._grader.grade(answers, TrainerState())
        scores["reward"] = _mean(grades.total)
        if len(grades.by_reward) > 1:
            scores["rewards"] = {name: _mean(values) for name, values in grades.by_reward.items()}
        return scores

    def _questions_of(self, reader: PromptReader, rows: list[PromptRow]) -> list[Question]:
        questions = []
        left_out = []
        for row in rows:
            question = self._question_of(reader, row) if row.has_prompt else None
            if question and 0 < len(question.ids) < self._data.settings.max_length:
                questions.append(question)
            else:
                left_out.append(row.place)
        if self._is_of_grpo and not self._settings.reward and not questions:
            raise InputError(
                "The rows have no answers to compare with. Pass --reward FILE.py:FUNCTION, as in training."
            )
        if self._settings.reward and not questions:
            raise InputError(
                "reward: no row has a prompt within max_length, so there are no answers to score. Give rows with "
                "prompts, or raise --max_length."
            )
        if left_out:
            log.warning(
                "%d of %d rows are not answered, as they have no prompt, no last answer to compare with, or a prompt "
                "over max_length %d (first %s).",
                len(left_out),
                len(rows),
                self._data.settings.max_length,
                left_out[0],
            )
        return questions

    def _question_of(self, reader: PromptReader, row: PromptRow) -> Question | None:
        """None if nothing could score its answer."""
        if reader.has_answer(row) and not self._is_of_grpo:
            ids, expected_ids = reader.as_trained(row)
            return Question(row.place, ids, row.prompt, expected_ids, row.cells)
        return reader.question_of(row) if self._settings.reward or reader.has_answer(row) else None

    def _enough_new_tokens(self) -> int:
        """An answer that is much longer than any of the rows' cannot match, so it need not be finished."""
        if self._is_of_grpo:
            return self._data.settings.max_new_tokens
        longest = max((len(question.expected_ids) for question in self._questions), default=0)
        enough = longest + longest // 4 + _SPARE_TOKENS
        if self._chat.invites_reasoning():
            return max(enough, _NEW_TOKENS_FOR_REASONING)
        return max(enough, _NEW_TOKENS_FOR_REWARD) if self._settings.reward else enough


def _rows_for_loss(data: RunData, opened: RunOrModel) -> list[Group]:
    """Of a pair, only the chosen side counts, and of rated answers the good ones.

    Each piece of a split conversation is a row of its own here.
    """
    rows = data.held_out
    if rows is None:
        rows = read_rows(data.sources, data.settings, opened.tokenizer, data.settings.max_length)
    good = (group for group in rows if not is_bad(group))
    return [row for group in good for row in (group[:1] if isinstance(group, Pair) else rows_of(group))]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and not math.isnan(value)]
    return fmean(known) if known else None


def _as_table(scores: dict[str, Scores]) -> str:
    sides = list(scores.values())
    lines = {"": list(scores)}
    lines["loss"] = [_shown(side["loss"], ".4f") for side in sides]
    lines["exact match"] = [_shown(side["exact_match"], ".1%") for side in sides]
    if "reward" in sides[0]:
        lines["reward"] = [_shown(side["reward"], ".4f") for side in sides]
    for name in sides[0].get("rewards", ()):
        lines[f"  {printable(name)}"] = [_shown(side["rewards"][name], ".4f") for side in sides]
    width = max(map(len, lines))
    return "\n".join(title.ljust(width) + "".join(f" {cell:>9}" for cell in cells) for title, cells in lines.items())


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
