"""`lorafleet eval`: the loss and the greedy answers' scores, with and without the adapter."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from engine.config.result_settings import EvalSettings
from engine.data.example import Pair
from engine.data.packing import Group, rows_of
from engine.data.prompts import PromptReader, PromptRow
from engine.data.rows import read_rows
from engine.errors import InputError
from engine.export.inference import RunOrModel, as_base, prints_on_stderr
from engine.export.run_data import RunData, given_data, held_out_data
from engine.objectives.rewards import Answer, Reward, exact_match, load_rewards
from engine.objectives.sft import Sft
from engine.parallel.ranks import join
from engine.sampling.prompts import generation_config
from engine.sampling.requests import Completion
from engine.text import printable
from engine.training.model import Model

log = logging.getLogger(__name__)

# The default for max_new_tokens is at least this, if a reward function reads the answers or the model reasons.
_NEW_TOKENS_FOR_REWARD = 256
_NEW_TOKENS_FOR_REASONING = 1024
# An answer may be right although it has more tokens than the row's, through whitespace or other splits of its words.
_SPARE_TOKENS = 16

Scores = dict[str, Any]


class _Question(NamedTuple):
    """A row that the model answers."""

    row: PromptRow
    ids: list[int]
    expected_ids: list[int]  # empty if the row has no answer


def print_scores(name: str, settings: EvalSettings, as_json: bool) -> None:
    """Every rank calls it, and rank 0 prints."""
    with prints_on_stderr():
        scores = evaluate(name, settings)
    if join().rank == 0:
        print(json.dumps(scores) if as_json else _as_table(scores), flush=True)


def evaluate(name: str, settings: EvalSettings) -> dict[str, Scores]:
    """The scores of the `base`, and of the `adapter` if there is one."""
    ranks = join()
    rewards = ranks.on_each(lambda: load_rewards(settings.reward if ranks.rank == 0 else ()))
    evaluation = ranks.per_node_first(lambda: _Evaluation(RunOrModel.open(name, settings), settings, rewards))
    model = evaluation.load()
    with as_base(model):
        scores = {"base": evaluation.score(model, "base")}
    if model.definition.stored:
        scores["adapter"] = evaluation.score(model, "adapter")
    return scores


class _Evaluation:
    def __init__(self, opened: RunOrModel, settings: EvalSettings, rewards: list[Reward]) -> None:
        """It reads and checks the rows. Only rank 0 has `rewards`."""
        self._opened = opened
        self._settings = settings
        self._rewards = rewards
        self._stop_ids = generation_config(opened.definition, opened.tokenizer)["eos_token_id"] or []
        self._data = given_data(opened) if settings.data else held_out_data(opened)
        reader, rows = self._data.read_prompts(opened.tokenizer)
        self._chat = reader.chat
        if self._data.held_out is not None:
            places = {rows_of(group)[0].place for group in self._data.held_out}
            rows = [row for row in rows if row.place in places]
        has_targets = any(row.shape == "text" or reader.has_answer(row) for row in rows)
        self._loss_rows = _rows_for_loss(self._data, opened) if has_targets or not settings.reward else []
        self._questions = self._questions_of(reader, rows)
        self._max_new_tokens = settings.max_new_tokens or self._enough_new_tokens()

    def load(self) -> Model:
        longest_prompt = max((len(question.ids) for question in self._questions), default=1)
        longest_row = max((len(row) for group in self._loss_rows for row in rows_of(group)), default=0)
        return self._opened.load(longest_prompt, self._max_new_tokens, longest_row)

    def score(self, model: Model, title: str) -> Scores:
        log.info("Scoring the %s.", title)
        loss = Sft(self._data.settings).evaluate(model, self._loss_rows)["loss"] if self._loss_rows else math.nan
        completions = []
        if self._questions:
            prompts = [question.ids for question in self._questions]
            completions = [first for (first,) in model.generate(prompts, max_new_tokens=self._max_new_tokens)]
        if cut_short := sum(not completion.stopped for completion in completions):
            log.info(
                "%d of its %d answers had not ended after %d tokens (--max_new_tokens).",
                cut_short,
                len(completions),
                self._max_new_tokens,
            )
        scores = {"loss": loss if math.isfinite(loss) else None}
        return scores | model.ranks.on_first(lambda: self._score_answers(completions))

    def _score_answers(self, completions: Sequence[Completion]) -> Scores:
        answers = [self._as_answer(*each) for each in zip(self._questions, completions, strict=True)]
        scores: Scores = {"exact_match": _mean(exact_match(answers))}
        by_name = {reward.name: reward.score(answers) for reward in self._rewards}
        if by_name:
            of_rows = [[value for value in row if value is not None] for row in zip(*by_name.values(), strict=True)]
            scores["reward"] = _mean(sum(values) if values else None for values in of_rows)
        if len(by_name) > 1:
            scores["rewards"] = {name: _mean(values) for name, values in by_name.items()}
        return scores

    def _as_answer(self, question: _Question, completion: Completion) -> Answer:
        row = question.row
        prompt = self._decoded(question.ids) if row.prompt is None else row.prompt
        expected = None
        if ids := question.expected_ids:
            expected = self._chat.final_text(self._decoded(ids[:-1] if ids[-1] in self._stop_ids else ids))
        final_text = self._chat.final_text(completion.text)
        return Answer(row.place, prompt, completion.text, completion.token_ids, final_text, expected, row.cells)

    def _decoded(self, ids: list[int]) -> str:
        return self._opened.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _questions_of(self, reader: PromptReader, rows: list[PromptRow]) -> list[_Question]:
        questions = []
        left_out = []
        for row in rows:
            ids: list[int] = []
            expected_ids: list[int] = []
            if row.has_prompt and reader.has_answer(row):
                ids, expected_ids = reader.as_trained(row)
            elif row.has_prompt and self._settings.reward:
                ids = reader.prompt_ids(row)
            if 0 < len(ids) < self._data.settings.max_length:
                questions.append(_Question(row, ids, expected_ids))
            else:
                left_out.append(row.place)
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

    def _enough_new_tokens(self) -> int:
        """An answer that is much longer than any of the rows' cannot match, so it need not be finished."""
        longest = max((len(question.expected_ids) for question in self._questions), default=0)
        enough = longest + longest // 4 + _SPARE_TOKENS
        if self._chat.invites_reasoning():
            return max(enough, _NEW_TOKENS_FOR_REASONING)
        return max(enough, _NEW_TOKENS_FOR_REWARD) if self._settings.reward else enough


def _rows_for_loss(data: RunData, opened: RunOrModel) -> list[Group]:
    """Of a pair, only the chosen side counts. Each piece of a split conversation is a row of its own here."""
    rows = data.held_out
    if rows is None:
        rows = read_rows(data.sources, data.settings, opened.tokenizer, data.settings.max_length)
    return [row for group in rows for row in (group[:1] if isinstance(group, Pair) else rows_of(group))]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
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
