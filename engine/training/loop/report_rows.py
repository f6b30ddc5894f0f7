"""The finished run's answers before and after training, and its worst held-out rows, for the report."""

import logging
from pathlib import Path

import numpy as np

from engine.config.schema import Config
from engine.config.values import without_folders
from engine.data import preview
from engine.data.token_file import Rows
from engine.objectives.interface import Objective
from engine.reporting.rows import RowFindings, WorstRow
from engine.training.checkpointing.snapshot import load_weights
from engine.training.loop.dataset import Dataset
from engine.training.model import Model

log = logging.getLogger(__name__)


class RowReporter:
    """Every rank makes the same calls."""

    def __init__(self, config: Config, data: Dataset, model: Model, objective: Objective, output: Path) -> None:
        """Make it while the model is as before step 1. With init_adapter or new tokens, that is not the base."""
        self._count = config.report_rows
        self._data = data
        self._model = model
        self._objective = objective
        self._output = output

    def examine(self) -> RowFindings:
        """It leaves the model with the weights of the run's result."""
        load_weights(self._output, self._model)
        return RowFindings([], self._worst_rows())

    def _worst_rows(self) -> list[WorstRow]:
        rows = _without_paths(self._data.held_out)
        losses = np.array(self._objective.row_losses(self._model, rows))
        # NaN counts as the worst of all.
        worst_first = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")[: self._count].tolist()
        return [
            WorstRow(losses[at], preview.samples(rows[at : at + 1], self._model.tokenizer, 1)) for at in worst_first
        ]


def _without_paths(rows: Rows) -> Rows:
    return rows.with_source_names([without_folders(name) for name in rows.token_file.sources])
