import csv
import gzip
import io
import json
import pickle
import resource

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import ipc, parquet

import engine
from engine.config.values import COLUMN_NAMES, MESSAGE_NAMES
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.rows import chat, targets, tokens_of

ROWS = [
    {"instruction": "Café prices, in short; or not?", "input": "in €", "output": '“two”\nor "three"'},
    {"instruction": "say hello", "input": "", "output": "hello"},
    *({"instruction": "NA", "input": "null", "output": cell} for cell in ("NA", "null", "007", "1.50", "42", "=1+1")),
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows=ROWS, delimiter=",", header=None, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return out.getvalue()


def as_arrow(writer, rows=ROWS):
    data = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    out = io.BytesIO()
    with writer(out, data.schema) as file:
        file.write_table(data)
    return out.getvalue()


CSV = as_csv()
SAVED = {
    "array.jsonl": json.dumps(ROWS, indent=2),
    "array on one line.json": json.dumps(ROWS),
    "lines.json": LINES,
    "objects over several lines.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "last comma.json": json.dumps(ROWS)[:-1] + ",]",
    "blank lines.jsonl": "\n{}\n" + LINES.replace("\n", "\n  \n"),
    "no last newline.jsonl": LINES.rstrip(),
    "null input.jsonl": LINES.replace('"input": ""', '"input": null'),
    "NaN input.jsonl": LINES.replace('"input": ""', '"input": NaN'),
    "absent input.jsonl": LINES.replace('"input": "", ', ""),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"42"', "42"),
    "key case.jsonl": LINES.replace('"instruction"', '"Instruction "'),
    "joined files.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "plain.csv": CSV,
    "plain.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t"),
    "semicolons.csv": as_csv(delimiter=";"),
    "sep line.csv": "sep=;\n" + as_csv(delimiter=";"),
    "unusual sep line.csv": "sep=~\n" + as_csv(delimiter="~"),
    "all quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "header case.csv": as_csv(header=[" Instruction", "INPUT ", "Output"]),
    "spaces.csv": "".join(
        ", ".join('"' + c.replace('"', '""') + '"' for c in r) + "\n" for r in csv.reader(io.StringIO(CSV))
    ),
    "blank rows.csv": "\n" + CSV.replace("hello\n", "hello\n\n,,\n") + " \n",
    "title.csv": "Training data, second try,\ntext\n,,\n" + CSV,
    "index column.csv": as_csv([{"": number, **row, " ": ""} for number, row in enumerate(ROWS)]),
    "joined files.csv": as_csv(ROWS[:2]) + "\ufeff" + as_csv(ROWS[2:]),
    "excel unicode.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "rows.parquet": as_arrow(parquet.ParquetWriter),
    "stream.arrow": as_arrow(ipc.new_stream),
    "file.arrow": as_arrow(ipc.new_file),
    "rows.parquet.gz": gzip.compress(as_arrow(parquet.ParquetWriter)),
}
for suffix, clean in {"jsonl": LINES, "csv": CSV}.items():
    SAVED |= {f"{name}.{suffix}": clean.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")}
    SAVED |= {f"crlf.{suffix}": clean.replace("\n", "\r\n"), f"cr.{suffix}": clean.replace("\n", "\r")}
    SAVED[f"packed.{suffix}.gz"] = gzip.compress(clean.encode())


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def read(path, tokenizer, content, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tokens_of(path, tokenizer, cache_dir=path.parent, **settings)


@pytest.mark.parametrize("name", SAVED)
def test_any_way_of_saving_gives_the_clean_tokens(tmp_path, tokenizer, name):
    assert read(tmp_path / name, tokenizer, SAVED[name]) == read(tmp_path / "clean.jsonl", tokenizer, LINES)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt"])
@pytest.mark.parametrize(("encoding", "words"), [("cp1251", "Как дела"), ("cp1252", "déjà vu"), ("shift_jis", "元気")])
def test_a_code_page_is_never_guessed(tmp_path, tokenizer, suffix, encoding, words):
    line = json.dumps({"text": words}, ensure_ascii=False)
    content = '{"text": "a"}\n' + line if suffix == "jsonl" else f"text\n{words}"
    clean = read(tmp_path / f"clean.{suffix}", tokenizer, content)
    path = tmp_path / f"rows.{suffix}"
    with pytest.raises(engine.InputError, match=f"rows.{suffix}, line 2: .*set encoding"):
        read(path, tokenizer, content.encode(encoding))
    # One setting serves all of a run's files, also those that say or show that they are Unicode.
    for actual in (encoding, "utf-8", "utf-16"):
        assert read(path, tokenizer, content.encode(actual), encoding=encoding) == clean


def growth_until_refused(path):
    tokenizer = tiny.make_tokenizer()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(engine.InputError, match="the row is over the limit"):
        engine.read_examples(path, tokenizer)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def test_a_small_file_that_unpacks_to_gigabytes_is_refused_before_it_does(tmp_path):
    column = pyarrow.DictionaryArray.from_arrays([0] * 200, ["a" * (17 << 20)])
    parquet.write_table(
        pyarrow.table({"text": column}), tmp_path / "rows.parquet", compression="zstd", store_schema=False
    )
    assert (tmp_path / "rows.parquet").stat().st_size < 10_000
    assert run_ranks(1, growth_until_refused, tmp_path / "rows.parquet")[0] < 1 << 30


def test_cells_stay_text(tmp_path, tokenizer):
    (tmp_path / "rows.csv").write_text(CSV, encoding="utf-8")
    found = [targets(row, tokenizer) for row in engine.read_examples(tmp_path / "rows.csv", tokenizer)]
    assert found == [[row["output"] + "<|im_end|>"] for row in ROWS]


def test_conversations_in_cells_and_in_columns_of_structs(tmp_path, tokenizer):
    def calling(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [*chat("q"), {"role": "assistant", "tool_calls": [call]}]}

    rows = [calling({"a": 1.5}), calling({"b": "c"}), {"messages": chat("q", "a")}]
    clean = read(tmp_path / "clean.json", tokenizer, json.dumps(rows))
    assert read(tmp_path / "a.parquet", tokenizer, as_arrow(parquet.ParquetWriter, rows)) == clean
    assert read(tmp_path / "a.csv", tokenizer, as_csv([{"messages": json.dumps(r["messages"])} for r in rows])) == clean


def test_one_column_keeps_its_commas(tmp_path, tokenizer):
    clean = read(tmp_path / "clean.jsonl", tokenizer, '{"text": "a, b"}\n{"text": "c; d"}')
    assert read(tmp_path / "rows.csv", tokenizer, 'Text\na, b\n"c; d"\n') == clean


def test_plain_text_is_one_document_and_none_of_it_is_lost(tmp_path, tokenizer):
    short = "[Chapter 1]\n\none, two\nthree\n"
    as_one_row = read(tmp_path / "a.json", tokenizer, json.dumps({"text": short}))
    assert read(tmp_path / "a.txt", tokenizer, short) == as_one_row
    book = "one two three\n\n" * 20_000 + "four " * 70_000
    learned = [token for ids, _ in read(tmp_path / "book.txt", tokenizer, book) for token in ids[1:]]
    assert tokenizer.decode(learned, skip_special_tokens=True) == book


HUGE = "a" * (17 << 20)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("jsonl", "", "has no rows"),
        ("jsonl", LINES + '{"text": "a"\n' + LINES, "line 9: not valid JSON"),
        ("jsonl", LINES + '{"text": "a}\n' + LINES, "line 9: not valid JSON"),
        ("json", '[\n{"text": "a"},\n{"text": "b"},\n{"text" "c"}]', "line 4: not valid JSON"),
        ("json", '[\n{\n"text" "c"}]', "line 3: not valid JSON"),
        ("json", '[\n{"text": "a"},\n', "the array of line 1 never ends"),
        ("jsonl", LINES + "\n7\n", r"row 9 \(line 10\): got 7"),
        ("jsonl", '{"title": "a"}', "row 1: cannot tell what to train on"),
        ("jsonl", '{"instruction": "a"}', "row 1: output is missing"),
        ("jsonl", '{"text": ["a"]}', "row 1: text is a list"),
        ("jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' is there twice"),
        ("jsonl", '{"text": "a", "Text": "b"}', "row 1: 'text' and 'Text' count as one column"),
        ("jsonl", '{"text": "\\ud83d"}', "half a Unicode character"),
        ("jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "message 1: unknown role.*'assistant'"),
        ("jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text is trained on"),
        ("jsonl", '{"question": "q", "answer": "a", "images": ["a.png"]}', "only text is trained on"),
        ("jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ("jsonl", '{"input_ids": [1, 2.5]}', "flat list of whole numbers"),
        ("jsonl", '{"input_ids": [1, -100]}', "negative"),
        ("jsonl", '{"input_ids": [1, 4294967297]}', "4294967297, which is not a token id"),
        ("jsonl", "[" * 100_000, "line 1: the row is nested over the limit of 100"),
        ("jsonl", '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "nested over the limit of 100"),
        ("jsonl", LINES + f'{{"text": "{HUGE}"}}', "line 9: the row is over the limit of 16 MiB"),
        ("jsonl.gz", gzip.compress(f'{{"text": "{HUGE}'.encode(), 1) * 500, "line 1: the row is over the limit"),
        ("csv", f"text\n{HUGE}", "line 2: the row is over the limit"),
        (
            "parquet",
            as_arrow(parquet.ParquetWriter, [{"text": "a"}, {"text": HUGE}]),
            "row 2: the row is over the limit",
        ),
        ("jsonl", json.dumps(ROWS).encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("jsonl", LINES.encode("utf-16-le"), "line 1: the text is not valid UTF-8.*encoding"),
        ("txt", LINES, r"starts like rows. Rename it to end in \.jsonl"),
        ("txt", as_csv(delimiter="\t").encode("utf-16"), r"starts like rows. Rename it to end in \.tsv"),
        ("jsonl.zst", b"(\xb5/\xfd", "unpack it"),
        ("jsonl", '{"input_ids": [5, 6]}\n' * 16 + '{"input_ids": [5,\n' + '{"input_ids": [5, 6]}\n' * 3, "line 17: "),
        ("jsonl", '{"input_ids": [5,\n' + '{"input_ids": [5, 6]}\n' * 3, "line 1: "),
        ("json", '[\n{"text": "a"},\n{"input_ids": [5,\n{"text": "a"},\n{"text": "a"}]', "line 3: "),
        ("csv", "type,state,body\nbug,open,slow\nQuestion,Answer,how do I log in\na,b,c\n", "are: type, state, body"),
        ("csv", "id;kind\n1;note\n2;text\n3;other\n", "are: id, kind"),
        ("tsv", 'question\tanswer\nq\t"one\nq\ttwo\nq\tfive 5"\n', "line 2: .* could be rows or part of that cell"),
        ("tsv", 'text\n"one\ntwo\nfive 5"\n', "line 2: .* could be rows or part of that cell"),
        ("jsonl", LINES.encode() + LINES.encode("cp1252"), "line 9: the text is not valid UTF-8"),
        ("jsonl.gz", gzip.compress(LINES.encode())[:-20], "cannot be unpacked"),
        ("csv", CSV + "a, with a comma,,b\n", "line 11: 4 cells, but the header has 3"),
        ("csv", CSV + "a,b\n", "line 11: 2 cells, but the header has 3"),
        ("csv", CSV + 'a,,"never closed\nb,,c\n', "line 11: not valid CSV"),
        ("csv", "text,text\na,b\n", "line 1: two columns are called 'text'"),
        ("csv", "title,body\na,b\n", "line 1: no header with a known column.*are: title, body"),
        ("parquet", as_arrow(parquet.ParquetWriter)[:-9], "cannot be read"),
        ("xlsx", b"PK\x03\x04", "save it as CSV"),
        ("pkl", pickle.dumps(ROWS), "a pickle"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_the_error_for_a_broken_file_gives_its_name_and_the_place(tmp_path, tokenizer, suffix, content, message):
    with pytest.raises(engine.InputError, match=f"rows.{suffix}.*{message}"):
        read(tmp_path / f"rows.{suffix}", tokenizer, content)


KEYS = st.sampled_from(
    [*COLUMN_NAMES, *MESSAGE_NAMES, "from", "value", "tool_calls", "function", "name", "arguments", "id", "weight"]
)
ROLES = st.sampled_from(["user", "assistant", "system", "tool", "function_call"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | ROLES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3) | inner.map(json.dumps),
    max_leaves=6,
)
MESSAGES = st.lists(
    st.builds(
        lambda more, role: {"role": role, "content": "a"} | more, st.dictionaries(KEYS, VALUES, max_size=1), ROLES
    ),
    max_size=3,
)
STARTS = st.sampled_from([{}, ROWS[0], {"messages": chat("q", "a")}, {"prompt": "a", "chosen": "b", "rejected": "c"}])
fuzzing = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_rows_or_one_error(path, tokenizer, content):
    path.write_bytes(content)
    try:
        outcome = engine.read_examples(path, tokenizer, cache_dir=path.parent)
    except engine.InputError as error:
        outcome = path.name in str(error)
    assert outcome


@fuzzing
@given(STARTS, st.dictionaries(KEYS, VALUES | MESSAGES, max_size=3))
def test_any_row_gives_tokens_or_one_clear_error(tmp_path, tokenizer, start, more):
    assert_rows_or_one_error(tmp_path / "rows.jsonl", tokenizer, json.dumps(start | more).encode())


@fuzzing
@given(st.sampled_from(sorted(SAVED)), st.randoms(), st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"{"]))
def test_any_damage_gives_tokens_or_one_clear_error(tmp_path, tokenizer, name, random, inserted):
    content = bytearray(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    at = random.randrange(len(content))
    content[at : at + random.choice([0, len(inserted), 30, 10_000])] = inserted
    assert_rows_or_one_error(tmp_path / name, tokenizer, content)
