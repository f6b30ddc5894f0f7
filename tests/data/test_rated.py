"""Rows that are rated good or bad, as `objective: kto` reads them."""

import pandas
import pytest

import engine
from engine.config.schema import RunSettings, check
from engine.config.sources import with_rows_marked
from engine.data import preview
from engine.data.rated import count_ratings, mismatched_within, rated_answers
from engine.data.rows import read_rows, sources_of
from engine.objectives.kto import Kto
from tests.support import tiny
from tests.support.rows import answer, chat, targets, user

ROW = {"prompt": "one", "completion": " two"}


def settings_of(**keys):
    return check(RunSettings, with_rows_marked({"model": "-", "objective": "kto"} | keys))


def read(data, tokenizer, **keys):
    settings = settings_of(data=data, **keys)
    return read_rows(sources_of(settings.data), settings, tokenizer, settings.max_length)


def ratings(rows):
    return [row.is_good for row in rated_answers(rows)]


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
@pytest.mark.parametrize("labels", [(True, False), ("TRUE", " false"), (1, 0), (1.0, 0.0)], ids=str)
def test_labels_as_people_save_them(tmp_path, tokenizer, suffix, labels):
    frame = pandas.DataFrame([ROW | {"Label": label} for label in labels])
    path = tmp_path / f"rows.{suffix}"
    getattr(frame, f"to_{suffix}")(path, **{"orient": "records"} if suffix == "json" else {"index": False})
    assert ratings(read(path, tokenizer)) == [True, False]


@pytest.mark.parametrize(
    ("row", "label", "keys"),
    [
        ({"prompt": [user("q")], "completion": [answer("last")]}, "label", {}),
        ({"messages": chat("q", "earlier", "r", "last")}, "label", {}),
        ({"instruction": "r", "output": "last", "history": [["q", "earlier"]]}, "kto_tag", {}),
        ({"question": "q", "answer": "last", "label": "news"}, "thumb", {"columns": {"label": "thumb"}}),
        ({"a": "q", "b": "last"}, "label", {"prompt_format": "{a}?", "answer_format": "{b}"}),
        ({"a": "q", "label": "last"}, "kto_tag", {"prompt_format": "{a}?", "answer_format": "{label}"}),
    ],
)
def test_the_label_rates_the_last_answer(tokenizer, row, label, keys):
    rows = read([row | {label: 0}, row | {label: 1}], tokenizer, **keys)
    assert ratings(rows) == [False, True]
    assert [targets(each, tokenizer) for each in rows] == [["last<|im_end|>"]] * 2
    assert not any(label in note for note in rows.token_file.counts.file_notes), "it is not listed as unused"


def test_an_answer_of_several_turns_is_not_split():
    stripping = tiny.CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    row = {"prompt": [user("q")], "completion": [answer("<think>a</think>b"), user("r"), answer("c")]}
    assert read([row], tiny.make_tokenizer(stripping), objective="sft").sizes.tolist() == [2]
    assert read([row | {"label": False}], tiny.make_tokenizer(stripping)).sizes.tolist() == [1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"label": 2}, "label is '2'. Give true or 1"),
        (ROW | {"label": -1}, "label is '-1'"),
        (ROW | {"label": 0.5}, "label is '0.5'"),
        (ROW | {"kto_tag": "good"}, "kto_tag is 'good'"),
        (ROW | {"label": ""}, "it has no label"),
        (ROW | {"label": None}, "it has no label"),
        ({"text": "one two"}, "it has no label"),
        (ROW | {"label": True, "kto_tag": False}, "label or kto_tag could be the label"),
        (
            {"messages": chat("q", "a", "r"), "label": True},
            "its label rates the last message, which is not the assistant's",
        ),
    ],
)
def test_refusals(tokenizer, row, message):
    with pytest.raises(engine.InputError, match=f"row 2: {message}"):
        count_ratings(read([ROW | {"label": True}, row], tokenizer))


def test_labels_are_in_the_digest_only_under_kto(tokenizer):
    good = [ROW | {"label": True}]
    assert read(good, tokenizer).digest() != read([ROW | {"label": False}], tokenizer).digest()
    assert read(good, tokenizer, objective="sft").digest() == read([ROW], tokenizer, objective="sft").digest()


def test_the_preview_shows_the_labels(tokenizer):
    rows = read([ROW | {"label": label} for label in (True, False, False)], tokenizer)
    assert ["row 2, bad:" in sample.title for sample in preview.samples(rows, tokenizer, 3)] == [False, True, False]
    assert preview.summary(rows, rows[:0])[-1] == "Labels: 1 good, 2 bad."


@pytest.mark.parametrize(("max_length", "longest"), [(100, 40), (30, 30)])
def test_the_plan_has_room_for_the_longest_mismatched_row(tokenizer, max_length, longest):
    data = [
        {"input_ids": [5] * (prompt + reply), "labels": [-100] * prompt + [5] * reply, "label": True}
        for prompt, reply in [(20, 2), (2, 20)]
    ]
    rows = read(data, tokenizer, max_length=max_length)
    assert [(len(row), row.target_count) for row in mismatched_within(rows)] == [(longest, longest - 20), (4, 2)]
    assert Kto(settings_of()).workload(rows, rows[:0], None).longest[0] == longest


@pytest.mark.parametrize(
    ("good", "bad", "keys", "warning"),
    [
        (1, 3, {}, "Set kto_desirable_weight between 3 and 3.99."),
        (4, 1, {"kto_undesirable_weight": 2}, "Set kto_desirable_weight between 0.5 and 0.665."),
        (2, 0, {}, "All 2 answers are good."),
        (1, 3, {"kto_desirable_weight": 3}, None),
        (5, 4, {}, None),
    ],
)
def test_unbalanced_labels_get_a_warning(tokenizer, said, good, bad, keys, warning):
    rows = read([ROW | {"label": label} for label in [True] * good + [False] * bad], tokenizer)
    said.clear()
    Kto(settings_of(**keys)).check_rows([rows, rows[:0]])
    assert warning in said.text if warning else not said.text
