"""Passes each step's metrics on to metrics.jsonl, the report, the trackers and the progress display."""

from collections.abc import Sequence
from pathlib import Path

from engine.errors import TrainingError
from engine.reporting.metrics import Metrics, as_json_lines
from engine.reporting.progress import ProgressDisplay
from engine.reporting.report import Report, Standing
from engine.reporting.rows import RowFindings
from engine.reporting.trackers import Trackers
from engine.runs.folder import METRICS_FILE
from engine.runs.scores import Scores


class Recorder:
    """Only rank 0 has one."""

    def __init__(
        self, output: Path, recorded: Sequence[Metrics], report: Report, trackers: Trackers, progress: ProgressDisplay
    ) -> None:
        """`recorded` are the lines that metrics.jsonl has already."""
        self._metrics_path = output / METRICS_FILE
        self._recorded = list(recorded)
        self._report = report
        self._trackers = trackers
        self._progress = progress
        self._standing = Standing()

    def note_peak_memory(self, bytes_by_rank: Sequence[int]) -> None:
        self._standing.peak_memory = bytes_by_rank

    def note_scores(self, scores: Scores | None) -> None:
        self._standing.scores = scores

    def note_result(self, step: int) -> None:
        self._standing.result_step = step

    def note_findings(self, findings: RowFindings) -> None:
        self._standing.findings = findings

    def write_report(self) -> None:
        self._report.write(self._recorded, self._standing)

    def record(self, metrics: Metrics) -> None:
        try:
            with self._metrics_path.open("a") as file:
                file.write(as_json_lines([metrics]))
        except OSError as error:
            raise TrainingError(
                f"{self._metrics_path} cannot be written ({error.strerror}). The checkpoints are intact. "
                "Free some space or fix the folder, and run the same command again."
            ) from None
        self._recorded.append(metrics)
        self._report.write_if_due(self._recorded, self._standing)
        self._trackers.send(metrics)
        self._progress.show(metrics)

    def close(self, history: Sequence[Metrics]) -> None:
        """`history` is for the last report. It has one step more than was recorded if an evaluation was cut short."""
        self._report.write(history, self._standing)
        self._trackers.close()
