"""Sending the metrics to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers."""

import logging
import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError, first_line
from engine.reporting.metrics import Metrics, with_step_zero
from engine.runs.checkpoints import digest

log = logging.getLogger(__name__)


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"report_to: {name} is not installed. Run `pip install {name}`, or set report_to: none.")


class Trackers:
    """Only rank 0 has them. One that fails is dropped with a warning, since metrics.jsonl has everything anyway."""

    def __init__(self, config: Config, run_id: str, last_step: int, in_sweep: bool) -> None:
        """`run_id` names the run across restarts, and `last_step` is the last one that it has recorded."""
        self._trackers = {name: _make_tracker(name, config, run_id, last_step) for name in config.report_to}
        keys = config.model_dump(mode="json")
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in keys.items()}

        def start(tracker: Any) -> None:
            # W&B and MLflow have one current run in a process, which a sweep's runs cannot all be.
            if in_sweep and tracker.name == "wandb":
                name = tracker.init_kwargs["name"]
                # Runs that resume from the same checkpoint have the same id.
                tracker.init_kwargs |= {"id": digest([run_id, name])[:32], "reinit": "create_new", "config": values}
                tracker.start()
                return
            tracker.start()
            if tracker.name != "tensorboard":
                tracker.store_init_configuration(values)
            if in_sweep and tracker.name == "mlflow":
                self._trackers["mlflow"] = _MlflowRun(tracker)

        self._call_each(start)

    def send(self, metrics: Metrics) -> None:
        for line in with_step_zero([metrics]):
            self._send_line(line)

    def close(self) -> None:
        self._call_each(lambda tracker: tracker.finish())
        self._trackers = {}

    def _send_line(self, line: Metrics) -> None:
        values = {key: value for key, value in line.items() if key != "step" and math.isfinite(value)}
        self._call_each(lambda tracker: tracker.log(values, step=int(line["step"])))

    def _call_each(self, action: Callable[[Any], object]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(tracker)
            except Exception as error:  # each service has errors of its own
                log.warning("report_to: %s has failed (%s). The run continues without it.", name, first_line(error))
                del self._trackers[name]


class _MlflowRun:
    """Takes over the run that accelerate's tracker has started, and logs to it by its id."""

    def __init__(self, started: Any) -> None:
        import mlflow

        self._tracker = started
        self._id = started.active_run.info.run_id
        self._client = mlflow.MlflowClient()
        started.finish()
        self._client.update_run(self._id, status="RUNNING")

    def log(self, values: dict[str, float], step: int) -> None:
        self._tracker.log(values, step=step, run_id=self._id)

    def finish(self) -> None:
        self._client.set_terminated(self._id)


def _make_tracker(name: str, config: Config, run_id: str, last_step: int) -> Any:
    from accelerate import state, tracking

    # The trackers' logger raises unless this state exists. It adopts the process group that is there.
    state.PartialState()
    folder = Path(config.output_dir).expanduser().resolve()
    tracker: Any
    if name == "tensorboard":
        # Steps after the checkpoint are taken again, so their earlier events are purged.
        first_new_step = last_step + 1 if last_step else 0
        tracker = tracking.TensorBoardTracker("tensorboard", folder, purge_step=first_new_step)
    elif name == "wandb":
        tracker = tracking.WandBTracker(config.report_project, name=folder.name, id=run_id, resume="allow", dir=folder)
    else:
        tracker = tracking.MLflowTracker(config.report_project, run_name=folder.name)
    tracker.main_process_only = False  # the caller has decided that already
    return tracker
