"""Data of any known format and shape -> examples."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from engine.config.schema import RunSettings, check
from engine.config.values import PathLike
from engine.data.cache import cached_store
from engine.data.counts import TRUNCATED
from engine.data.packing import Group
from engine.data.prepare import Recipe
from engine.data.sources import TRAINING, find_sources, several
from engine.data.store import Rows
from engine.data.template import DEFAULT_TEMPLATE, set_template
from engine.errors import InputError

log = logging.getLogger(__name__)


def read_examples(
    path: PathLike | Sequence[PathLike],
    tokenizer: Any,
    max_length: int = 2048,
    *,
    train_on_inputs: bool = False,
    chat_template: str | None = None,
    columns: Mapping[str, str] | None = None,
    cache_dir: PathLike | None = None,
) -> list[Group]:
    """Tokenize what the key `data` can name. Rows left with nothing to learn are dropped, and the counts are logged.

    A preference pair becomes a tuple of its chosen and its rejected row.
    The chat template that was used stays on the tokenizer, so that it is saved with the adapter.
    """
    values = {
        "model": "-", "data": path, "max_length": max_length, "train_on_inputs": train_on_inputs,
        "chat_template": chat_template or None, "columns": columns, "cache_dir": cache_dir,
    }  # fmt: skip
    settings = check(RunSettings, values)
    fit_tokenizer(tokenizer, settings)
    return list(read_rows(settings.data or (), settings, tokenizer, settings.max_length))


def fit_tokenizer(tokenizer: Any, settings: RunSettings) -> None:
    if settings.chat_template:
        set_template(tokenizer, settings.chat_template)
    if settings.eos_token:
        if settings.eos_token not in tokenizer.get_vocab():
            raise InputError(f"eos_token: the tokenizer has no {settings.eos_token}. List it in add_tokens too.")
        tokenizer.eos_token = settings.eos_token
    if (wanted := settings._unsettled.bos_token) not in (None, tokenizer.bos_token):
        raise InputError(
            f"special_tokens: bos_token is {wanted}, but the tokenizer's is {tokenizer.bos_token}. Remove it."
        )


def read_rows(
    names: str | Sequence[str], settings: RunSettings, tokenizer: Any, max_length: int, splits: Sequence[str] = TRAINING
) -> Rows:
    recipe = Recipe(
        max_length, settings.train_on_inputs or settings.objective == "pretrain", settings.columns, settings.max_rows
    )
    names, had_template = several(names), bool(tokenizer.chat_template)
    store = cached_store([find_sources(name, splits) for name in names], tokenizer, recipe, settings.cache_dir)
    counts, title = store.counts, ", ".join(names)
    if not counts.rows:
        raise InputError(f"{title} has no rows. Give a file with one JSON object a line, or a table with a header.")
    if not len(store.index):
        remedy = "Raise max_length." if TRUNCATED in counts.dropped else "Give rows with an answer or a text."
        raise InputError(
            f"{title}: none of the {counts.rows:,} rows can be trained on: "
            f"{counts.why_dropped(store.sources)}. {remedy}"
        )
    if counts.uses_template and not had_template:
        tokenizer.chat_template = DEFAULT_TEMPLATE
        log.warning("The model has no chat template, so rows get the default: ### Instruction, then ### Response.")
    if losses := counts.losses(store.sources):
        log.warning("%s: %s", title, losses)
    for remark in counts.remarks():
        log.info("%s: %s", title, remark)
    return Rows(store, chosen_only=settings.objective in ("sft", "pretrain"))
