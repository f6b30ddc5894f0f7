import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import engine

ROWS = [
    {"instruction": "Café prices?", "input": "in €", "output": "“two”\nor three"},
    {"instruction": "say hello", "input": "", "output": "hello"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "array": json.dumps(ROWS, indent=2).encode(),
    "array on one line": json.dumps(ROWS).encode(),
    "objects over several lines": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "byte-order mark": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "windows-1252": LINES.encode("cp1252"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n  \n")).encode(),
    "no last newline": LINES.rstrip().encode(),
    "null input": LINES.replace('"input": ""', '"input": null').encode(),
    "absent input": LINES.replace('"input": "", ', "").encode(),
    "key case": LINES.replace('"instruction"', '"Instruction "').encode(),
}


def read(path, tokenizer, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.input_ids.tolist(), row.labels.tolist()) for row in engine.read_examples(path, tokenizer)]


@pytest.mark.parametrize("form", SAVED)
def test_any_way_of_saving_gives_the_clean_tokens(tmp_path, tokenizer, form):
    assert read(tmp_path / "rows.json", tokenizer, SAVED[form]) == read(tmp_path / "clean.jsonl", tokenizer, LINES)


@pytest.mark.parametrize("number", ["42", "1.50", "1e3"])
def test_a_number_as_an_answer_stays_as_written(tmp_path, tokenizer, number):
    row = '{"instruction": "how much?", "output": %s}'
    assert read(tmp_path / "a", tokenizer, row % number) == read(tmp_path / "b", tokenizer, row % f'"{number}"')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        (LINES + '{"text": "a"\n' + LINES, "line 3: not valid JSON"),
        (LINES + '{"text": "a}\n' + LINES, "line 3: not valid JSON"),
        ('[\n{"text": "a"},\n{"text": "b"},\n{"text" "c"}]', "line 4: not valid JSON"),
        (LINES + "\n7\n", r"row 3 \(line 4\): got 7"),
        ('{"question": "a"}', "row 1: cannot tell what to train on"),
        ('{"instruction": "a"}', "row 1: output is missing"),
        ('{"text": ["a"]}', "row 1: text is a list"),
        ('{"text": "\\ud83d"}', "half a Unicode character"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "message 1: unknown role.*'assistant'"),
        ('{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ('{"input_ids": [1, 2.5]}', "flat list of whole numbers"),
        ('{"input_ids": [1, -100]}', "negative"),
        ('{"input_ids": [1, 4294967297]}', "4294967297, which is no token id"),
        ("[" * 100_000, "nested hundreds of levels deep"),
        (LINES.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (LINES.encode() + LINES.encode("cp1252"), "line 3: the text is not valid Unicode"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_place(tmp_path, tokenizer, content, message):
    with pytest.raises(engine.InputError, match=f"rows.jsonl.*{message}"):
        read(tmp_path / "rows.jsonl", tokenizer, content)


KEYS = st.sampled_from(
    ["instruction", "input", "output", "history", "system", "messages", "role", "content", "tools", "text",
     "input_ids", "labels", "attention_mask"]
)  # fmt: skip
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["user", "assistant"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, VALUES, max_size=4).map(json.dumps) | st.binary(max_size=30))
def test_any_file_gives_rows_or_one_clear_error(tmp_path, tokenizer, content):
    try:
        rows = read(tmp_path / "rows.jsonl", tokenizer, content)
    except engine.InputError as error:
        rows = "rows.jsonl" in str(error)
    assert rows
