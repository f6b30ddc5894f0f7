"""`lorafleet generate`: an answer to one prompt, answers to a file of them, or a chat."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from engine.chat.encoder import ChatEncoder, Conversation
from engine.chat.fallbacks import Message, turn
from engine.config.result_settings import GenerateSettings
from engine.config.sources import source_names
from engine.data.prompts import encode_prompt
from engine.data.reading.files import suffix_of
from engine.data.reading.record import data_lines, place_of
from engine.data.rows import sources_of
from engine.data.saved_settings import saved_settings
from engine.errors import InputError
from engine.export.inference import RunOrModel, as_base
from engine.export.run_data import given_data, refuse_flags_for_data
from engine.parallel.ranks import join
from engine.text import printable
from engine.training.model import Model

log = logging.getLogger(__name__)

# A file's answers are printed after this many prompts, so that a long job that is stopped leaves most of its work.
_PROMPTS_AT_ONCE = 2048
# The plan has room for a chat of this many tokens. A longer one uses whatever memory is spare.
_PLANNED_CHAT_TOKENS = 2048


class _Prompt(NamedTuple):
    shown: str | list[Message]  # in the line of JSON
    ids: list[int]


def generate(name: str, settings: GenerateSettings) -> None:
    """Every rank calls it, and rank 0 prints."""
    command = join().per_node_first(lambda: _Generate(RunOrModel.open(name, settings), settings))
    try:
        if settings.data:
            command.answer_file()
        elif settings.prompt is not None:
            command.answer_prompt(settings.prompt)
        else:
            command.chat()
    except BrokenPipeError:  # as under `| head`
        if join().size > 1:
            raise  # which ends the other ranks
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Generate:
    def __init__(self, opened: RunOrModel, settings: GenerateSettings) -> None:
        self._opened = opened
        self._settings = settings
        self._ranks = join()
        self._encoder = ChatEncoder(opened.tokenizer)
        self._saved = saved_settings(opened.tokenizer)
        self._has_template = bool(opened.tokenizer.chat_template) and not settings.raw
        if settings.system and not self._has_template:
            raise InputError("--system needs a chat template, and none is in use. Put its text into --prompt.")
        system = self._saved.system_prompt if settings.system is None else settings.system
        self._system = [{"role": "system", "content": system}] if system and self._has_template else []
        if not settings.data:
            refuse_flags_for_data(settings)
            if self._saved.prompt_format:
                log.info("The adapter was trained on prompts of this form: %s", self._saved.prompt_format)

    def answer_prompt(self, text: str) -> None:
        ids = self._encode([turn("user", text)], "--prompt")
        with self._loaded(len(ids)) as model:
            self._stream(model, ids, call=0)

    def answer_file(self) -> None:
        prompts = self._ranks.on_first(self._read_prompts)
        cut_off = 0
        with self._loaded(max(len(prompt.ids) for prompt in prompts)) as model:
            for call, start in enumerate(range(0, len(prompts), _PROMPTS_AT_ONCE)):
                some = prompts[start : start + _PROMPTS_AT_ONCE]
                answers = [first for (first,) in model.generate([each.ids for each in some], **self._options(call))]
                cut_off += sum(not answer.stopped for answer in answers)
                if self._ranks.rank == 0:
                    for prompt, answer in zip(some, answers, strict=True):
                        print(_json_line({"prompt": prompt.shown, "answer": answer.text}), flush=True)
        if cut_off:
            log.warning("%d of %d answers were cut off at --max_new_tokens.", cut_off, len(prompts))

    def chat(self) -> None:
        """Without a chat template, each line is continued on its own."""
        history: list[Message] = []
        with self._loaded(_PLANNED_CHAT_TOKENS) as model:
            log.info("Write a message and press Enter. Ctrl-D ends the chat.")
            lines = _typed_lines()
            for call in count():
                line = self._ranks.on_first(lambda: next(lines, None))
                if line is None:
                    return
                try:
                    messages = self._within_context([*history, turn("user", line)])
                    answer = self._stream(model, self._encode(messages, "The message"), call=call)
                except InputError as error:
                    log.warning("%s", error)
                    continue
                if self._has_template:
                    history = [*messages, {"role": "assistant", "content": self._encoder.final_text(answer)}]

    @contextmanager
    def _loaded(self, longest_prompt: int) -> Iterator[Model]:
        model = self._opened.load(longest_prompt, self._settings.max_new_tokens)
        with as_base(model) if self._settings.base else nullcontext():
            yield model

    def _options(self, call: int) -> dict[str, Any]:
        """Each call of the sampler gets a seed of its own, beyond the range of --seed."""
        options = self._settings.model_dump(include={"max_new_tokens", "temperature", "top_p"})
        return options | {"seed": self._settings.seed + (call << 32)}

    def _stream(self, model: Model, ids: list[int], call: int) -> str:
        printer = _Printer(model.tokenizer)
        completion = model.stream(ids, lambda token: printer.put(torch.tensor([token])), **self._options(call))
        if self._ranks.rank == 0:
            printer.end()
        return completion.text

    def _encode(self, messages: list[Message], place: str) -> list[int]:
        ids = encode_prompt(self._encoder, Conversation([*self._system, *messages]), place, self._settings.raw)
        self._opened.check_prompt(ids, place)
        return ids

    def _within_context(self, messages: list[Message]) -> list[Message]:
        """The chat without as many of its oldest turns as it takes to leave room for an answer."""
        config = self._opened.definition.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None)
        while context and len(messages) > 1:
            length = len(self._encoder.encode_prompt([*self._system, *messages], "The chat"))
            if length + min(self._settings.max_new_tokens, context // 2) <= context:
                break
            log.warning("The chat exceeds the model's context of %d tokens, so its oldest turn is dropped.", context)
            messages = messages[2:]
        return messages

    def _read_prompts(self) -> list[_Prompt]:
        names = source_names(self._settings.data)
        if all(suffix_of(Path(name)) == ".txt" for name in names):
            files = [Path(source.name) for _, sources in sources_of(names) for source in sources]
            return [prompt for file in files for prompt in self._read_lines(file)]
        data = given_data(self._opened)
        if not self._has_template:
            data = data._replace(settings=data.settings.model_copy(update={"system_prompt": ""}))
        reader, rows = data.read_prompts(self._opened.tokenizer)
        prompts = []
        for row in rows:
            ids = reader.prompt_ids(row, self._settings.raw)
            self._opened.check_prompt(ids, f"{row.place}: the prompt")
            prompts.append(_Prompt(self._opened.tokenizer.decode(ids) if row.prompt is None else row.prompt, ids))
        return prompts

    def _read_lines(self, path: Path) -> list[_Prompt]:
        """Each line of a text file is taken as --prompt would be."""
        prompts: list[_Prompt] = []
        for number, line in enumerate(data_lines(path, self._settings.encoding), start=1):
            if len(prompts) == self._settings.max_rows:
                break
            if line.strip():
                text = line.removesuffix("\n")
                prompts.append(_Prompt(text, self._encode([turn("user", text)], place_of(str(path), 0, number))))
        if not prompts:
            raise InputError(f"{path} has no prompts. Write one on each line.")
        return prompts


class _Printer(transformers.TextStreamer):
    """Shows added tokens, but no character that would control the terminal."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text, sys.stdout.encoding), stream_end)


def _typed_lines() -> Iterator[str]:
    """The lines of the standard input that are not blank."""
    # multiprocessing gives a rank an empty sys.stdin, but leaves the descriptor open.
    with open(0, closefd=False, errors="replace") if join().size > 1 else nullcontext(sys.stdin) as stream:
        while True:
            if stream.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = stream.readline()
            if not line:
                return
            if line.strip():
                yield line.rstrip("\r\n")


def _json_line(values: dict[str, Any]) -> str:
    """Text in any script stays readable. What would control a terminal or break the line is escaped."""

    def escaped(found: re.Match[str]) -> str:
        is_safe = found[0] not in "\u2028\u2029" and printable(found[0], sys.stdout.encoding) == found[0]
        return found[0] if is_safe else json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f")

    return re.sub(r"[^ -~]", escaped, json.dumps(values, ensure_ascii=False))
