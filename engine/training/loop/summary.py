"""The end of a run: its result and model card, and what is said about them."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from engine.config.schema import Config
from engine.config.sources import source_names, without_folders
from engine.hardware.profile import dtype_name
from engine.objectives.interface import Objective
from engine.reporting.metrics import Metrics, held_out_score, last_step
from engine.reporting.model_card import write_model_card
from engine.runs import adapter, checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.scores import Score, Scores
from engine.training.loop.dataset import Dataset
from engine.training.setup.model_setup import ModelSetup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    output: Path
    history: list[Metrics]
    scores: Scores | None
    result_step: int  # of the adapter at the top of `output`
    better_folder: Path | None  # the best checkpoint, if the result is not the best and that checkpoint is complete

    @classmethod
    def publish(cls, output: Path, last: Saved, history: list[Metrics]) -> "Ending":
        """Make the adapter at the top of `output` the result of a run that ends with this checkpoint."""
        result_step = adapter.publish(output, last)
        scores = Scores.of(last)
        better = None
        if scores and not scores.is_best(result_step):
            better = checkpoints.of_same_run(last, last.best_step)
        return cls(output, history, scores, result_step, better.folder if better else None)

    @property
    def result_score(self) -> Score | None:
        return self.scores.at(self.result_step) if self.scores else None

    @property
    def result_line(self) -> Metrics:
        """It is empty if the run resumed from a checkpoint that lacks the first steps' metrics."""
        return next((line for line in reversed(self.history) if line["step"] == self.result_step), {})


def log_ending(ending: Ending, opening: str) -> None:
    """The run's last line. It is a warning if the adapter is useless, or another would serve better."""
    problem = _why_useless(ending)
    sentences = [problem or opening]
    scores = ending.scores
    result = ending.result_score
    if result and ending.result_step != last_step(ending.history):
        sentences.append(
            f"The final adapter is from step {ending.result_step}, which has the best validation {result.name}."
        )
    is_no_gain = False
    if scores and result and not problem:
        sentences.append(
            f"Validation {result.name}: {scores.before.value:.4f} before training, {result.value:.4f} after."
        )
        is_no_gain = scores.best is not None and not scores.best.beats(scores.before)
    if is_no_gain:
        sentences.append("No evaluated step is better than the model that the run started with.")
    better = _where_the_best_is(ending)
    if better:
        sentences.append(better)
    log.log(logging.WARNING if problem or is_no_gain or better else logging.INFO, "%s", " ".join(sentences))


def _where_the_best_is(ending: Ending) -> str | None:
    scores = ending.scores
    if not scores or not scores.best or scores.is_best(ending.result_step):
        return None
    if ending.result_score is None:
        folder = checkpoints.folder_of(ending.output, scores.best.step)
        return (
            "The last step has not been evaluated. "
            f"The best evaluated checkpoint is {folder}, with {scores.best.value:.4f}."
        )
    fact = f"The last step is not the best: step {scores.best.step} scored {scores.best.value:.4f}"
    if ending.better_folder:
        return f"{fact}, and is in {ending.better_folder}. Run again with --keep_best to make it the final adapter."
    return f"{fact}, but {checkpoints.folder_of(ending.output, scores.best.step)} is missing or damaged."


def _why_useless(ending: Ending) -> str | None:
    history = ending.history
    is_last = ending.result_step == last_step(history)
    if is_last and not all(math.isfinite(history[-1].get(key, 0)) for key in ("loss", "eval_loss")):
        return (
            f"The last step's loss is NaN or infinite, so the adapter in {ending.output} is probably broken. "
            "Lower learning_rate, or use an earlier checkpoint."
        )
    has_every_step = len(history) == last_step(history)
    if has_every_step and all(line.get("no_signal_share") == 1 for line in history):
        return (
            f"The adapter in {ending.output} has learned nothing: all answers to a prompt always had the same reward. "
            "Give partial rewards, or raise max_new_tokens if the answers were cut off."
        )
    if has_every_step and not any(
        line["learning_rate"] and line["grad_norm"] for line in history[: ending.result_step]
    ):
        steps = "every step" if is_last else f"every step up to its own, step {ending.result_step}"
        return (
            f"The adapter in {ending.output} has learned nothing: at {steps}, the learning rate or the gradient was "
            "0. Train for more steps than warmup_steps, with a learning_rate above 0."
        )
    return None


def write_run_model_card(
    ending: Ending, config: Config, setup: ModelSetup, data: Dataset, objective: Objective
) -> None:
    """It describes the result, which under keep_best may be an earlier step than the last."""
    steps = last_step(ending.history)
    line = ending.result_line
    facts = {
        "Data": ", ".join(without_folders(str(name)) for name in source_names(config.data)),
        "Objective": objective.title,
        "Rows": len(data.train),
        "Steps": steps if ending.result_step == steps else f"{ending.result_step}, the best of {steps}",
        "Batch size": config.global_batch_size,
        "Max length": setup.definition.max_length,
        "Learning rate": f"{config.learning_rate:g}, {config.lr_scheduler}",
        "Precision": dtype_name(setup.dtype),
    }
    if "reward" in line:
        facts["Last reward"] = f"{line['reward']:.4f}"
    elif line:
        facts["Last loss"] = f"{line['loss']:.4f}"
    if ending.scores and ending.result_score:
        facts[f"Validation {ending.result_score.name} before training"] = f"{ending.scores.before.value:.4f}"
    if score := ending.result_score or held_out_score(line):
        facts[f"Validation {score.name}"] = f"{score.value:.4f}"
    write_model_card(ending.output, setup.definition, facts)
