"""What is said about a run when it has ended."""

import logging
import math
from pathlib import Path

from engine.config.schema import Config
from engine.config.values import source_names, without_folders
from engine.hardware.profile import dtype_name
from engine.objectives.interface import Objective
from engine.reporting.metrics import Metrics, last_step
from engine.reporting.model_card import write_model_card
from engine.training.loop.dataset import Dataset
from engine.training.setup.model_setup import ModelSetup

log = logging.getLogger(__name__)


def warn_if_useless(history: list[Metrics], output: Path) -> bool:
    """Warn if the adapter is broken or has learned nothing. Returns whether it has warned."""
    last = history[-1]
    if not all(math.isfinite(last.get(key, 0)) for key in ("loss", "eval_loss")):
        log.warning(
            "The last step's loss is NaN or infinite, so the adapter in %s is probably broken. "
            "Lower learning_rate, or use an earlier checkpoint.",
            output,
        )
        return True
    has_every_step = len(history) == last_step(history)
    if has_every_step and not any(line["learning_rate"] and line["grad_norm"] for line in history):
        log.warning(
            "The adapter in %s has learned nothing: at every step, the learning rate or the gradient was 0. "
            "Train for more steps than warmup_steps, with a learning_rate above 0.",
            output,
        )
        return True
    return False


def write_run_model_card(
    output: Path, config: Config, setup: ModelSetup, data: Dataset, objective: Objective, history: list[Metrics]
) -> None:
    last = history[-1]
    facts = {
        "Data": ", ".join(without_folders(str(name)) for name in source_names(config.data)),
        "Objective": objective.title,
        "Rows": len(data.train),
        "Steps": last_step(history),
        "Rows a step": config.global_batch_size,
        "Longest row": setup.definition.max_length,
        "Learning rate": f"{config.learning_rate:g}, {config.lr_scheduler}",
        "Computed in": dtype_name(setup.dtype),
        "Last loss": f"{last['loss']:.4f}",
    }
    if "eval_loss" in last:
        facts["Held-out loss"] = f"{last['eval_loss']:.4f}"
    write_model_card(output, setup.definition, facts)
