"""Rows that a program holds give the tokens of the same rows in a file."""

import datasets
import numpy as np
import pandas
import pytest
import torch

import engine
from tests.support import tiny
from tests.support.rows import chat, tokens_of
from tests.support.runs import contents

ROWS = [
    {"instruction": "say", "input": "one", "output": "one"},
    {"instruction": "count", "input": None, "output": "1.5"},
    {"instruction": "café", "input": "", "output": "six"},
]
FORMS = {
    "list": lambda rows: rows,
    "Dataset": datasets.Dataset.from_list,
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "reordered": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]),
    "transformed": lambda rows: datasets.Dataset.from_dict({"at": [0, 1, 2]}).with_transform(
        lambda batch: {key: [rows[at][key] for at in batch["at"]] for key in rows[0]}
    ),
    "some columns": lambda rows: datasets.Dataset.from_list([row | {"input_ids": [5, 6]} for row in rows]).with_format(
        None, columns=list(rows[0])
    ),
    "DataFrame": lambda rows: pandas.DataFrame(rows, index=[7, 7, 1]),
    "nullable DataFrame": lambda rows: pandas.DataFrame(rows).convert_dtypes(),
    "several": lambda rows: [pandas.DataFrame(rows[:1]), rows[1:]],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tokens_of_a_file(tmp_path, tokenizer, form):
    assert tokens_of(FORMS[form](ROWS), tokenizer) == tokens_of(tiny.write_jsonl(tmp_path / "a.jsonl", ROWS), tokenizer)


def test_arrays_numbers_and_conversations(tmp_path, tokenizer):
    plain = [{"input_ids": [5, 6]}, {"input_ids": [7, 8]}, {"question": "q", "answer": 4}, {"messages": chat("q", "a")}]
    rows = [{"input_ids": np.array([5, 6])}, {"input_ids": torch.tensor([7, 8])}, plain[2] | {"answer": np.int64(4)}]
    rows.append({"messages": np.array(chat("q", "a")), "unused": object()})
    assert tokens_of(rows, tokenizer) == tokens_of(tiny.write_jsonl(tmp_path / "a.jsonl", plain), tokenizer)


def test_whole_numbers_stay_whole_beside_a_missing_one(tokenizer):
    rows = [{"question": "q", "answer": 1}, {"question": "q", "answer": None}]
    assert tokens_of(pandas.DataFrame(rows), tokenizer) == tokens_of(rows, tokenizer)


def test_the_cache_follows_a_list_that_is_changed(tokenizer):
    rows = [{"text": "one"}]
    before = tokens_of(rows, tokenizer)
    rows[0]["text"] = "two"
    assert tokens_of(rows, tokenizer) != before


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}, "b"], "<data in memory>, row 2: got a str"),
        ([{"text": b"a"}], "row 1: text is a dict, not text"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns are called 'text'"),
        (pandas.DataFrame({"text": []}), "has no rows"),
        ({"text": ["a"]}, "Give files, folders, names on the Hub, or a list of dicts"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "is a stream"),
    ],
)
def test_bad_rows_are_refused(tokenizer, rows, message):
    with pytest.raises(engine.InputError, match=message):
        engine.read_examples(rows, tokenizer)


def test_a_run_resumes_from_the_same_rows_in_another_form_and_stores_none_of_them(short_base, tmp_path):
    config = {"model": short_base, "output_dir": tmp_path, "eval_data": [{"text": "held out"}]}
    engine.train(config | {"data": pandas.DataFrame(ROWS)})
    history = engine.train(config | {"data": ROWS, "max_steps": 2})
    assert ["eval_loss" in line for line in history] == [True, True]
    assert not any("café".encode() in content for content in contents(tmp_path).values())
    with pytest.raises(engine.InputError, match=r"Pass them to engine\.train again"):
        engine.train(tmp_path / "lorafleet.yaml")
