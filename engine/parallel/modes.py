"""From the settings to a mode."""

from collections.abc import Sequence

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import CardProfile
from engine.model.spec import ModelSpec
from engine.parallel.ddp import Ddp
from engine.parallel.ranks import Ranks

Mode = Ddp


def choose_mode(settings: ModelSettings, ranks: Ranks, spec: ModelSpec, cards: Sequence[CardProfile]) -> Mode:
    """Each engine is imported only when it is asked for: they are slow to import, and DeepSpeed is optional."""
    name, stages = settings.parallel, settings.pipeline_stages
    if name == "pipeline" or (name == "auto" and stages != "auto"):
        from engine.parallel.pipeline import Pipeline

        return Pipeline(ranks, spec, ranks.size if stages == "auto" else stages)
    if stages != "auto":
        raise InputError(f"pipeline_stages is set, but parallel is {name}. Leave it out, or use parallel: pipeline.")
    if name == "fsdp":
        from engine.parallel.fsdp import Fsdp

        return Fsdp(ranks, spec, min(card.memory for card in cards))
    if name.startswith("zero"):
        from engine.parallel.zero import Zero

        return Zero(ranks, spec, stage=int(name[-1]))
    return Ddp(ranks, spec)
