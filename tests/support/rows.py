"""Writing rows, reading them back, and seeing what is labelled."""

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
