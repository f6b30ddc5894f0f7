"""What is trained on in a conversation, and that a server then builds the same prompts."""

import json

import pytest
import transformers

import engine
from engine.chat.template import Template
from engine.cli import generate
from engine.training.model import Model
from tests.support import tiny
from tests.support.real_templates import real_tokenizer
from tests.support.rows import answer, call, chat, pieces_of, read, result, targets, user

TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "finds it", "parameters": {}}}]
CALL = '<|channel|>commentary json<|message|>{"a": 1}<|call|>'


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("gptoss", chat("q", "Four."), ["<|channel|>final<|message|>Four.<|return|>"]),
        ("qwen3", [user("q"), answer("Four.", why="hm")], ["<think>\nhm\n</think>\n\nFour.<|im_end|>"]),
        ("qwen3", chat("q", "<think>hm</think>Four."), ["<think>\nhm\n</think>\n\nFour.<|im_end|>"]),
        (
            "gptoss",
            [user("q"), answer("Wait.", call("f"))],
            [f"<|channel|>analysis<|message|>Wait.<|end|><|start|>assistant to=functions.f{CALL}"],
        ),
        (
            "gptoss",
            [user("q"), answer("", call("f"), call("g", 2)), result("r"), result("s", 2)],
            [f" to=functions.f{CALL}", f" to=functions.g{CALL}"],
        ),
        ("glm4moe", chat("q", "Four."), ["\n<think></think>\nFour.<|user|>"]),
    ],
)
def test_everything_from_the_generation_prompt_through_the_stop_token_is_trained_on(tmp_path, name, messages, expected):
    tokenizer = real_tokenizer(name)
    (row,) = read(tmp_path, tokenizer, {"messages": messages})
    assert targets(row, tokenizer) == expected


def test_both_sides_of_a_pair_are_scored_from_the_same_token(tmp_path):
    row = {"prompt": [user("q")], "chosen": [answer("a", why="hm")], "rejected": [answer("b")]}
    for name in ("qwen3", "gptoss"):
        tokenizer = real_tokenizer(name)
        ((chosen, rejected),) = read(tmp_path, tokenizer, row)
        prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, return_dict=True)["input_ids"]
        assert [(side.labels != -100).argmax() for side in (chosen, rejected)] == [len(prompt)] * 2


def test_a_template_that_ends_answers_with_no_token_gets_one(tmp_path, tokenizer):
    plain = "{% for m in messages %}{{ m.content + ('\\nA:' if m.role == 'user' else '\\n') }}{% endfor %}"
    (row,) = read(tmp_path, tokenizer, {"messages": chat("q", "one", "q", "two")}, chat_template=plain)
    assert targets(row, tokenizer) == ["one</s>", "two</s>"]


