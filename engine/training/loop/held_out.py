"""The validation scores that a run starts with, and the keys that depend on them."""

import logging
import math
from dataclasses import replace

from engine.config.schema import Config
from engine.errors import InputError
from engine.objectives.interface import Objective
from engine.reporting.metrics import Metrics, held_out_score
from engine.runs import checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.scores import Score, Scores
from engine.training.checkpointing.snapshot import load_weights
from engine.training.loop.dataset import Dataset
from engine.training.model import Model

log = logging.getLogger(__name__)

_FEWEST_EVALUATIONS_BY_DEFAULT = 10


def with_eval_steps(config: Config, data: Dataset) -> Config:
    """keep_best and early_stopping_patience need a validation set, and evaluations before the end."""
    if not config.keep_best and not config.early_stopping_patience:
        return config
    key, off = ("keep_best", "false") if config.keep_best else ("early_stopping_patience", "0")
    if not data.held_out:
        raise InputError(f"{key} needs a validation set. Set val_size or eval_data, or {key}: {off}.")
    if config.eval_steps:
        return config
    eval_steps = min(data.steps_per_epoch(config), max(data.steps(config) // _FEWEST_EVALUATIONS_BY_DEFAULT, 1))
    log.info("%s needs evaluations, so eval_steps is %d.", key, eval_steps)
    return config.model_copy(update={"eval_steps": eval_steps})


def basis_of(config: Config, data: Dataset, objective: Objective) -> str:
    """Validation scores can be compared only if this is the same."""
    return checkpoints.digest([data.held_out.digest(), config.dpo_beta, *objective.own_settings().values()])


def evaluate(model: Model, objective: Objective, data: Dataset, step: int) -> Score:
    """Every rank gets rank 0's numbers. Were they to round differently, one might stop or save alone."""
    objective.standing = objective.standing._replace(steps_done=step)
    metrics = objective.evaluate(model, data.held_out)
    return Score(step, model.ranks.gather(metrics)[0])


def starting_scores(
    config: Config, data: Dataset, model: Model, objective: Objective, saved: Saved | None, history: list[Metrics]
) -> Scores | None:
    """Call it while the model is as before step 1, and restore the checkpoint afterwards, as it may load weights."""
    stored = Scores.of(saved)
    if not data.held_out:
        return stored  # so that the best checkpoint stays
    basis = basis_of(config, data, objective)
    if saved and stored and stored.basis == basis:
        model.ranks.on_first(lambda: _warn_if_best_is_missing(saved))
        return stored

    if stored:
        log.info("The validation set or the objective's settings have changed, so the scores are measured again.")
    scores = Scores(basis, evaluate(model, objective, data, 0))
    log.info("Before training: eval %s %.4f", scores.before.name, scores.before.value)
    if saved:
        for candidate in model.ranks.on_first(lambda: _candidates_for_best(saved, history)):
            load_weights(candidate.folder, model)
            score = evaluate(model, objective, data, candidate.step)
            log.info("At step %d: eval %s %.4f", score.step, score.name, score.value)
            scores = scores.after(score)
    return replace(scores, evaluations_without_gain=0)


def _candidates_for_best(saved: Saved, history: list[Metrics]) -> list[Saved]:
    """The best checkpoint by the earlier scores, and the newest one if its step has been evaluated."""
    best_step = saved.best_step
    if best_step is None:
        # An earlier release names no best step, and may have deleted its checkpoint.
        on_disk = {saved.step, *map(checkpoints.step_of, checkpoints.listed(saved.folder.parent))}
        scored = [
            line for line in history if line["step"] in on_disk and math.isfinite(line.get("eval_loss", math.nan))
        ]
        best_step = int(min(scored, key=lambda line: line["eval_loss"])["step"]) if scored else None
    best = checkpoints.of_same_run(saved, best_step)
    candidates = [best] if best else []
    if held_out_score(history[-1]) and best_step != saved.step:
        candidates.append(saved)
    return candidates


def _warn_if_best_is_missing(saved: Saved) -> None:
    if saved.best_step is not None and not checkpoints.of_same_run(saved, saved.best_step):
        folder = checkpoints.folder_of(saved.folder.parent, saved.best_step)
        log.warning("%s is the best checkpoint so far, but it is missing or damaged. Copy it back if you can.", folder)
