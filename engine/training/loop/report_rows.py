"""The finished run's answers before and after training, and its worst validation rows, for the report."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from engine.config.schema import Config
from engine.config.sources import without_folders
from engine.data import preview
from engine.data.example import Pair, last_answer
from engine.data.packing import Group, rows_of
from engine.data.questions import stored_question
from engine.data.token_file import BAD, Rows
from engine.errors import InputError, TrainingError, first_line
from engine.objectives.interface import Objective
from engine.reporting.rows import Answer, RowFindings, WorstRow
from engine.sampling.prompts import generation_config
from engine.text import printable
from engine.training.checkpointing.snapshot import load_weights
from engine.training.loop.dataset import Dataset
from engine.training.model import Model
from engine.training.starting_weights import StartingWeights

log = logging.getLogger(__name__)

T = TypeVar("T")

# Between these limits, an answer may be twice as long as the longest expected one.
_FEWEST_NEW_TOKENS = 32
_MOST_NEW_TOKENS = 256
_SHOWN_CHARACTERS = 1500
_CUT_MARK = " [...]"


class _Question(NamedTuple):
    place: str
    prompt_ids: list[int]
    answer_ids: list[int]


class RowReporter:
    """Every rank makes the same calls."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        model: Model,
        objective: Objective,
        starting_weights: StartingWeights | None,
        output: Path,
    ) -> None:
        """It needs `starting_weights` if report_rows is set."""
        self._config = config
        self._count = config.report_rows
        self._data = data
        self._model = model
        self._objective = objective
        self._starting_weights = starting_weights
        self._output = output

    def examine(self) -> RowFindings:
        """Call it once the result is at the top of output_dir. It changes the model's weights."""
        # Where ranks can redo a step alone, the sampler passes one rank's error on to the others.
        answers = self._attempt("answers", self._answers, all_ranks_raise=self._model.mode.can_retry)
        worst = self._attempt("worst rows", self._worst_rows, all_ranks_raise=False)
        return RowFindings(answers or [], worst or [], is_complete=answers is not None and worst is not None)

    def _attempt(self, what: str, work: Callable[[], T], all_ranks_raise: bool) -> T | None:
        """None if it fails. A rank that may have failed alone has to exit, as the others wait for it."""
        try:
            return work()
        except Exception as error:
            problem = f"The report's {what} could not be worked out ({first_line(error)})."
            if self._model.ranks.size > 1 and not all_ranks_raise and not isinstance(error, InputError):
                raise TrainingError(
                    f"{problem} The run is finished all the same, and its adapter is in {self._output}. "
                    "Run the same command to try again, or pass --report_rows 0."
                ) from error
            log.warning("%s The adapter is not affected.", problem)
            return None

    def _answers(self) -> list[Answer]:
        model = self._model
        rows = _without_paths(self._data.held_out or self._data.train)
        rows = rows[rows.of_rows("rating") != BAD]  # whose answer is not the one to expect
        if not rows:
            return []
        positions = np.linspace(0, len(rows) - 1, min(self._count, len(rows))).astype(int)
        questions = [_question_of(group) for group in rows[positions]]
        log.info("Sampling answers for the report, before and after training.")

        assert self._starting_weights
        self._starting_weights.load()
        before = self._sample(questions)
        load_weights(self._output, model)
        after = self._sample(questions)

        stop_ids = generation_config(model.definition, model.tokenizer)["eos_token_id"] or ()
        answers = []
        for (place, prompt_ids, answer_ids), before_text, after_text in zip(questions, before, after, strict=True):
            if answer_ids and answer_ids[-1] in stop_ids:
                answer_ids = answer_ids[:-1]
            texts = (self._decode(prompt_ids), self._decode(answer_ids), before_text, after_text)
            answers.append(Answer(printable(place), *map(_shown, texts)))
        return answers

    def _sample(self, questions: list[_Question]) -> list[str]:
        longest = max(len(question.answer_ids) for question in questions)
        new_tokens = min(max(2 * longest, _FEWEST_NEW_TOKENS), _MOST_NEW_TOKENS)
        if self._data.train.are_prompts:
            new_tokens = self._config.max_new_tokens
        results = self._model.generate([question.prompt_ids for question in questions], max_new_tokens=new_tokens)
        return [completion.text if completion.stopped else completion.text + _CUT_MARK for (completion,) in results]

    def _decode(self, ids: list[int]) -> str:
        return self._model.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _worst_rows(self) -> list[WorstRow]:
        rows = _without_paths(self._data.held_out)
        if not rows:
            return []
        load_weights(self._output, self._model)
        losses = np.array(self._objective.row_losses(self._model, rows))
        worst_first = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")[: self._count].tolist()
        return [WorstRow(float(losses[at]), self._parts_of(rows[at : at + 1])) for at in worst_first]

    def _parts_of(self, held_out_row: Rows) -> list[preview.Sample]:
        parts = preview.samples(held_out_row, self._model.tokenizer, 1)
        return [part._replace(title=part.title.removesuffix("trained on") + "scored") for part in parts]


def _question_of(group: Group) -> _Question:
    """A row's last answer, or a pair's chosen one. A row without a prompt is continued from its middle."""
    row = group[0] if isinstance(group, Pair) else rows_of(group)[-1]
    if question := stored_question(row):
        return _Question(row.place, question.ids, question.expected_ids)
    prompt_ids, answer_ids = last_answer(row)
    if not prompt_ids:
        ids = row.input_ids.tolist()
        middle = len(ids) // 2
        return _Question(row.place, ids[:middle], ids[middle:])
    return _Question(row.place, prompt_ids, answer_ids)


def _shown(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]}{_CUT_MARK} {text[-half:]}"
    return printable(text)


def _without_paths(rows: Rows) -> Rows:
    return rows.with_source_names([without_folders(name) for name in rows.token_file.sources])
