"""The quick form of `lorafleet doctor`: what each rank finds out about its hardware and files before it loads."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.kernels import wanted_in_triton
from engine.kernels.selftest.results import CannotTest, failed_kernels
from engine.model.definition import ModelDefinition
from engine.parallel.ranks import Ranks
from engine.runs import identity
from engine.runs.checkpoints import digest

log = logging.getLogger(__name__)

# Paths may differ between nodes, since what they lead to is compared. The others decide nothing that ranks share.
_OWN_TO_A_RANK = {
    "model",
    "init_adapter",
    "add_tokens",
    "data",
    "eval_data",
    "chat_template",
    "cache_dir",
    "output_dir",
    "resume",
    "kernels",
    "report_to",
}
SAME_FILES = "Give every node the same files and the same command."


def check_same_model(ranks: Ranks, settings: ModelSettings, definition: ModelDefinition) -> None:
    if ranks.size == 1:
        return
    facts = {f"the key {key}": value for key, value in settings.model_dump(exclude=_OWN_TO_A_RANK).items()}
    facts["the model's config.json"] = identity.of_adapter(definition)["model_config"]
    facts["the tokenizer"] = digest(definition.tokenizer.get_vocab())
    facts["init_adapter"] = definition.stored and [definition.lora, identity.of_weights([definition.stored.file])]
    ranks.require_same(lambda: facts, SAME_FILES)


def check_same_weights(ranks: Ranks, definition: ModelDefinition) -> str:
    """Returns their fingerprint."""
    fingerprint = ranks.on_each(lambda: identity.of_weights(identity.weight_files(definition)))
    ranks.require_same(lambda: {"the model's weights": fingerprint}, SAME_FILES)
    if definition.stored and definition.stored.file.metadata.get("weights", fingerprint) != fingerprint:
        log.warning("init_adapter was trained on other weights than those of %s.", definition.source.name)
    return fingerprint


def with_tested_kernels(
    ranks: Ranks, gpus: Sequence[GpuProfile], settings: ModelSettings, dtype: torch.dtype
) -> list[GpuProfile]:
    """The GPUs, less the kernels that fail on them."""
    gpu, failed, untested = gpus[ranks.rank], {}, None
    if gpu.capability:
        try:
            names = wanted_in_triton(settings.kernels, gpu) - (set() if settings.quantize == "fp8" else {"fp8"})
            failed = failed_kernels(names, gpu, ranks.device, dtype)
        except CannotTest as error:  # such as on a GPU in exclusive mode
            untested = f"Rank {ranks.rank} ({gpu.name}): the kernels go untested, as their test cannot start: {error}."
    outcomes = ranks.gather((failed, untested))
    for rank, (its_failed, its_untested) in enumerate(outcomes):
        if its_untested:
            log.warning("%s", its_untested)
        if its_failed:
            problem = f"rank {rank} ({gpus[rank].name}): {describe_failures(its_failed)}"
            if settings.kernels == "triton":
                raise InputError(f"kernels: triton, but on {problem}. Use kernels: auto, which falls back to PyTorch.")
            log.warning("On %s. PyTorch twins run instead; `lorafleet doctor` tests again.", problem)
    return [
        replace(gpu, triton_kernels=gpu.triton_kernels - set(its_failed))
        for gpu, (its_failed, _) in zip(gpus, outcomes, strict=True)
    ]


def describe_failures(failed: dict[str, str]) -> str:
    by_reason = {reason: [name for name in failed if failed[name] == reason] for reason in failed.values()}
    return "; ".join(f"the self-test of {', '.join(names)} failed: {reason}" for reason, names in by_reason.items())
