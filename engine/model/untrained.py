"""Tokens that the base has never learned, such as the control tokens of its instruct version.

Their embedding rows are near zero, so no adapter can tell them apart. The rows themselves have to train.
"""

import logging
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from engine.config.schema import ModelSettings
from engine.config.values import tokens_to_add
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.weights.base import BaseWeights
from engine.weights.skeleton import build_skeleton

log = logging.getLogger(__name__)

_NEAR_ZERO = 0.01  # of a typical row's norm
_ROWS_AT_A_TIME = 1024
_NAMED_TOKENS = 8  # in one message


def rows_to_train(definition: ModelDefinition, settings: ModelSettings, occurring: Iterable[int]) -> list[int]:
    """The unlearned ones among these tokens and those of add_tokens, if `train_embeddings: auto` trains them."""
    tokenizer = definition.tokenizer
    listed = tokenizer.convert_tokens_to_ids(tokens_to_add(settings.add_tokens))
    tokens = unlearned(definition, {*occurring, *listed})
    if not tokens:
        return []
    problem = f"The base model has untrained tokens, whose embeddings are near zero: {names_of(definition, tokens)}."
    if settings.train_embeddings != "auto":
        log.warning("%s With train_embeddings: %s they stay untrained.", problem, settings.train_embeddings)
        return []
    spec = definition.spec
    if any(module in definition.modules for module in spec.embeddings):
        raise InputError(
            f"{problem} PEFT cannot store trained rows together with an adapter on the embedding or the LM head. "
            "Take that out of lora_target_modules, or set train_embeddings: none to leave the rows as they are."
        )
    if spec.head_bias:
        raise InputError(
            f"{problem} They cannot train, as the LM head has a bias. Use other tokens, such as those of "
            "chat_template: alpaca, or set train_embeddings: none to leave the rows as they are."
        )
    log.warning(
        "%s Their embeddings will be trained too. vLLM cannot load such an adapter, so run `lorafleet merge` before "
        "serving.",
        problem,
    )
    return tokens


def unlearned(definition: ModelDefinition, tokens: Collection[int]) -> list[int]:
    """Those of these tokens whose row in the embedding or the LM head is near zero, and is not trained in this run."""
    spec = definition.spec
    vocabulary = definition.vocabulary
    if vocabulary.all_trained:
        return []
    frozen = set(tokens) - {*vocabulary.trained, *_only_padding(definition)}
    base = BaseWeights(definition.source.folder, build_skeleton(definition.config))
    found: set[int] = set()
    for module in spec.embedding_owners:
        if module not in definition.modules:
            found.update(_near_zero(definition.embedding_reader(base, module)(), frozen))
    return sorted(found)


def template_tokens(definition: ModelDefinition) -> list[int]:
    """The control tokens that the chat template names."""
    tokenizer = definition.tokenizer
    template = str(tokenizer.chat_template or "")
    named = [id_ for token, id_ in tokenizer.get_added_vocab().items() if token in template]
    if "eos_token" in template and tokenizer.eos_token:
        named.append(tokenizer.eos_token_id)
    return named


def names_of(definition: ModelDefinition, tokens: list[int]) -> str:
    """The first few of these tokens, for a message."""
    names = definition.tokenizer.convert_ids_to_tokens(tokens[:_NAMED_TOKENS])
    more = f" and {len(tokens) - len(names):,} more" if len(tokens) > len(names) else ""
    return ", ".join(name or f"token {id_}" for name, id_ in zip(names, tokens, strict=False)) + more


def _only_padding(definition: ModelDefinition) -> list[int]:
    """The padding token, unless it has another use. Its row is zero by design, and then does not matter."""
    padding = definition.spec.padding_id
    has_other_use = padding in (definition.tokenizer.eos_token_id, *template_tokens(definition))
    return [] if padding is None or has_other_use else [padding]


def _near_zero(weight: Tensor, tokens: Collection[int]) -> list[int]:
    sample = weight[:: max(len(weight) // _ROWS_AT_A_TIME, 1)]
    typical_norm = sample.float().norm(dim=1).median()
    ids = torch.tensor(sorted(token for token in tokens if token < len(weight)), dtype=torch.int64, device="cpu")
    found = []
    for chunk in ids.split(_ROWS_AT_A_TIME):
        norms = weight[chunk].float().norm(dim=1)
        found += chunk[norms < _NEAR_ZERO * typical_norm].tolist()
    return found
