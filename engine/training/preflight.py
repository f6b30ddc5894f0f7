"""The quick form of `lorafleet doctor`: what each rank finds out about its hardware and files before it loads."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.profile import CardProfile
from engine.kernels import wanted_in_triton
from engine.kernels.verdicts import CannotTest, failed_kernels
from engine.model.blueprint import Blueprint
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


def check_same_model(ranks: Ranks, settings: ModelSettings, blueprint: Blueprint) -> None:
    if ranks.size == 1:
        return
    facts = {f"the key {key}": value for key, value in settings.model_dump(exclude=_OWN_TO_A_RANK).items()}
    facts["the model's config.json"] = identity.of_adapter(blueprint)["model_config"]
    facts["the tokenizer"] = digest(blueprint.tokenizer.get_vocab())
    facts["init_adapter"] = blueprint.stored and [blueprint.lora, identity.of_weights([blueprint.stored.file])]
    ranks.require_same(lambda: facts, SAME_FILES)


def check_same_weights(ranks: Ranks, blueprint: Blueprint) -> str:
    """Returns their fingerprint."""
    fingerprint = ranks.on_each(lambda: identity.of_weights(identity.weight_files(blueprint)))
    ranks.require_same(lambda: {"the model's weights": fingerprint}, SAME_FILES)
    if blueprint.stored and blueprint.stored.file.metadata.get("weights", fingerprint) != fingerprint:
        log.warning("init_adapter was trained on other weights than those of %s.", blueprint.source.name)
    return fingerprint


def with_tested_kernels(
    ranks: Ranks, cards: Sequence[CardProfile], settings: ModelSettings, dtype: torch.dtype
) -> list[CardProfile]:
    """The cards, less the kernels that fail on them."""
    card, failed, untested = cards[ranks.rank], {}, None
    if card.capability:
        try:
            names = wanted_in_triton(settings.kernels, card) - (set() if settings.quantize == "fp8" else {"fp8"})
            failed = failed_kernels(names, card, ranks.device, dtype)
        except CannotTest as error:  # such as on a card in exclusive mode
            untested = f"Rank {ranks.rank} ({card.name}): the kernels go untested, as their test cannot start: {error}."
    outcomes = ranks.gather((failed, untested))
    for rank, (its_failed, its_untested) in enumerate(outcomes):
        if its_untested:
            log.warning("%s", its_untested)
        if its_failed:
            problem = f"rank {rank} ({cards[rank].name}): {describe_failures(its_failed)}"
            if settings.kernels == "triton":
                raise InputError(f"kernels: triton, but on {problem}. Use kernels: auto, which falls back to PyTorch.")
            log.warning("On %s. PyTorch twins run instead; `lorafleet doctor` tests again.", problem)
    return [
        replace(card, triton_kernels=card.triton_kernels - set(its_failed))
        for card, (its_failed, _) in zip(cards, outcomes, strict=True)
    ]


def describe_failures(failed: dict[str, str]) -> str:
    by_reason = {reason: [name for name in failed if failed[name] == reason] for reason in failed.values()}
    return "; ".join(f"the self-test of {', '.join(names)} failed: {reason}" for reason, names in by_reason.items())
