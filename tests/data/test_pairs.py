import pytest

import engine
from tests.support import tiny

EARLIER = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "there"}]
PROMPT = [{"role": "system", "content": "think"}, *EARLIER, {"role": "user", "content": "say one"}]
GOOD = {"role": "assistant", "content": "one"}
BAD = {"role": "assistant", "content": "one two"}


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}


def read(row, tokenizer, tmp_path, max_length=2048):
    return engine.read_examples(tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), tokenizer, max_length)


def trained_text(example, tokenizer):
    return tokenizer.decode(example.labels[example.labels != -100])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": PROMPT, "chosen": "one", "rejected": "one two"},
        {"messages": PROMPT[1:], "system": "think", "chosen": GOOD, "rejected": BAD},
        {"system": "think", "history": [["hello", "there"]], "question": "say one", "chosen": "one", "rejected": BAD},
        {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {"prompt": "say one", "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {"conversations": list(map(sharegpt, PROMPT)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
        {
            "system": "think",
            "history": [["hello", "there"]],
            "instruction": "say one",
            "Chosen": "one",
            "rejected ": "one two",
        },
    ],
)
def test_only_the_last_answer_of_a_conversation_is_trained_on(row, tokenizer, tmp_path):
    (pair,) = read(row, tokenizer, tmp_path)
    for example, answer in zip(pair, (GOOD, BAD), strict=True):
        assert example.input_ids.tolist() == tokenizer.apply_chat_template([*PROMPT, answer], return_dict=False)
        assert trained_text(example, tokenizer) == answer["content"] + "<|im_end|>"


@pytest.mark.parametrize(
    "row",
    [{"prompt": "say", "chosen": " one", "rejected": " two"}, {"chosen": "say one", "rejected": "say two</s>"}],
)
def test_text_gets_no_template(row, tokenizer, tmp_path):
    (pair,) = read(row, tokenizer, tmp_path)
    assert [tokenizer.decode(example.input_ids) for example in pair] == ["<s>say one</s>", "<s>say two</s>"]
    assert [trained_text(example, tokenizer).strip() for example in pair] == ["one</s>", "two</s>"]


def test_a_pair_is_cut_or_dropped_whole(tokenizer, tmp_path):
    row = {"prompt": "say one two", "chosen": " three" * 30, "rejected": " ten"}
    ((chosen, rejected),) = read(row, tokenizer, tmp_path, max_length=20)
    assert len(chosen) == 20 > len(rejected)
    with pytest.raises(engine.InputError, match="1 had no token to train on within"):
        read(row, tokenizer, tmp_path, max_length=3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "1 had an empty rejected"),
        ({"prompt": "a", "chosen": "b"}, "row 1: rejected is missing"),
        ({"prompt": "a", "input": "a", "chosen": "b", "rejected": "c"}, "cannot tell how prompt and input join"),
        ({"chosen": GOOD, "rejected": BAD}, "prompt is missing"),
        ({"prompt": PROMPT, "chosen": [1], "rejected": [BAD]}, "chosen should be a list of"),
    ],
)
def test_bad_pairs_are_refused(row, message, tokenizer, tmp_path):
    with pytest.raises(engine.InputError, match=message):
        read(row, tokenizer, tmp_path)
