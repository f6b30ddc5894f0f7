"""From the keys `parallel` and `pipeline_stages` to the modes that they allow."""

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.model.spec import DecoderSpec
from engine.parallel.layout import ParallelLayout, possible_stages
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.fsdp import Fsdp
from engine.parallel.modes.mode import Mesh, Mode
from engine.parallel.modes.pipeline import Pipeline
from engine.parallel.modes.zero import Zero1, Zero2, Zero3
from engine.parallel.ranks import Ranks

_CLASSES: tuple[type[Mode], ...] = (Ddp, Fsdp, Pipeline, Zero1, Zero2, Zero3)
MODES = {mode.name: mode for mode in _CLASSES}


def start_mode(layout: ParallelLayout, ranks: Ranks, spec: DecoderSpec) -> Mode:
    return MODES[layout.name](ranks, spec, layout)


def requested_stages(settings: ModelSettings, ranks: int) -> int | None:
    """Of the pipeline that the settings ask for, if they do."""
    if settings.pipeline_stages != "auto":
        return settings.pipeline_stages
    return ranks if settings.parallel == Pipeline.name else None


def allowed_meshes(settings: ModelSettings, spec: DecoderSpec, ranks: int, node_size: int) -> list[Mesh]:
    """Simplest first. ZeRO is never chosen unasked: it is an optional package, and fsdp splits the same things."""
    if stages := requested_stages(settings, ranks):
        return [Mesh(Pipeline.name, stages)]
    modes = [Ddp] if settings.parallel == "auto" else [MODES[settings.parallel]]
    if settings.parallel == "auto" and ranks > 1 and not _asks_for_streaming(settings):
        modes.append(Fsdp)
    contexts = _possible_contexts(spec, ranks) if settings.context_parallel == "auto" else [settings.context_parallel]
    meshes = [
        mesh._replace(context=context)
        for context in contexts
        for mode in modes
        for mesh in mode.meshes(ranks, node_size)
    ]
    if settings.parallel == "auto" and 1 in contexts and spec.supports("parallel: pipeline"):
        meshes += [Mesh(Pipeline.name, count) for count in possible_stages(spec.layers, ranks)[1:]]
    return meshes


def uses_neighbour_links(settings: ModelSettings, ranks: int, node_size: int) -> bool:
    """Whether a plan may depend on them: they decide a pipeline's speed, and that of shards within a node."""
    return settings.parallel in ("auto", Pipeline.name) or node_size < ranks


def most_ranks(settings: ModelSettings, spec: DecoderSpec) -> int | None:
    """That the mode can use, if `pipeline_stages` is left to it."""
    return spec.layers if settings.parallel == Pipeline.name else None


def settings_of_every_mode(layers: int, ranks: int) -> dict[str, dict[str, object]]:
    """By name, the keys that ask for each mode that can run here on several ranks."""
    keys: dict[str, dict[str, object]] = {
        name: {"parallel": name} for name, mode in MODES.items() if not mode.missing_package()
    }
    if (stages := possible_stages(layers, ranks)[-1]) > 1:
        keys[Pipeline.name]["pipeline_stages"] = stages
    else:
        del keys[Pipeline.name]
    return keys


def check_mode(settings: ModelSettings, spec: DecoderSpec, ranks: int) -> None:
    if _asks_for_streaming(settings) and settings.parallel != "auto" and not MODES[settings.parallel].allows_streaming:
        raise InputError(
            f"offload_weights is set, but parallel is {settings.parallel}, which shards the weights over the GPUs. "
            "Leave one of the two out."
        )
    stages = requested_stages(settings, ranks)
    if settings.context_parallel not in ("auto", 1):
        _check_context(settings.context_parallel, spec, ranks, is_pipeline=stages is not None)
    if stages is None:
        return
    spec.require("parallel: pipeline", "Use ddp, fsdp or a ZeRO mode, without pipeline_stages.")
    if settings.parallel not in ("auto", Pipeline.name):
        raise InputError(
            f"pipeline_stages is set, but parallel is {settings.parallel}. Leave it out, or use parallel: pipeline."
        )
    possible = possible_stages(spec.layers, ranks)
    if stages not in possible:
        cause = f"the model has only {spec.layers} layers" if stages > spec.layers else f"the rank count is {ranks}"
        raise InputError(
            f"pipeline_stages: {stages} stages are impossible, as {cause}. "
            f"Set pipeline_stages to {' or '.join(map(str, possible))}, or change the rank count."
        )


def check_installed(name: str) -> None:
    if name != "auto" and (package := MODES[name].missing_package()):
        raise InputError(
            f'parallel: {name} needs the package {package}. Run pip install ".[{package}]" in lorafleet\'s folder, '
            "or use parallel: fsdp."
        )


def _asks_for_streaming(settings: ModelSettings) -> bool:
    return settings.offload_weights not in ("auto", "none", 0)


def _possible_contexts(spec: DecoderSpec, ranks: int) -> list[int]:
    return [size for size in spec.context_sizes if ranks % size == 0]


def _check_context(size: object, spec: DecoderSpec, ranks: int, is_pipeline: bool) -> None:
    spec.require("context_parallel", "Leave context_parallel out.")
    if is_pipeline:
        raise InputError(
            "context_parallel is set, but a pipeline cannot split rows. Leave it out, or use parallel: fsdp."
        )
    possible = _possible_contexts(spec, ranks)
    if size not in possible:
        raise InputError(
            f"context_parallel: got {size}. It must divide both the rank count, {ranks}, and the model's "
            f"{spec.context_sizes[-1]} heads. Set it to {' or '.join(map(str, possible))}, or change the rank count."
        )
