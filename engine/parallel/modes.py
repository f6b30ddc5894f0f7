"""From the settings to a mode."""

from engine.config.schema import ModelSettings
from engine.model.spec import ModelSpec
from engine.parallel.ddp import Ddp
from engine.parallel.ranks import Ranks

Mode = Ddp


def choose_mode(settings: ModelSettings, ranks: Ranks, spec: ModelSpec) -> Mode:
    return Ddp(ranks, spec)
