"""Tokens and labels are right under each of five styles of chat template."""

import json

import pytest

import engine
from tests.support.rows import chat, read, targets
from tests.support.templates import STYLES, styled_tokenizer

each_style = pytest.mark.parametrize("style", STYLES)
TOOL = {"name": "add", "description": "adds", "parameters": {"type": "object", "properties": {"a": {"default": 0.5}}}}
CALL = '{"name": "add", "arguments": {"a": 1.5, "b": "é"}}'


def learned(example, tokenizer):
    """Without the empty reasoning that Qwen3's last answer opens with."""
    return [text.lstrip(" ").removeprefix("<think>\n\n</think>\n\n") for text in targets(example, tokenizer)]


@each_style
def test_answers_and_their_end_tokens_are_trained_on_although_that_token_also_pads(tmp_path, style):
    tokenizer = styled_tokenizer(style)
    end = STYLES[style][1]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == tokenizer.convert_tokens_to_ids(end)
    turns = chat("say hello", "say hello", "assistant\nsay hello", "assistant\nsay hello")
    (example,) = read(tmp_path, tokenizer, {"messages": turns})
    assert learned(example, tokenizer) == [f"say hello{end}", f"assistant\nsay hello{end}"]
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
    assert tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    expected_bos_count = 1 if "bos_token" in STYLES[style][0] else 0
    assert example.input_ids.tolist().count(tokenizer.bos_token_id) == expected_bos_count


@each_style
def test_truncation_is_counted_or_refused(tmp_path, style, said):
    tokenizer = styled_tokenizer(style)
    short, lost, cut = ({"messages": chat(*turns)} for turns in [("q", "a"), ("q " * 60, "a"), ("q", "a " * 60)])
    whole = read(tmp_path, tokenizer, short, lost, cut)
    kept = read(tmp_path, tokenizer, short, lost, cut, max_length=50)
    assert [row.labels.tolist() for row in kept] == [whole[0].labels.tolist(), whole[2].labels[:50].tolist()]
    assert "of 3 rows, 1 were truncated. Dropped: 1 had no token to train on within max_length 50" in said.text
    with pytest.raises(
        engine.InputError, match=r"none of the 2 rows.*2 had no token to train on within.*Raise max_length"
    ):
        read(tmp_path, tokenizer, lost, lost, max_length=50)


@each_style
def test_tool_calls_are_learned_and_results_are_not(tmp_path, style):
    tokenizer = styled_tokenizer(style)
    end = STYLES[style][1]
    turns = [("human", CALL), ("function_call", CALL), ("observation", "seven"), ("gpt", "one"), ("human", "more")]
    turns += [("function_call", CALL)]
    sharegpt_row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([TOOL])}
    function = {"name": "add", "arguments": '{"a": 1.5, "b": "é"}'}
    first, last = (
        {"role": "assistant", "content": None, "tool_calls": [{"id": id_, "type": "function", "function": function}]}
        for id_ in ("c00001000", "c00005000")
    )
    result = {"role": "tool", "tool_call_id": "c00001000", "content": "seven"}
    messages = [*chat(CALL), first, result, *chat("", "one", "more")[1:], last]
    example, same = read(
        tmp_path, tokenizer, sharegpt_row, {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}
    )
    assert (example.input_ids.tolist(), example.labels.tolist()) == (same.input_ids.tolist(), same.labels.tolist())
    forms = {
        "llama3": [f"{CALL}<|eom_id|>"] * 2,
        "mistral": [f"[CALL]{CALL}c0000{number}000</s>" for number in (1, 5)],
        "qwen3": [f"<tool_call>{CALL}</tool_call>{end}"] * 2,
    }
    calls = forms.get(style.split(",")[0], [f"<tool_call>\n{CALL}\n</tool_call>{end}"] * 2)
    assert learned(example, tokenizer) == [calls[0], f"one{end}", calls[1]]
    assert all(text in tokenizer.decode(example.input_ids) for text in ("seven", json.dumps(TOOL)))


@each_style
def test_a_system_message_is_kept_and_an_answer_of_weight_0_is_not_learned(tmp_path, style):
    tokenizer = styled_tokenizer(style)
    turns = chat("q", "one", "q", "two")
    turns[1]["weight"] = 0
    (example,) = read(tmp_path, tokenizer, {"messages": [{"role": "system", "content": "be brief"}, *turns]})
    assert "be brief" in tokenizer.decode(example.input_ids)
    assert learned(example, tokenizer) == [f"two{STYLES[style][1]}"]


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    tokenizer = styled_tokenizer("llama3")
    (example,) = read(
        tmp_path, tokenizer, {"messages": chat("q", "a")}, chat_template="{% set dated = 1 %}" + STYLES["llama3"][0]
    )
    assert "Today: 26 Jul 2024" in tokenizer.decode(example.input_ids)
