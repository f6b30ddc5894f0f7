"""The config and the tokenizer of a merged model, changed to what llama.cpp's converter reads correctly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.chat.choice import adds_bos
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.sentencepiece_model import sentencepiece_model
from engine.export.result import TrainedAdapter
from engine.families.served.converter import READ_AS_SENTENCEPIECE, adapt_config, tokenizer_fields
from engine.families.served.white_space import has_space_only_at_start
from engine.text import read_json_object, write_json


def adapt_for_converter(folder: Path, result: TrainedAdapter, chat: ServedChat) -> None:
    family = result.definition.config.get_text_config().model_type
    pieces_file = folder / "tokenizer.model"
    lacks_pieces = family in READ_AS_SENTENCEPIECE and not pieces_file.exists()
    if lacks_pieces and (pieces := sentencepiece_model(result.tokenizer)):
        pieces_file.write_bytes(pieces)
    with editing(folder / "tokenizer_config.json") as config:
        _adapt_tokenizer_config(config, result.tokenizer, chat)
        config.update(tokenizer_fields(family, is_sentencepiece=pieces_file.exists()))
    with editing(folder / "config.json") as config:
        config.pop("auto_map", None)
        adapt_config(config)


def _adapt_tokenizer_config(config: dict[str, Any], tokenizer: Any, chat: ServedChat) -> None:
    config.pop("auto_map", None)
    # Without this key, each server would guess.
    config["add_bos_token"] = adds_bos(tokenizer)
    if chat.template and has_space_only_at_start(tokenizer):
        config["add_prefix_space"] = False
    if chat.stop_tokens:
        config["eos_token"] = chat.stop_tokens[0]
    if chat.template:
        config["chat_template"] = chat.template.source
    if isinstance(tokenizer.chat_template, dict) and chat.template:
        templates = tokenizer.chat_template | {"default": chat.template.source}
        config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    # Beside a tokenizer.model, the converter learns of added tokens only from this key, which transformers omits.
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {id_: token.__getstate__() for id_, token in added.items()}
    for token in config["added_tokens_decoder"].values():
        # A server prints a token that is not special, even the one at which it stops.
        token["special"] = token["special"] or token["content"] in chat.stop_tokens
    # For Gemma 4, it takes a token for a control token only if the config names it.
    special = [token["content"] for token in config["added_tokens_decoder"].values() if token["special"]]
    config["extra_special_tokens"] = special


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    value = read_json_object(path)
    yield value
    write_json(path, value)
