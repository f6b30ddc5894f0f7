import pytest

import engine
from tests.support import tiny
from tests.support.rows import chat, read, targets

WITH_BOS = "{{ bos_token }}" + tiny.CHATML
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Earlier answers lose their thinking, and the last one gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1].lstrip() }}"
    "{% else %}{{ ('' if '</think>' in m.content else '<think></think>\\n') + m.content }}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (tiny.CHATML, ["hello", "hello", "say one", "one é"], ["hello<|im_end|>", "one é<|im_end|>"]),
        (WITH_BOS, ["assistant", "assistant", "a", ""], ["assistant<|im_end|>", "<|im_end|>"]),
        (tiny.CHATML, ["q", "two\n"], ["two\n<|im_end|>"]),
        (INST, ["one", "  one \n", "two", "two"], [" one</s>", " two</s>"]),
        (THINKING, ["q", "six", "q", "ten"], ["six<|im_end|>", "<think></think>\nten<|im_end|>"]),
        (THINKING, ["q", "<think>hm</think>\nsix"], ["<think>hm</think>\nsix<|im_end|>"]),
        (None, ["q", "one", "q", "two"], ["one</s>", "two</s>"]),
    ],
)
def test_targets_are_the_answers_and_their_end_tokens(tmp_path, template, turns, expected):
    tokenizer = tiny.make_tokenizer(template)
    (example,) = read(tmp_path, tokenizer, {"messages": chat(*turns)})
    assert targets(example, tokenizer) == expected
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(chat(*turns), return_dict=True)["input_ids"]


def test_one_bos_when_template_and_tokenizer_both_add_it(tmp_path):
    tokenizer = tiny.make_tokenizer(WITH_BOS)
    rows = [{"messages": chat("q", "a")}, {"instruction": "q", "output": "a"}, {"text": "a"}, {"text": "<s>a"}]
    for example in read(tmp_path, tokenizer, *rows):
        assert example.input_ids[0] == tokenizer.bos_token_id
        assert example.input_ids.tolist().count(tokenizer.bos_token_id) == 1


def test_end_tokens_are_targets_although_pad_is_eos(tmp_path):
    tokenizer = tiny.make_tokenizer(INST)
    end = tokenizer.eos_token_id
    assert tokenizer.pad_token_id == end
    padded = {"input_ids": [5, 6, end, end, end], "attention_mask": [1, 1, 1, 0, 0]}
    examples = read(
        tmp_path, tokenizer, {"messages": chat("q", "a", "q", "b")}, {"text": "a"}, {"text": "a</s>"}, padded
    )
    assert [example.labels.tolist().count(end) for example in examples] == [2, 1, 1, 1]
    assert all(example.labels[-1] == end for example in examples)


def test_alpaca_rows_are_conversations(tmp_path, tokenizer):
    row = {"system": "be brief", "history": [["a", "b"]], "instruction": "add", "input": "one two", "output": "three"}
    messages = [{"role": "system", "content": "be brief"}, *chat("a", "b", "add\n\none two", "three")]
    alpaca, conversation = read(tmp_path, tokenizer, row, {"messages": messages})
    assert alpaca.input_ids.tolist() == conversation.input_ids.tolist()
    assert targets(alpaca, tokenizer) == ["b<|im_end|>", "three<|im_end|>"]
    (whole,) = read(tmp_path, tokenizer, row, train_on_inputs=True)
    assert whole.labels.tolist() == alpaca.input_ids.tolist()


def test_tokenized_rows_are_taken_as_they_are(tmp_path, tokenizer):
    row = {"input_ids": [9, 8, 7, 6], "labels": [9, -100, 5, 6]}
    (example,) = read(tmp_path, tokenizer, row, train_on_inputs=True)
    assert {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()} == row
    assert example.target_count == 2


def test_a_long_text_is_split_and_each_token_is_a_target_once(tmp_path, tokenizer):
    row = {"text": "one two three four five six seven eight nine ten"}
    (whole,) = read(tmp_path, tokenizer, row)
    windows = read(tmp_path, tokenizer, row, max_length=5)
    assert max(map(len, windows)) == 5
    assert [label for window in windows for label in window.labels[1:]] == whole.labels[1:].tolist()


def test_truncation_is_counted_or_refused(tmp_path, tokenizer, caplog):
    lost, cut, whole = (
        {"input_ids": [5] * n, "labels": [-100] * m + [5] * (n - m)} for n, m in [(9, 6), (9, 4), (3, 1)]
    )
    assert [row.target_count for row in read(tmp_path, tokenizer, lost, cut, whole, max_length=6)] == [2, 2]
    assert "of 3 rows, 1 were truncated. Dropped: 1 had no token to train on within max_length 6" in caplog.text
    with pytest.raises(
        engine.InputError, match=r"none of the 2 rows.*2 had no token to train on within.*Raise max_length"
    ):
        read(tmp_path, tokenizer, lost, lost, max_length=6)


