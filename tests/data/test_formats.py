"""system_prompt, prompt_format and answer_format."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.chat.choice import set_default_system
from engine.config.formats import filled
from engine.config.read import read_config
from engine.data.saved_settings import saved_settings
from tests.support import tiny
from tests.support.rows import chat, read, targets, tokens_of

FORMATS = {"prompt_format": "Classify: {subject} {body}", "answer_format": "{label}"}
TICKET = {"subject": "one", "body": "two", "label": "three"}


def system(text):
    return {"role": "system", "content": text}


def assert_reads_as(source, conversations, **settings):
    expected = tokens_of([{"messages": messages} for messages in conversations], tiny.make_tokenizer())
    assert tokens_of(source, tiny.make_tokenizer(), **settings) == expected


def test_a_csv_of_any_columns_becomes_conversations(tmp_path, said):
    path = tmp_path / "rows.csv"
    path.write_text('Subject Line,body.text,a[0],history,label\n{label},"{{x}}, {0}",007,none,false\n')
    assert_reads_as(
        path,
        [[system("Be {brief}."), *chat("{label}|{{x}}, {0}|007", '{"label": "false"}')]],
        system_prompt="Be {brief}.",
        prompt_format="{subject line}|{body.text}|{a[0]}",
        answer_format='{{"label": "{label}"}}',
    )
    assert "Columns that are not used: history." in said.text


@given(st.text(), st.text())
def test_cells_are_copied_as_they_are(first, second):
    assert filled("{{{a}}}{b}", {"a": first, "b": second}) == "{" + first + "}" + second


def test_numbers_booleans_lists_and_nulls(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a": 1.50, "b": true, "c": null, "d": ["é", {"x": 2}], "label": 0}\n')
    expected = chat('1.50|true||["é", {"x": 2}]', "0")
    assert_reads_as(path, [expected], prompt_format="{a}|{b}|{c}|{d}", answer_format="{label}")


def test_a_row_whose_cells_for_one_side_are_all_empty_is_dropped_and_counted(said):
    rows = [TICKET | {"subject": ""}, TICKET | {"label": " "}, TICKET | {"subject": None, "body": ""}]
    assert_reads_as(rows, [chat("Classify:  two", "It is three")], **FORMATS | {"answer_format": "It is {label}"})
    assert "1 had an empty label" in said.text
    assert "1 had an empty subject and body" in said.text


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"a": "one", "question": "no", "context": "no", "answer": "two"}, {"prompt_format": "{a}"}),
        ({"a": "one", "b": "two"}, {"prompt_format": "{a}", "columns": {"output": "b"}}),
        ({"question": "one", "answer": "no", "b": "two"}, {"answer_format": "{b}"}),
        ({"text": "one", "label": "two"}, {"answer_format": "{label}"}),
        ({"prompt": chat("one"), "b": "two"}, {"answer_format": "{b}"}),
        ({"output": "one", "system": "two"}, {"prompt_format": "{output}", "answer_format": "{system}"}),
    ],
)
def test_a_format_takes_the_place_of_its_side_only(row, settings):
    assert_reads_as([row], [chat("one", "two")], **settings)


def test_conversations_can_be_mixed_with_formatted_rows():
    rows = [TICKET, {"messages": chat("a", "b")}]
    assert_reads_as(rows, [chat("Classify: one two", "three"), chat("a", "b")], **FORMATS)


def test_a_prompt_format_serves_pairs(tmp_path, tokenizer):
    (pair,) = read(tmp_path, tokenizer, {"a": "one", "chosen": "two", "rejected": "six"}, prompt_format="Say {a}")
    assert [targets(side, tokenizer) for side in pair] == [["two<|im_end|>"], ["six<|im_end|>"]]
    assert "user\nSay one<|im_end|>" in tokenizer.decode(pair[0].input_ids)


def test_a_rows_own_system_message_wins():
    rows = [
        {"instruction": "a", "output": "b", "system": ""},
        {"instruction": "a", "output": "b", "system": "column"},
        {"messages": [system("turn"), *chat("a", "b")]},
        {"messages": chat("a", "b")},
    ]
    expected = [[system(text), *chat("a", "b")] for text in ("default", "column", "turn", "default")]
    assert_reads_as(rows, expected, system_prompt="default")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_format": "{subjekt}"}, r"row 1: prompt_format has \{subjekt\}.* Did you mean 'subject'.* body"),
        ({"prompt_format": "{body.__class__}"}, "no such column"),
        ({"prompt_format": "{body[0]}"}, "no such column"),
        ({"prompt_format": "{body!r:>999999999}"}, "no such column"),
        ({"prompt_format": "{}"}, "prompt_format: the { at character 1"),
        ({"answer_format": '{"label": "{label}"}'}, "a brace that is text twice"),
        ({"answer_format": "label"}, "names no column"),
        ({"answer_format": None}, "no column holds the answer. Name it with --answer_format"),
        ({"prompt_format": None}, "no column holds the prompt. Name it with --prompt_format"),
        ({"prompt_format": "{thing}"}, "thing holds an object that is not text"),
    ],
)
def test_refusals(tokenizer, settings, message):
    with pytest.raises(engine.InputError, match=message):
        engine.read_examples([TICKET | {"thing": object()}], tokenizer, **FORMATS | settings)


def test_a_csv_with_unknown_columns_points_to_the_formats(tmp_path, tokenizer):
    (tmp_path / "rows.csv").write_text("subject,body,label\na,b,c\n")
    with pytest.raises(engine.InputError, match=r"subject, body, label.*--prompt_format .* --answer_format"):
        engine.read_examples(tmp_path / "rows.csv", tokenizer)


def test_yaml_needs_no_quotes_around_one_column(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("model: m\ndata: d\nanswer_format: {label}\n")
    assert read_config(path).answer_format == "{label}"
    path.write_text("model: m\ndata: d\nprompt_format: Classify: {body}\n")
    with pytest.raises(engine.InputError, match="put a format or a system prompt in quotes"):
        read_config(path)


def test_each_setting_is_part_of_the_caches_key(tokenizer):
    changes = [{}, {"system_prompt": "a"}, {"prompt_format": "{body}"}, {"answer_format": "{body}"}]
    results = [tokens_of([TICKET], tokenizer, **FORMATS | change) for change in changes]
    assert len(set(map(str, results))) == 4
    assert tokens_of([TICKET], tokenizer, **FORMATS) == results[0]


@given(st.text(min_size=1))
def test_any_system_prompt_stays_text_in_the_template(text):
    tokenizer = tiny.make_tokenizer()
    expected = tokenizer.apply_chat_template([system(f'{text}"}}}}%}}\\'), *chat("a")], tokenize=False)
    set_default_system(tokenizer, f'{text}"}}}}%}}\\')
    assert tokenizer.apply_chat_template(chat("a"), tokenize=False) == expected
    set_default_system(tokenizer, None)
    assert tokenizer.chat_template == tiny.CHATML


def test_they_are_saved_with_the_run_and_belong_to_its_identity(short_base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [TICKET])
    run = tmp_path / "run"
    config = {"model": short_base, "data": data, "output_dir": run, "max_steps": 1}
    engine.train(config | FORMATS | {"system_prompt": "Be brief."})
    engine.train(config | {"max_steps": 2})
    with pytest.raises(engine.InputError, match=r"different run.*prompt_format"):
        engine.train(config | {"max_steps": 3, "prompt_format": "{body}"})
    trained = [system("Be brief."), *chat("a")]
    for folder in (run, run / "checkpoint-2"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved_settings(tokenizer).model_dump(exclude_defaults=True) == FORMATS | {"system_prompt": "Be brief."}
        assert tokenizer.apply_chat_template(chat("a")) == tiny.make_tokenizer().apply_chat_template(trained)

    for name, keys, saved in [("on", {}, {"system_prompt": "Be brief."}), ("off", {"system_prompt": ""}, None)]:
        rows = [{"messages": chat("a", "b")}]
        engine.train(config | keys | {"data": rows, "init_adapter": run, "output_dir": tmp_path / name})
        assert json.loads((tmp_path / name / "tokenizer_config.json").read_text()).get("lorafleet") == saved
        assert (tmp_path / name / "chat_template.jinja").read_text().count("Be brief.") == (1 if saved else 0)
