"""Writing rows, reading them back, and seeing what is trained on."""

from itertools import groupby

import engine
from tests.support import tiny


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def read(tmp_path, tokenizer, *rows, **settings):
    return engine.read_examples(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer, **settings)


def tokens_of(source, tokenizer, **settings):
    return [
        (row.input_ids.tolist(), row.labels.tolist()) for row in engine.read_examples(source, tokenizer, **settings)
    ]


def targets(example, tokenizer):
    runs = groupby(example.labels.tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(ids)) for is_target, ids in runs if is_target]


def user(text):
    return {"role": "user", "content": text}


def answer(text, *calls, why=None):
    """Templates look for the reasoning under one of two keys."""
    reasoning = {"reasoning_content": why, "thinking": why} if why else {}
    return {"role": "assistant", "content": text} | reasoning | ({"tool_calls": list(calls)} if calls else {})


def call(name, number=1):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}


def result(text, number=1):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": text}


def pieces_of(row):
    return row if isinstance(row, tuple) else (row,)
