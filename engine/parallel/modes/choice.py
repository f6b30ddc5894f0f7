"""From an arrangement to the mode that carries it out."""

import importlib.util

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.model.generic.spec import GenericSpec
from engine.parallel.layout import ParallelLayout
from engine.parallel.modes.ddp import Ddp
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec

Mode = Ddp


def check_mode(settings: ModelSettings, spec: ModelSpec, ranks: int) -> None:
    name, stages, layers = settings.parallel, settings.pipeline_stages, spec.layers
    if isinstance(spec, GenericSpec):
        why = f"needs the fused block, which this model does not run on: {spec.reason}"
        if name == "pipeline" or stages != "auto":
            raise InputError(f"parallel: pipeline {why}. Use ddp, fsdp or a ZeRO mode, without pipeline_stages.")
        if settings.recompute == "offload":
            raise InputError(f"recompute: offload {why}. Use recompute: all.")
    if stages != "auto" and name not in ("auto", "pipeline"):
        raise InputError(f"pipeline_stages is set, but parallel is {name}. Leave it out, or use parallel: pipeline.")
    if stages == "auto":
        stages = ranks if name == "pipeline" else 1
    if stages not in (possible := possible_stages(layers, ranks)):
        cause = f"the model has only {layers} layers" if stages > layers else f"the rank count is {ranks}"
        raise InputError(
            f"pipeline_stages: {stages} stages are impossible, as {cause}. "
            f"Set pipeline_stages to {' or '.join(map(str, possible))}, or change the rank count."
        )


def check_installed(name: str) -> None:
    if name.startswith("zero") and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f'parallel: {name} needs DeepSpeed. Run pip install ".[deepspeed]" in lorafleet\'s folder, '
            "or use parallel: fsdp."
        )


def possible_stages(layers: int, ranks: int) -> list[int]:
    return [count for count in range(1, layers + 1) if ranks % count == 0]


def start_mode(layout: ParallelLayout, ranks: Ranks, spec: ModelSpec) -> Mode:
    """Each engine is imported only when it is asked for: they are slow to import, and DeepSpeed is optional."""
    if layout.name == "pipeline":
        from engine.parallel.modes.pipeline import Pipeline

        return Pipeline(ranks, spec, layout)
    if layout.name == "fsdp":
        from engine.parallel.modes.fsdp import Fsdp

        return Fsdp(ranks, spec, layout)
    if layout.name.startswith("zero"):
        from engine.parallel.modes.zero import Zero

        return Zero(ranks, spec, layout)
    return Ddp(ranks, spec, layout)
