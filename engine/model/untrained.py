"""Base models ship with tokens that only their instruct versions have learned. No adapter can tell those apart."""

import logging
from collections.abc import Sequence

from engine.model.blueprint import Blueprint
from engine.model.checkpoint import Checkpoint
from engine.model.skeleton import build_skeleton

log = logging.getLogger(__name__)

_ZERO = 1e-12  # Llama 3's are about 1e-21


def name_untrained_tokens(blueprint: Blueprint, tokens: Sequence[int]) -> None:
    spec, vocabulary = blueprint.spec, blueprint.vocabulary
    frozen = [token for token in tokens if token < vocabulary.stored and token not in vocabulary.trained]
    if not frozen or spec.embedding in blueprint.modules:
        return
    checkpoint = Checkpoint(blueprint.source.folder, build_skeleton(blueprint.config))
    rows = checkpoint.read(checkpoint.table_key(spec, spec.embedding, vocabulary.stored))[frozen]
    if empty := [token for token, row in zip(frozen, rows, strict=True) if row.float().abs().max() < _ZERO]:
        log.warning(
            "The chat template uses %s, whose embedding is all zero in this model, so it will not be learned properly. "
            "Set train_embeddings: all, or chat_template: alpaca, or use the model's instruct version.",
            ", ".join(blueprint.tokenizer.convert_ids_to_tokens(empty)),
        )
