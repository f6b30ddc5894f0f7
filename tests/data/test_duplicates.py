import pytest

import engine
from engine.config.read import from_values
from engine.config.schema import Config
from engine.model.definition import ModelDefinition
from engine.training.loop.dataset import Dataset


def texts(*words):
    return [{"text": word} for word in words]


def read(base, **keys):
    config = from_values(Config, {"model": base, "drop_duplicates": True, **keys})
    data = Dataset.read(config, ModelDefinition.from_settings(config))
    return [rows.token_file.index["row"][rows.firsts].tolist() for rows in (data.train, data.held_out)]


def test_the_first_of_equal_rows_stays(tokenizer):
    rows = [{"text": "b"}, {"text": "a"}, {"text": "b", "id": 7}, {"text": "a "}]
    kept = engine.read_examples([rows, texts("a", "c")], tokenizer, drop_duplicates=True)
    assert [tokenizer.decode(row.input_ids, skip_special_tokens=True) for row in kept] == ["b", "a", "a ", "c"]
    assert len(engine.read_examples(rows, tokenizer)) == 4


@pytest.mark.parametrize(
    ("keys", "row", "other"),
    [
        ({}, {"chosen": "a", "rejected": "b"}, {"chosen": "b", "rejected": "a"}),
        ({"objective": "kto"}, {"completion": "a", "label": True}, {"completion": "a", "label": False}),
        ({"reward": "exact_match"}, {"answer": "1"}, {"answer": "2"}),
    ],
    ids=["sides", "label", "answer"],
)
def test_the_same_tokens_with_another_meaning_are_no_duplicate(base, keys, row, other):
    data = [{"prompt": "p"} | each for each in (row, other, row)]
    assert read(base, data=data, **keys) == [[1, 2], []]


def test_no_held_out_row_is_trained_on(base):
    assert read(base, data=texts(*"abcbca"), val_size=1, shuffle=False) == [[1, 2], [3]]
    assert read(base, data=texts(*"abc"), eval_data=texts(*"bbc")) == [[1], [1, 3]]
    with pytest.raises(engine.InputError, match="leaves none to train on"):
        read(base, data=texts(*"ab"), eval_data=texts(*"abc"))


@pytest.mark.parametrize("keys", [{}, {"reward": "exact_match", "max_new_tokens": 4}], ids=["sft", "grpo"])
def test_long_rows_can_be_refused(base, keys):
    data = [{"prompt": "a", "completion": "b"}, {"prompt": "a b " * 40, "completion": "b"}]
    with pytest.raises(engine.InputError, match="row 2: it does not fit max_length 64"):
        read(base, data=data, long_rows="refuse", max_length=64, **keys)
