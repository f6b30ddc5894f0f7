"""Translating the keys that send something elsewhere: metrics to a tracker, and the adapter to the Hub."""

import shlex

from engine.config.other_tools.draft import ConfigDraft, canonical
from engine.config.schema import Config
from engine.config.sources import HUB_NAME
from engine.config.values import as_list, listed

_TRACKERS = ("tensorboard", "wandb", "mlflow")
_OTHER_TRACKERS = ("all", "swanlab", "trackio", "comet_ml", "neptune", "clearml", "dvclive", "dagshub", "codecarbon")


def translate_trackers(draft: ConfigDraft) -> None:
    names = listed(as_list(draft.ours.get("report_to")))
    if others := [name for name in names if name in _OTHER_TRACKERS]:
        draft.ours["report_to"] = [name for name in names if name not in others]
        draft.ignore(f"report_to: {','.join(others)}", f"name any of {', '.join(_TRACKERS)}")
    wanted = {name: f"use_{name}" for name in _TRACKERS if draft.is_on(f"use_{name}")}
    if "wandb_project" in draft.foreign:
        wanted["wandb"] = "wandb_project"
        draft.rename("wandb_project", "report_project")
    # W&B would use its own settings, and upload what the config means to keep local.
    if canonical(draft.foreign.get("wandb_mode")) in ("offline", "disabled") and "wandb" in wanted:
        del wanted["wandb"]
        draft.ignore("wandb_mode", "W&B stays off; for an offline run, use `wandb offline` and report_to: wandb")
    if wanted and "report_to" not in draft.ours:
        draft.replace("report_to", list(wanted), ", ".join(wanted.values()))
    elif wanted:
        draft.ignore(", ".join(wanted.values()), "report_to names the trackers")


def explain_publishing(draft: ConfigDraft) -> None:
    """A copied config may name someone else's repository, and the other tools' default may be a public one."""
    repository = str(draft.foreign.get("hub_model_id"))
    if HUB_NAME.fullmatch(repository):
        folder = shlex.quote(str(draft.ours.get("output_dir", Config.model_fields["output_dir"].default)))
        command = f"lorafleet publish {folder} {repository}"
        draft.ignore("hub_model_id", f"a run uploads nothing; afterwards, `{command}` does, privately")
