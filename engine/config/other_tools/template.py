"""Translating the choice of a chat template, and its variables."""

from contextlib import suppress

from engine.config.other_tools.draft import ConfigDraft, canonical
from engine.config.other_tools.keys import COMPUTED
from engine.config.values import as_variables


def translate_template(draft: ConfigDraft) -> None:
    name = canonical(draft.ours.get("chat_template"))
    if name == "default" and draft.origins["chat_template"] == "template":
        draft.replace("chat_template", "human_assistant", "template")
        draft.defaults.add("chat_template")  # so that a resumed run keeps the template that it started with
    if name.startswith("tokenizer_default") or (name == "jinja" and "chat_template_jinja" in draft.foreign):
        draft.ignore(draft.origins["chat_template"], "this is already what lorafleet does")
        draft.unset("chat_template")
    draft.rename("chat_template_jinja", "chat_template")
    if draft.is_on(key := "tokenizer_use_mistral_common"):
        # mistral-common has the format in its code. Naming the template refuses a model that lacks one.
        if "chat_template" in draft.ours:
            draft.ignore(key, "chat_template gives the format")
        else:
            draft.replace("chat_template", "mistral", key)
    _translate_variables(draft)


def _translate_variables(draft: ConfigDraft) -> None:
    """LLaMA-Factory's keys for reasoning have the names that templates give their variables."""
    key = "chat_template_kwargs"
    for name in COMPUTED[key].split():
        is_on = draft.take_switch(name)
        if is_on is not None:
            with suppress(ValueError):  # the schema reports a bad chat_template_kwargs
                draft.replace(key, {name: is_on} | as_variables(draft.ours.get(key, {})), name)