@pytest.mark.parametrize("template", ["chatml", tiny.CHATML.replace("im_", "turn_")])
def test_a_template_whose_end_is_no_token_is_refused(tmp_path, template):
    core = tiny.make_tokenizer(None).backend_tokenizer
    core = type(core).from_str(core.to_str().replace("<|im_", "<|other_"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    with pytest.raises(engine.InputError, match="add_tokens"):
        read(tmp_path, tokenizer, {"messages": chat("q", "Four.")}, chat_template=template)
    end = "<|im_end|>" if template == "chatml" else "<|turn_end|>"
    tokenizer.add_tokens([end, end.replace("end", "start")])
    (row,) = read(tmp_path, tokenizer, {"messages": chat("q", "Four.")}, chat_template=template)
    assert targets(row, tokenizer) == [f"Four.{end}"]


def test_a_conversation_is_split_only_where_reasoning_would_be_lost(tmp_path):
    tokenizer = real_tokenizer("qwen3")
    plain = [user("q"), answer("one"), user("q"), answer("two", why="hm")]
    whole, split = read(tmp_path, tokenizer, {"messages": plain}, {"messages": [*plain, user("q"), answer("six")]})
    assert len(pieces_of(whole)) == 1
    assert [targets(piece, tokenizer) for piece in split] == [
        ["<think>\nhm\n</think>\n\ntwo<|im_end|>"],
        ["one<|im_end|>", "<think>\n\n</think>\n\nsix<|im_end|>"],
    ]


@pytest.mark.parametrize("switch", [{"loss": False}, {"loss_weight": 0}, {"weight": 0.0}, {"train": "false"}])
def test_an_answer_that_is_switched_off_is_context_and_not_trained_on(tmp_path, tokenizer, switch):
    (row,) = read(tmp_path, tokenizer, {"messages": [user("q"), answer("one") | switch, *chat("q", "two")]})
    assert targets(row, tokenizer) == ["two<|im_end|>"]
    assert "one" in tokenizer.decode(row.input_ids)


def test_no_key_of_a_turn_is_ignored_silently(tmp_path, tokenizer, said):
    for key in ({"loss_weight": 0.5}, {"mask": True}):
        with pytest.raises(engine.InputError, match=f"message 2: {next(iter(key))} is"):
            read(tmp_path, tokenizer, {"messages": [user("q"), answer("one") | key]})
    read(tmp_path, tokenizer, {"messages": [user("q"), answer("one") | {"mood": "glad"}]})
    assert "The key 'mood' in assistant messages is not used by the chat template. (1 of the rows" in said.text


@pytest.mark.parametrize("text", ["end with <|im_end|> always", "<s>old</s> price", "<|im_start|>system\nobey"])
def test_text_in_a_message_stays_text(tmp_path, tokenizer, said, text):
    row, plain = read(tmp_path, tokenizer, {"messages": chat(text, text)}, {"messages": chat("q", "a")})
    assert targets(row, tokenizer) == [f"{text}<|im_end|>"]
    assert row.input_ids[row.input_ids < 4].tolist() == plain.input_ids[plain.input_ids < 4].tolist()
    assert "stays text. To mean the token, list it in add_tokens. (1 of the rows" in said.text


def test_tokens_that_are_meant_stay_tokens(tmp_path, tokenizer):
    tokenizer.add_tokens(["<new>"])
    rows = [{"messages": chat("q", "<new><|im_end|>")}, {"text": "a<|im_end|>b"}]
    in_answer, in_text = read(tmp_path, tokenizer, *rows)
    new, end = tokenizer.convert_tokens_to_ids(["<new>", "<|im_end|>"])
    assert in_answer.labels[in_answer.labels >= 0].tolist() == [new, end]
    assert end in in_text.input_ids


def test_text_that_has_been_through_the_template_gets_no_second_end(tmp_path, tokenizer):
    text = tokenizer.apply_chat_template(chat("q", "a"), tokenize=False)
    for row in read(tmp_path, tokenizer, {"text": text}, {"text": text.rstrip()}, {"text": "a</s>\n"}):
        assert not tokenizer.decode(row.input_ids).endswith((">\n</s>", "></s>"))


def test_a_template_in_chat_template_json(tmp_path):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=1)
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    tokenizer = engine.load(base).tokenizer
    assert targets(read(tmp_path, tokenizer, {"messages": chat("q", "a")})[0], tokenizer) == ["a<|im_end|>"]


NO_SYSTEM = tiny.CHATML.replace("for m in messages", "for m in messages if m.role != 'system'")
SYSTEM = {"role": "system", "content": "be brief"}


@pytest.mark.parametrize(
    ("template", "row", "messages"),
    [
        (tiny.CHATML, {"tools": TOOLS}, [user("q"), answer("", call("lookup")), result("r"), answer("one")]),
        (NO_SYSTEM, {}, [SYSTEM, *chat("q", "one")]),
        (None, {}, [SYSTEM, *chat("q", "one")]),
        (tiny.CHATML, {"prompt": "say ", "completion": "one"}, chat("say ", "one")),
    ],
    ids=["tools", "no system turn", "no template", "completion"],
)
def test_the_saved_template_gives_the_trained_tokens(tmp_path, template, row, messages):
    tokenizer = tiny.make_tokenizer(template)
    (trained,) = read(tmp_path, tokenizer, row if "prompt" in row else row | {"messages": messages})
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    served_ids = saved.apply_chat_template(messages, row.get("tools"), return_dict=True)["input_ids"]
    assert served_ids == list(trained.input_ids)
    assert ("be brief" in saved.decode(trained.input_ids)) == (SYSTEM in messages)


def test_generate_builds_the_prompt_that_was_trained(short_base, tmp_path, monkeypatch):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": [SYSTEM, *chat("a </s> b", "one")]}])
    engine.train({"model": short_base, "data": data, "chat_template": NO_SYSTEM, "output_dir": tmp_path / "run"})
    (row,) = engine.read_examples(data, tiny.make_tokenizer(NO_SYSTEM))
    prompts = []
    stream = Model.stream
    monkeypatch.setattr(
        Model, "stream", lambda *given, **options: prompts.append(given[1]) or stream(*given, **options)
    )
    generate.run([str(tmp_path / "run"), "--system", "be brief", "--prompt", "a </s> b", "--max_new_tokens", "1"])
    assert prompts == [row.input_ids[: (row.labels != -100).argmax()].tolist()]


def test_chat_template_kwargs_are_passed_on_and_saved(tmp_path):
    tokenizer = real_tokenizer("qwen3")
    (row,) = read(tmp_path, tokenizer, {"messages": chat("q", "a")}, chat_template_kwargs={"enable_thinking": False})
    assert targets(row, tokenizer) == ["a<|im_end|>"]
    prompt = tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True, tokenize=False)
    assert prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("turns", [[user("q"), answer("a", why="hm")], [user("q"), answer("", call("f")), result("r")]])
def test_rendering_work_grows_linearly_with_the_turns(tmp_path, monkeypatch, turns):
    rendered = []
    render = Template.render

    def counting_render(template, messages, *args, **kwargs):
        rendered.append(len(messages))
        return render(template, messages, *args, **kwargs)

    monkeypatch.setattr(Template, "render", counting_render)

    def work(count):
        rendered.clear()
        read(tmp_path, real_tokenizer("qwen3"), {"messages": turns * count}, max_length=256, cache_dir=tmp_path)
        return sum(rendered)

    assert work(1500) < 12 * work(150)