def test_a_template_from_a_file_and_templates_that_fail(tmp_path, tokenizer):
    (tmp_path / "inst.jinja").write_text(INST)
    row = {"messages": chat("q", "one")}
    example = read(tmp_path, tokenizer, row, chat_template=str(tmp_path / "inst.jinja"))[0]
    assert targets(example, tokenizer) == [" one</s>"]
    with pytest.raises(engine.InputError, match=r"row 1: the chat template refuses this row \(no\)"):
        read(tmp_path, tokenizer, row, chat_template="{{ raise_exception('no') }}")
    with pytest.raises(engine.InputError, match="drops or rewrites an answer"):
        read(tmp_path, tokenizer, row, chat_template="{{ messages[0].content }}")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "say one", "answer": "one"},
        {"prompt": "say one", "response": "one"},
        {"input": "say one", "output": "one"},
        {"instruction": "say one", "context": "", "response": "one", "category": "counting"},
        {"instruction": "say one", "output": "one", "text": "the same, in another template"},
        {"prompt": chat("say one"), "completion": chat("", "one")[1:]},
        {"conversations": [{"from": "human", "value": "say one"}, {"from": "gpt", "value": "one"}]},
        {"messages": chat([{"type": "text", "text": "say "}, {"type": "text", "text": "one"}], ["one"])},
    ],
    ids=lambda row: "+".join(row),
)
def test_shapes_are_detected(tmp_path, tokenizer, row):
    found, clean = read(tmp_path, tokenizer, row, {"messages": chat("say one", "one")})
    assert (found.input_ids.tolist(), found.labels.tolist()) == (clean.input_ids.tolist(), clean.labels.tolist())


def test_a_completion_continues_its_prompt_without_a_template(tmp_path, tokenizer):
    (example,) = read(tmp_path, tokenizer, {"prompt": "one two", "completion": " three"})
    assert tokenizer.decode(example.input_ids) == "<s>one two three</s>"
    assert targets(example, tokenizer) == [" three</s>"]


def test_columns_maps_columns_keys_and_roles(tmp_path, tokenizer):
    call = [{"who": "Caller", "says": "q"}, {"who": "Agent", "says": "a"}]
    columns = {"question": "Title", "output": "body", "messages": "log", "role": "who", "content": "says"}
    rows = [{"title": "q", "body": "a", "output": "not this"}, {"log": call}, {"messages": chat("q", "a")}]
    found = read(tmp_path, tokenizer, *rows, columns=columns | {"user": "caller", "assistant": "agent"})
    assert [row.labels.tolist() for row in found] == [found[-1].labels.tolist()] * 3
    assert [row.input_ids.tolist() for row in found] == [found[-1].input_ids.tolist()] * 3
    with pytest.raises(engine.InputError, match="1 had an empty output"):
        read(tmp_path, tokenizer, rows[0] | {"body": None}, columns={"question": "title", "output": "body"})
    with pytest.raises(engine.InputError, match=r"no row of .* has 'contxt'.*instruction, output, notes"):
        read(tmp_path, tokenizer, {"instruction": "q", "output": "a", "notes": "b"}, columns={"input": "contxt"})
    with pytest.raises(engine.InputError, match="row 1: answer or solution could be the output"):
        read(tmp_path, tokenizer, {"problem": "q", "solution": "a", "answer": "b"})


def test_rows_without_an_answer_and_unused_columns_are_counted(tmp_path, tokenizer, said):
    rows = [{"question": "q", "answer": answer, "id": 1} for answer in ("a", None, " ", 0)]
    assert [targets(row, tokenizer) for row in read(tmp_path, tokenizer, *rows)] == [["a<|im_end|>"], ["0<|im_end|>"]]
    assert f"2 had an empty output (first {tmp_path / 'rows.jsonl'}, row 2)" in said.text
    assert "Columns that are not used: id." in said.text


def test_templates_by_name(tmp_path, said):
    def text(own, name):
        tokenizer = tiny.make_tokenizer(own)
        return tokenizer.decode(
            read(tmp_path, tokenizer, {"messages": chat("q", "a")}, chat_template=name)[0].input_ids
        )

    assert text(None, "chatml") == text(INST, "chatml") == text(tiny.CHATML, "qwen3") == text(tiny.CHATML, None)
    assert text(INST, "alpaca") == text(None, None) == "<s>### Instruction:\nq\n\n### Response:\na</s>"
    assert text(INST, "llama3") == text(INST, None)
    assert "llama3 is not a file, so the model's template is used" in said.text
    with pytest.raises(engine.InputError, match="llama3 is not a file, and the model has no template"):
        text(None, "llama3")
