"""Columns that say what to train on are followed, or the row is refused."""

import pytest

import engine
from tests.support.rows import chat, read, targets


@pytest.mark.parametrize("key", ["assistant_masks", "completion_mask", "loss_mask"])
def test_a_mask_beside_token_ids(tmp_path, tokenizer, key):
    (row,) = read(tmp_path, tokenizer, {"input_ids": [5, 6, 7, 8], key: [0, 0, 1, 1]})
    assert row.labels.tolist() == [-100, -100, 7, 8]


def test_no_key_beside_token_ids_is_ignored_silently(tmp_path, tokenizer, said):
    with pytest.raises(engine.InputError, match="--columns loss_mask=answer_mask"):
        read(tmp_path, tokenizer, {"input_ids": [5, 6], "answer_mask": [0, 1]})
    read(tmp_path, tokenizer, {"input_ids": [5, 6], "origin": "web"})
    assert "Columns that are not used: origin." in said.text


@pytest.mark.parametrize("bounds", [{"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}])
def test_packed_documents_do_not_attend_to_each_other(tmp_path, tokenizer, bounds):
    rows = read(tmp_path, tokenizer, {"input_ids": [5, 6, 7, 8, 9]} | bounds)
    assert [row.input_ids.tolist() for row in rows] == [[5, 6], [7, 8, 9]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a", "label": False},
        {"messages": chat("q", "a"), "label": 0},
        {"instruction": "q", "output": "a", "kto_tag": "False"},
    ],
)
def test_an_answer_that_is_marked_as_bad_is_refused(tmp_path, tokenizer, row):
    with pytest.raises(engine.InputError, match=r"row 2: .*bad answer"):
        read(tmp_path, tokenizer, row | {list(row)[-1]: True}, row)


@pytest.mark.parametrize("column", ["label", "Sentiment", "summary"])
def test_text_beside_what_may_be_its_answer_is_refused(tmp_path, tokenizer, column):
    row = {"text": "one two", column: "good"}
    with pytest.raises(engine.InputError, match=f"instruction=text,output={column}.*text=text"):
        read(tmp_path, tokenizer, row)
    (answered,) = read(tmp_path, tokenizer, row, columns={"instruction": "text", "output": column})
    (continued,) = read(tmp_path, tokenizer, row, columns={"text": "text"})
    (plain,) = read(tmp_path, tokenizer, {"text": "one two", "url": "a", "id": 1})
    assert targets(answered, tokenizer) == ["good<|im_end|>"]
    assert continued.labels.tolist() == plain.labels.tolist()


def test_a_system_column_beside_two_whole_conversations(tmp_path, tokenizer):
    (pair,) = read(tmp_path, tokenizer, {"system": "be brief", "chosen": chat("q", "a"), "rejected": chat("q", "b")})
    for side, text in zip(pair, "ab", strict=True):
        messages = [{"role": "system", "content": "be brief"}, *chat("q", text)]
        assert side.input_ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]


def test_a_pair_without_a_difference_within_max_length_is_dropped(tmp_path, tokenizer, said):
    start = "one two " * 10
    rows = [{"prompt": "q", "chosen": f"{same}six", "rejected": f"{same}ten"} for same in (start, "")]
    assert len(read(tmp_path, tokenizer, *rows, max_length=12)) == 1
    assert "1 had the same chosen and rejected within max_length 12" in said.text
