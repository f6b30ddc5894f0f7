import json
import re

import pytest

from engine.cli import data
from tests.support import tiny
from tests.support.rows import tokens_of

MARKUP = "[bold red]a[/] [/nothing] :smile: \x1b[2J\x1b]0;title\x07"
ROWS = [{"question": "say one", "answer": MARKUP}, {"question": "q " * 99, "answer": "a"}, {"text": "one two"}]


@pytest.fixture
def flags(base, tmp_path):
    return [
        "--model",
        str(base),
        "--data",
        str(tiny.write_jsonl(tmp_path / "[b]rows.jsonl", ROWS)),
        "--max_length",
        "90",
    ]


def test_rows_lengths_and_counts(flags, capsys):
    data.run(flags)
    shown = capsys.readouterr().out
    assert "assistant\n[[[bold red]a[/] [/nothing] :smile: \\x1b[2J\\x1b]0;title\\x07<|im_end|>]]\n" in shown
    assert "\x1b" not in shown
    assert sum(map(int, re.findall(r"\d+ - \d+ +(\d+)", shown))) == 2
    assert re.search(r"Read 3 rows from \S+\[b\]rows.jsonl. Row formats: 2 instruction, 1 text", shown)
    assert re.search(r"Dropped: 1 had no token to train on within max_length 90 \(first \S+, row 2\)", shown)


def test_on_a_terminal_only_the_highlight_is_an_escape(flags, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    data.run(flags)
    shown = capsys.readouterr().out
    assert "\x1b[30;42m[bold red]a[/] [/nothing] :smile: \\x1b[2J" in shown
    assert set(re.findall("\x1b.*?m", shown)) == {"\x1b[30;42m", "\x1b[1m", "\x1b[0m"}


def test_json(flags, tokenizer, capsys):
    data.run([*flags, "--json"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["input_ids"], line["labels"]) for line in lines] == tokens_of(flags[3], tokenizer, max_length=90)
