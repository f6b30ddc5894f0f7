"""Data of any known format and shape -> examples."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any
from weakref import WeakSet

from engine.chat.choice import for_conversations, set_template
from engine.chat.encoder import ChatEncoder
from engine.config.schema import RunSettings, check
from engine.config.values import InMemory, PathLike, source_names, with_rows_marked
from engine.data.cache import cached_store
from engine.data.packing import Group
from engine.data.reading.folders import TRAINING, listing
from engine.data.reading.sources import DataSource, find_sources, from_memory
from engine.data.token_file import Rows
from engine.data.tokenizing.counts import TOO_LONG, TRUNCATED
from engine.data.tokenizing.prepare import Recipe
from engine.errors import InputError

log = logging.getLogger(__name__)
counts_log = log.getChild("counts")

Named = list[tuple[str, list[DataSource]]]  # the sources behind each name that the user gave

# A program may read conversations with a tokenizer, and completions afterwards.
_have_read_conversations: WeakSet[Any] = WeakSet()


def read_examples(
    path: Any,
    tokenizer: Any,
    max_length: int = 2048,
    *,
    train_on_inputs: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    cache_dir: PathLike | None = None,
) -> list[Group]:
    """Tokenize what the key `data` can be. Rows left with nothing to learn are dropped, and the counts are logged.

    A preference pair becomes a tuple of its chosen and its rejected row, and a split conversation one of its pieces.
    The chat template that gives these tokens stays on the tokenizer, so that it is saved with the adapter.
    """
    values = {
        "model": "-",
        "data": path,
        "max_length": max_length,
        "train_on_inputs": train_on_inputs,
        "chat_template": chat_template or None,
        "chat_template_kwargs": chat_template_kwargs,
        "columns": columns,
        "encoding": encoding,
        "cache_dir": cache_dir,
    }
    settings = check(RunSettings, with_rows_marked(values))
    fit_tokenizer(tokenizer, settings)
    rows = read_rows(sources_of(settings.data or ()), settings, tokenizer, settings.max_length)
    save_template(tokenizer, settings, [rows])
    return list(rows)


def fit_tokenizer(tokenizer: Any, settings: RunSettings) -> None:
    if settings.chat_template:
        set_template(tokenizer, settings.chat_template)
    if settings.eos_token:
        if settings.eos_token not in tokenizer.get_vocab():
            raise InputError(f"eos_token: the tokenizer has no {settings.eos_token}. List it in add_tokens too.")
        tokenizer.eos_token = settings.eos_token
    if (wanted := settings._deferred.bos_token) not in (None, tokenizer.bos_token):
        raise InputError(
            f"special_tokens: bos_token is {wanted}, but the tokenizer's is {tokenizer.bos_token}. Remove it."
        )
    for name in settings.chat_template_kwargs or ():
        if not re.search(rf"\b{name}\b", str(tokenizer.chat_template)):
            log.warning("chat_template_kwargs: %s has no effect, as the chat template never reads it.", name)


def sources_of(names: Any, splits: Sequence[str] = TRAINING) -> Named:
    return [
        (str(name), [from_memory(name, splits)] if isinstance(name, InMemory) else find_sources(name, splits))
        for name in source_names(names)
    ]


def read_rows(named: Named, settings: RunSettings, tokenizer: Any, max_length: int) -> Rows:
    values = settings.model_dump(include={field.name for field in fields(Recipe)})
    recipe = replace(Recipe(**values), max_length=max_length)
    store = cached_store([sources for _, sources in named], tokenizer, recipe, settings.cache_dir)
    counts = store.counts
    title = ", ".join(name for name, _ in named)
    if not counts.rows:
        raise InputError(f"{title} has no rows. Give a file with one JSON object a line, or a table with a header.")
    if not len(store.index):
        is_length = counts.dropped.keys() & {TRUNCATED, TOO_LONG}
        remedy = "Raise max_length." if is_length else "Give rows with an answer or a text."
        raise InputError(
            f"{title}: none of the {counts.rows:,} rows can be trained on: "
            f"{counts.why_dropped(store.sources)}. {remedy}"
        )
    counts_log.info("Read %s rows from %s.", f"{counts.rows:,}", listing(store.sources))
    first_with: dict[str, DataSource] = {}
    for source in (source for _, sources in named for source in sources):
        if (first := first_with.setdefault(source.digest, source)) is not source:
            counts_log.warning("%s has the same rows as %s, so they count twice.", source.name, first.name)
    for remark in filter(None, [counts.losses(store.sources), *counts.remarks(store.sources)]):
        counts_log.warning("%s: %s", title, remark)
    return Rows(store)


def save_template(tokenizer: Any, settings: RunSettings, parts: Sequence[Rows]) -> None:
    """Leave on the tokenizer the template with which a server builds prompts like those of these rows."""
    forms = {form for rows in parts for form in rows.store.counts.prompt_forms}
    encoder = ChatEncoder(tokenizer, settings.chat_template_kwargs)
    if "chat" in forms:
        if not for_conversations(tokenizer):
            log.warning("The model has no chat template, so rows get the default: ### Instruction, then ### Response.")
        encoder.save_template({need for rows in parts for need in rows.store.counts.template_needs})
        _have_read_conversations.add(tokenizer)
    if "completion" not in forms:
        return
    if tokenizer in _have_read_conversations:
        log.info("Prompt and completion rows get no chat template, so send such prompts as plain text, or with --raw.")
    else:
        encoder.save_completion_template()
        log.info(
            "Prompt and completion rows get no chat template, and the saved one joins the turns in the same way. "
            "To make conversations of them, pass --columns instruction=prompt."
        )
