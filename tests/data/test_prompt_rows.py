"""How rows are read as GRPO's prompts."""

import csv
import json

import pytest

import engine
from engine.config.schema import RunSettings, check
from engine.data.questions import stored_question
from engine.data.rows import fit_tokenizer, read_rows, save_template, sources_of
from tests.support import tiny

SYSTEM = {"role": "system", "content": "think first"}
USER = {"role": "user", "content": "say hello"}
AS_CHAT = "<|im_start|>user\nsay hello<|im_end|>\n<|im_start|>assistant\n"
WITH_SYSTEM = "<|im_start|>system\nthink first<|im_end|>\n" + AS_CHAT


def read(path, tokenizer, **keys):
    settings = check(RunSettings, {"model": "-", "objective": "grpo", "max_new_tokens": 10, **keys})
    fit_tokenizer(tokenizer, settings)
    rows = read_rows(sources_of([str(path)]), settings, tokenizer, settings.max_length)
    save_template(tokenizer, settings, [rows])
    return rows


@pytest.mark.parametrize(
    ("row", "keys", "text", "prompt", "answer"),
    [
        ({"prompt": [SYSTEM, USER], "answer": "hello"}, {}, WITH_SYSTEM, [SYSTEM, USER], "hello<|im_end|>"),
        ({"prompt": "say hello", "truth": 3}, {}, AS_CHAT, "say hello", ""),
        ({"question": "say hello", "answer": 4}, {}, AS_CHAT, "say hello", "4<|im_end|>"),
        ({"messages": [USER, {"role": "assistant", "content": "hi"}]}, {}, AS_CHAT, [USER], "hi<|im_end|>"),
        ({"a": "hello"}, {"prompt_format": "say {a}", "system_prompt": "think first"}, WITH_SYSTEM, "say hello", ""),
        # As in TRL, the columns that a prompt was made of are only for the rewards.
        ({"question": "one", "context": "two", "prompt": [SYSTEM, USER]}, {}, WITH_SYSTEM, [SYSTEM, USER], ""),
        ({"problem": "one", "messages": [SYSTEM], "prompt": [USER]}, {}, AS_CHAT, [USER], ""),
        ({"prompt": "one", "ask": "say hello"}, {"columns": "instruction=ask"}, AS_CHAT, "say hello", ""),
        # Answers that only a user's reward can read.
        ({"prompt": [USER], "answer": ["a", "b"]}, {}, AS_CHAT, [USER], ""),
        ({"prompt": [USER], "answer": "a", "solution": "b", "label": False}, {}, AS_CHAT, [USER], ""),
        # Plain text.
        ({"prompt": "say", "completion": " hello"}, {}, "<s>say", "say", " hello</s>"),
        ({"prompt": "say", "answer": "x"}, {"columns": "text=prompt"}, "<s>say", "say", ""),
        ({"prompt": AS_CHAT}, {}, f"<s>{AS_CHAT}", AS_CHAT, ""),
    ],
)
def test_row_shapes(row, keys, text, prompt, answer, tmp_path):
    tokenizer = tiny.make_tokenizer()
    (example,) = read(tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), tokenizer, **keys)
    question = stored_question(example)
    assert example.target_count == 0
    assert tokenizer.decode(question.ids) == text
    assert (question.prompt, tokenizer.decode(question.expected_ids), question.cells) == (prompt, answer, row)


@pytest.mark.parametrize("template", [tiny.CHATML, None])
@pytest.mark.parametrize("keys", [{}, {"columns": "text=prompt"}])
def test_the_saved_template_gives_the_prompt_that_was_trained_on(template, keys, tmp_path):
    tokenizer = tiny.make_tokenizer(template)
    (example,) = read(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "say hello"}]), tokenizer, **keys)
    served = tokenizer.apply_chat_template([USER], add_generation_prompt=True, return_dict=True)["input_ids"]
    assert served == example.input_ids.tolist()


def test_a_table_holds_messages_as_json(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "answer"], [json.dumps([SYSTEM, USER]), "007"]])
    (example,) = read(tmp_path / "rows.csv", tiny.make_tokenizer())
    question = stored_question(example)
    assert (question.prompt, question.cells["answer"]) == ([SYSTEM, USER], "007")


def test_prompts_that_are_empty_or_leave_no_room_are_dropped_and_never_cut(tmp_path, said):
    tokenizer = tiny.make_tokenizer()
    rows = [{"prompt": text, "number": number} for number, text in enumerate(["say hello!", " ", "say hello"])]
    max_length = len(tokenizer.encode(AS_CHAT, add_special_tokens=False)) + 10
    (example,) = read(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer, max_length=max_length)
    assert stored_question(example).cells["number"] == 2
    assert f"1 left no room for max_new_tokens 10 in max_length {max_length} (first" in said.text
    assert "1 had an empty prompt" in said.text


def test_the_other_columns_are_part_of_the_data_but_not_of_its_tokens(tmp_path):
    first, second = (
        read(tiny.write_jsonl(tmp_path / f"{at}.jsonl", [{"prompt": "a", "truth": truth}]), tiny.make_tokenizer())
        for at, truth in enumerate(["\0\0\0\0é", "other"])
    )
    assert first.digest() != second.digest()
    assert stored_question(first[0]).cells["truth"] == "\0\0\0\0é"
    assert first.token_file.token_ids() == sorted(set(first[0].input_ids.tolist()))


def test_a_row_with_an_image_is_refused(tmp_path):
    with pytest.raises(engine.InputError, match="row 1: it has image"):
        read(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [USER], "image": "a.png"}]), tiny.make_tokenizer())


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"title": "a"}, {}, r"row 1: cannot tell which of the keys \['title'\] holds the prompt"),
        ({"prompt": "a"}, {"columns": "system=role"}, r"no row of .* has 'role'\. Its columns are prompt\.$"),
    ],
)
def test_an_error_lists_only_the_keys_that_the_rows_have(tmp_path, tokenizer, row, keys, message):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(engine.InputError, match=message):
        read(tmp_path / "rows.jsonl", tokenizer, **keys)
