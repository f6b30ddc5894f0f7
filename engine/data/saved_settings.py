"""The settings that say how a run's rows were read, so that `eval` and `generate` can read a file in the same way.

They are a key of tokenizer_config.json. Like the chat template, they thus go wherever the tokenizer goes: into each
checkpoint, the adapter's folder, a merged model and the Hub.
"""

from typing import Any
from weakref import WeakKeyDictionary

from engine.chat.choice import set_default_system
from engine.config.formats import Format
from engine.config.schema import RunSettings, Settings, check
from engine.config.values import ColumnMap, Encoding

_KEY = "lorafleet"

# The system prompt that each tokenizer was loaded with. One that a program has only read rows with is not inherited.
_loaded_system_prompts: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


class SavedSettings(Settings):
    system_prompt: str | None = None
    prompt_format: Format | None = None
    answer_format: Format | None = None
    columns: ColumnMap = ()
    encoding: Encoding | None = None


def saved_settings(tokenizer: Any) -> SavedSettings:
    stored = tokenizer.init_kwargs.get(_KEY)
    keys = SavedSettings.model_fields
    values = {key: stored.get(key) for key in keys} if isinstance(stored, dict) else {}
    return check(SavedSettings, values, {key: f"tokenizer_config.json, {key}" for key in keys})


def system_prompt_of(settings: RunSettings, tokenizer: Any) -> str | None:
    """The settings', or else that of the init_adapter or the merged model that the tokenizer comes from."""
    inherited = _loaded_system_prompts.setdefault(tokenizer, saved_settings(tokenizer).system_prompt)
    chosen = inherited if settings.system_prompt is None else settings.system_prompt
    return chosen if chosen and chosen.strip() else None


def save_settings(tokenizer: Any, settings: RunSettings) -> None:
    """The system prompt also becomes the chat template's default, so that a server needs to know nothing of it."""
    system_prompt = system_prompt_of(settings, tokenizer)
    values = settings.model_dump(mode="json", include=set(SavedSettings.model_fields))
    values["system_prompt"] = system_prompt
    tokenizer.init_kwargs.pop(_KEY, None)
    if any(values.values()):
        tokenizer.init_kwargs[_KEY] = {key: value for key, value in values.items() if value}
    set_default_system(tokenizer, system_prompt)
