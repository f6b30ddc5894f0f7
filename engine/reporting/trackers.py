"""Sending the metrics to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers."""

import logging
import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError, first_line

log = logging.getLogger(__name__)


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"report_to: {name} is not installed. Run `pip install {name}`, or set report_to: none.")


class Trackers:
    """On rank 0. One that fails is named and dropped: metrics.jsonl has everything."""

    def __init__(self, config: Config, run: str, step: int) -> None:
        """`run` names the run across restarts, and `step` is the last one that it has recorded."""
        self.open: dict[str, Any] = {name: _make(name, config, run, step) for name in config.report_to}
        self._each(lambda tracker: tracker.start())
        values = {k: v if isinstance(v, int | float) else str(v) for k, v in config.model_dump(mode="json").items()}
        self._each(lambda tracker: tracker.name != "tensorboard" and tracker.store_init_configuration(values))

    def send(self, metrics: dict[str, float]) -> None:
        values = {key: value for key, value in metrics.items() if key != "step" and math.isfinite(value)}
        self._each(lambda tracker: tracker.log(values, step=int(metrics["step"])))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())
        self.open = {}

    def _each(self, action: Callable[[Any], object]) -> None:
        for name, tracker in list(self.open.items()):
            try:
                action(tracker)
            except Exception as error:  # each service has errors of its own
                log.warning("report_to: %s has failed (%s). The run goes on without it.", name, first_line(error))
                del self.open[name]


def _make(name: str, config: Config, run: str, step: int) -> Any:
    from accelerate import state, tracking

    # The trackers' own logger insists on this state. It adopts the process group that is there.
    state.PartialState()
    folder = Path(config.output_dir).expanduser().resolve()
    tracker: Any
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", folder, purge_step=step + 1)
    elif name == "wandb":
        tracker = tracking.WandBTracker(config.report_project, name=folder.name, id=run, resume="allow", dir=folder)
    else:
        tracker = tracking.MLflowTracker(config.report_project, run_name=folder.name)
    tracker.main_process_only = False
    return tracker
