"""What a sweep has beside its runs: its folder, the checks that they can share a base, and their comparison."""

import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.adapters.trained_rows import check_rows_can_train
from engine.config.schema import Config
from engine.errors import Diverged, InputError
from engine.reporting.comparison import write_comparison
from engine.reporting.metrics import Metrics, last_step, read_recorded, with_scores
from engine.reporting.ranking import ComparedRun
from engine.runs import settings
from engine.runs.checkpoints import digest
from engine.runs.folder import DIVERGED_FILE, REPORT_FILE, SWEEP_FILE, replace_text
from engine.training.loop.run import Run

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 60


class Sweep:
    """Every rank makes the same calls, and rank 0 writes."""

    def __init__(self, config: Config, runs: Sequence[Run]) -> None:
        self._keys = list(config.sweep)
        self._output = Path(config.output_dir).expanduser()
        self._runs = runs
        self._ranks = runs[0].ranks
        self._given_up: set[Run] = set()  # those whose divergence has been recorded
        self._last_write_time = -math.inf
        self._held_out = {run: run.data.held_out.digest() if run.data.held_out else "" for run in runs}
        # Taken now, as a run's record gets the base model's weights later.
        self._digests = {run: _digest_of_causes(run) for run in runs}
        self._refuse_unswept_differences()
        self._refuse_unused_dropout()
        for run in runs:
            self._recall_divergence(run)

    def check_trained_rows(self) -> None:
        """Call it once it is known which embedding rows train. They are the same for all the runs."""
        for run in self._runs:
            definition = run.setup.definition
            if definition.vocabulary.trained:
                check_rows_can_train(definition.spec, definition.modules)

    def begin_output(self) -> None:
        text = json.dumps({"runs": [run.name for run in self._runs]}, indent=2)
        self._ranks.on_first(lambda: replace_text(self._output / SWEEP_FILE, text))

    def report(self, is_due: bool) -> None:
        """Bring the folder up to date. It has no collective, so any thread may call it."""
        if self._ranks.rank > 0:
            return
        for run in self._runs:
            if run.divergence and run not in self._given_up:
                self._given_up.add(run)
                log.warning("%s diverged, and the sweep continues without it. %s", run.name, run.divergence)
                record = {"message": str(run.divergence), "run": self._digests[run]}
                with suppress(OSError):  # without the file, the next command only tries the run again
                    replace_text(run.output / DIVERGED_FILE, json.dumps(record))
        if is_due or time.monotonic() - self._last_write_time >= _SECONDS_BETWEEN_WRITES:
            self._compare()

    def conclude(self) -> None:
        """Print the table. It raises only if no run has a result."""
        if self._ranks.rank == 0:
            print(self._compare(), flush=True)
        self._ranks.wait()
        diverged = [run for run in self._runs if run.divergence]
        if len(diverged) == len(self._runs):
            raise Diverged(f"Every run of the sweep diverged. {diverged[0].label}{diverged[0].divergence}")
        if diverged:
            log.warning("%d of %d runs diverged, and have no result.", len(diverged), len(self._runs))
        log.info("Each run's adapter is in its folder in %s, and %s there compares them.", self._output, REPORT_FILE)

    def _compare(self) -> str:
        compared = [
            ComparedRun(
                name=run.name,
                values={key: getattr(run.config, key) for key in self._keys},
                history=_history(run),
                result_step=run.ending.result_step if run.ending else None,
                status=_status(run),
                held_out=self._held_out[run],
            )
            for run in self._runs
        ]
        self._last_write_time = time.monotonic()
        return write_comparison(self._output, compared)

    def _refuse_unswept_differences(self) -> None:
        """A run takes the keys that are not set from its checkpoint, while a new one would get their defaults."""
        first = next((run for run in self._runs if run.start.saved), None)
        if not first or not first.start.saved:
            return
        expected = self._shared_values(first)
        first_record = first.start.saved.record
        for run in self._runs:
            for key, value in self._shared_values(run).items():
                if value != expected[key]:
                    raise InputError(
                        f"sweep: {key} is not swept, but {first.name} has {expected[key]} from its checkpoint, and "
                        f"{run.name} has {value}. Set {key}, or choose another output_dir."
                    )
            record = run.start.saved.record if run.start.saved else first_record
            if run.config.dtype == "auto" and record["dtype"] != first_record["dtype"]:
                raise InputError(
                    f"sweep: {first.name} was trained in {first_record['dtype']}, and {run.name} in {record['dtype']}. "
                    "Set dtype."
                )
            if record.get("unlearned", []) != first_record.get("unlearned", []):
                raise InputError(
                    f"sweep: {first.name} and {run.name} train different embedding rows, so they cannot share a base "
                    "model. Move one of the two folders away."
                )

    def _shared_values(self, run: Run) -> dict[str, Any]:
        """Without those that may follow from the swept ones, as other tools' lora_alpha does from lora_r."""
        own = set(self._keys)
        if "lora_r" in own and "lora_alpha" not in run.config.keys_set_by_user:
            own.add("lora_alpha")
        if any(key.startswith("lora_") and key.endswith(("_modules", "_parameters")) for key in own):
            own |= {"lora_target_modules", "lora_target_parameters"}
        return {key: value for key, value in settings.to_record(run.resolved_config()).items() if key not in own}

    def _refuse_unused_dropout(self) -> None:
        for run in self._runs:
            if "lora_dropout" in self._keys and run.config.lora_dropout != run.setup.definition.lora.dropout:
                raise InputError(
                    f"sweep: lora_dropout is off under {run.objective.title}, so its values would all give the same "
                    "run. Take it out of the sweep."
                )

    def _recall_divergence(self, run: Run) -> None:
        """With the same settings, a run that has been given up would only diverge again."""

        def read() -> tuple[str, list[Any]] | None:
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads((run.output / DIVERGED_FILE).read_bytes())
                if record["run"] == self._digests[run]:
                    return str(record["message"]), read_recorded(run.output)
            return None

        if found := self._ranks.on_first(read):
            run.divergence = Diverged(found[0])
            run.history = found[1]
            self._given_up.add(run)
            log.warning(
                "%s diverged in an earlier attempt. To retry it, remove %s.", run.name, run.output / DIVERGED_FILE
            )


def _digest_of_causes(run: Run) -> str:
    """Of all that a user may change so that the run no longer diverges. A checkpoint's config lacks some of it."""
    other_keys = run.config.model_dump(mode="json", include={"model", "dtype", "kernels", "reward"})
    return digest([run.record["config"], run.record["identity"], other_keys])


def _history(run: Run) -> list[Metrics]:
    """With the result's scores on the current validation set, by which the runs are ranked."""
    scores = run.ending.scores if run.ending else None
    return with_scores(run.history, scores) if scores else list(run.history)


def _status(run: Run) -> str:
    step = last_step(run.history)
    is_broken = run.ending and run.ending.result_step == step and not math.isfinite(run.history[-1]["loss"])
    if run.divergence or is_broken:
        return f"diverged at step {step}"
    if run.ending:
        return "finished" if step == run.total_steps else f"stopped early at step {step}"
    return f"at step {step} of {run.total_steps}" if step else "not started"
