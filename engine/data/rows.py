"""The entry points for reading data: from what the config names, in any known format, to tokenized rows."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any
from weakref import WeakSet

from engine.chat.choice import for_conversations, set_default_system, set_template
from engine.chat.encoder import ChatEncoder
from engine.config.schema import RunSettings, check
from engine.config.sources import InMemory, source_names, with_rows_marked
from engine.config.values import PathLike
from engine.data.cache import cached_token_file
from engine.data.duplicates import without_duplicates
from engine.data.packing import Group
from engine.data.reading.folders import TRAINING, listing
from engine.data.reading.record import no_rows
from engine.data.reading.sources import DataSource, find_sources, from_memory
from engine.data.saved_settings import save_settings, system_prompt_of
from engine.data.token_file import Rows
from engine.data.tokenizing.counts import TOO_LONG, TRUNCATED
from engine.data.tokenizing.prepare import Recipe
from engine.errors import InputError

log = logging.getLogger(__name__)
counts_log = log.getChild("counts")

# Each name that the user gave, with the files or data sets behind it.
NamedSources = list[tuple[str, list[DataSource]]]

# Tokenizers that have read conversations. If a program reads completions with one afterwards, its template must stay.
_have_read_conversations: WeakSet[Any] = WeakSet()


def read_examples(
    path: Any,
    tokenizer: Any,
    max_length: int = 2048,
    *,
    long_rows: str = "cut",
    drop_duplicates: bool = False,
    train_on_inputs: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: str | None = None,
    answer_format: str | None = None,
    encoding: str | None = None,
    cache_dir: PathLike | None = None,
) -> list[Group]:
    """Tokenize anything that the key `data` accepts. Rows with nothing to train on are dropped, and counts are logged.

    A preference pair becomes a tuple of its chosen and its rejected row, and a split conversation a tuple of its
    pieces. The chat template that gives these tokens stays on the tokenizer, so that it is saved with the adapter.
    So do the last call's system prompt, formats and columns.
    """
    values = {
        "model": "-",
        "data": path,
        "max_length": max_length,
        "long_rows": long_rows,
        "drop_duplicates": drop_duplicates,
        "train_on_inputs": train_on_inputs,
        "chat_template": chat_template or None,
        "chat_template_kwargs": chat_template_kwargs,
        "columns": columns,
        "system_prompt": system_prompt,
        "prompt_format": prompt_format,
        "answer_format": answer_format,
        "encoding": encoding,
        "cache_dir": cache_dir,
    }
    settings = check(RunSettings, with_rows_marked(values))
    fit_tokenizer(tokenizer, settings)
    rows = read_rows(sources_of(settings.data or ()), settings, tokenizer, settings.max_length)
    save_template(tokenizer, settings, [rows])
    return list(rows)


def fit_tokenizer(tokenizer: Any, settings: RunSettings) -> None:
    """Give the tokenizer the settings' chat template and end token, and check the settings that depend on it."""
    set_default_system(tokenizer, None)  # the rows get the system prompt as a message
    if settings.chat_template:
        set_template(tokenizer, settings.chat_template)
    if settings.eos_token:
        if settings.eos_token not in tokenizer.get_vocab():
            raise InputError(f"eos_token: the tokenizer has no {settings.eos_token}. List it in add_tokens too.")
        tokenizer.eos_token = settings.eos_token
    wanted = settings.deferred.bos_token
    if wanted not in (None, tokenizer.bos_token):
        raise InputError(
            f"special_tokens: bos_token is {wanted}, but the tokenizer's is {tokenizer.bos_token}. Remove it."
        )
    for name in settings.chat_template_kwargs or ():
        if not re.search(rf"\b{name}\b", str(tokenizer.chat_template)):
            log.warning("chat_template_kwargs: %s has no effect, as the chat template never reads it.", name)


def sources_of(names: Any, splits: Sequence[str] = TRAINING) -> NamedSources:
    return [
        (str(name), [from_memory(name, splits)] if isinstance(name, InMemory) else find_sources(name, splits))
        for name in source_names(names)
    ]


def recipe_of(settings: RunSettings, tokenizer: Any) -> Recipe:
    values = settings.model_dump(include={field.name for field in fields(Recipe)})
    return replace(Recipe(**values), system_prompt=system_prompt_of(settings, tokenizer))


def read_rows(named_sources: NamedSources, settings: RunSettings, tokenizer: Any, max_length: int) -> Rows:
    """Tokenize the sources, or find them in the cache, and log what was read, truncated and dropped."""
    recipe = replace(recipe_of(settings, tokenizer), max_length=max_length)
    token_file = cached_token_file([sources for _, sources in named_sources], tokenizer, recipe, settings.cache_dir)
    counts = token_file.counts
    title = ", ".join(name for name, _ in named_sources)
    if not counts.rows:
        raise no_rows(title)
    if not len(token_file.index):
        remedy = "Give rows with an answer or a text."
        if recipe.reads_prompts:
            remedy = "Give rows with a prompt, raise max_length, or lower max_new_tokens."
        elif counts.dropped.keys() & {TRUNCATED, TOO_LONG}:
            remedy = "Raise max_length."
        raise InputError(
            f"{title}: none of the {counts.rows:,} rows can be trained on: "
            f"{counts.why_dropped(token_file.sources)}. {remedy}"
        )
    counts_log.info("Read %s rows from %s.", f"{counts.rows:,}", listing(token_file.sources))
    if not settings.drop_duplicates:
        _warn_of_duplicates([source for _, sources in named_sources for source in sources])
    for remark in filter(None, [counts.losses(token_file.sources), *counts.remarks(token_file.sources)]):
        counts_log.warning("%s: %s", title, remark)
    rows = Rows(token_file)
    return without_duplicates(rows, title) if settings.drop_duplicates else rows


def _warn_of_duplicates(sources: Sequence[DataSource]) -> None:
    first_with_digest: dict[str, DataSource] = {}
    for source in sources:
        first = first_with_digest.setdefault(source.digest, source)
        if first is not source:
            counts_log.warning("%s has the same rows as %s, so they count twice.", source.name, first.name)


def save_template(tokenizer: Any, settings: RunSettings, row_sets: Sequence[Rows]) -> None:
    """Leave on the tokenizer all that a server needs to build the same prompts as these rows have."""
    _save_chat_template(tokenizer, settings, row_sets)
    save_settings(tokenizer, settings)


def _save_chat_template(tokenizer: Any, settings: RunSettings, row_sets: Sequence[Rows]) -> None:
    forms = {form for rows in row_sets for form in rows.token_file.counts.prompt_forms}
    encoder = ChatEncoder(tokenizer, settings.chat_template_kwargs)
    if "chat" in forms:
        if not for_conversations(tokenizer):
            log.warning(
                "The model has no chat template, so the Alpaca template is used (### Instruction, ### Response)."
            )
        encoder.save_template({need for rows in row_sets for need in rows.token_file.counts.template_needs})
        _have_read_conversations.add(tokenizer)
    if "completion" not in forms:
        return
    if tokenizer in _have_read_conversations:
        log.info("Prompt/completion rows are trained as plain text, so send such prompts as plain text, or with --raw.")
    else:
        encoder.save_completion_template()
        log.info(
            "Prompt/completion rows are trained as plain text, and the saved chat template formats prompts the same "
            "way. To apply the model's own chat template, pass --columns instruction=prompt."
        )
