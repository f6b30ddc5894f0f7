"""Under every template that TRL ships, exactly what the model must write is trained on.

Where TRL has a training copy of the template, which marks the answers, the labels are also compared with that.
"""

import re
from itertools import groupby

import pytest
from jinja2 import TemplateError

from tests.support.real_templates import NAMES, real_tokenizer, source, training_copy
from tests.support.rows import answer, call, pieces_of, read, result, targets, user

# The model must write every word that starts with Own, and none that starts with Given.
CONVERSATIONS = {
    "one turn": [user("Given1"), answer("Own1")],
    "several turns": [user("Given1"), answer("Own1"), user("Given2"), answer("Own2")],
    "reasoning": [user("Given1"), answer("Own1", why="Own2")],
    "earlier reasoning": [user("Given1"), answer("Own1", why="Own2"), user("Given2"), answer("Own3", why="Own4")],
    "call": [user("Given1"), answer("", call("Own1")), result("Given2"), answer("Own2")],
    "text beside a call": [user("Given1"), answer("Own1", call("Own2"))],
    "two calls": [user("Given1"), answer("", call("Own1"), call("Own2", 2), why="Own3")],
}
# These templates have no way to print a turn with both.
TEXT_OR_CALL = "llama3_[12]|muse_glimmer.*|mistral_7b_v0_3|mistral_nemo"


def without_empty_reasoning(text):
    return re.sub(r"^\s*(<think>)?\s*(</think>)?\s*", "", text)


# Where we differ from TRL on purpose: a pattern of templates, the reason, and a function that removes the difference.
DIFFERENCES = [
    (
        ".*",
        "The model stops at its stop token, so it never writes the line break or the second end token that follows.",
        lambda text: re.sub(r"(?<=<\|end\|>)\s*</s>$", "", text).rstrip(),
    ),
    (
        "qwen3|nemotron|deepseek|olmo3_think|lfm2_2_5|laguna",
        "Of <think></think>, the model writes what the generation prompt leaves open, which is checked apart. "
        "Earlier answers are trained as a server shows them again, where TRL's copies put the block back.",
        without_empty_reasoning,
    ),
    (
        "olmo3_instruct",
        "The model's own template ends a conversation with the EOS, and TRL's copy has changed that.",
        lambda text: text.replace("</s>", "<|im_end|>"),
    ),
    (
        "mistral_v2|diffusion_gemma",
        "The generation prompt ends before the space or the header that opens the answer, so the model writes it.",
        lambda text: text.removeprefix("<|turn>model\n").lstrip(" "),
    ),
]


def words(prefix, value):
    return set(re.findall(rf"{prefix}\d", str(value)))


def trl_targets(tokenizer, template, messages):
    try:
        found = tokenizer.apply_chat_template(
            messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
        )
    except (TemplateError, TypeError):
        return []
    runs = groupby(zip(found["input_ids"], found["assistant_masks"], strict=True), key=lambda token: token[1])
    return [tokenizer.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]


def assert_trains_on_what_the_model_writes(tokenizer, messages, pieces, lost):
    trained = [text for piece in pieces for text in targets(piece, tokenizer)]
    assert words("Own", trained) == words("Own", messages) - lost
    assert not words("Given", trained)
    assert words("Given", tokenizer.decode(pieces[-1].input_ids)) == words("Given", messages)
    assert all(text.endswith(tuple(tokenizer.get_added_vocab())) for text in trained), "a stop token"
    # As a server builds it with the saved template. Its last space may merge with the answer's first token.
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    starts = [
        tokenizer.decode(piece.input_ids[:at])
        for piece in pieces
        for at in range(1, len(piece))
        if piece.labels[at - 1] == -100 != piece.labels[at]
    ]
    assert prompt in starts or prompt.removesuffix(" ") in starts


def assert_same_targets(name, ours, theirs):
    for templates, _, remove_difference in DIFFERENCES:
        if re.match(templates, name):
            ours = list(map(remove_difference, ours))
            theirs = list(map(remove_difference, theirs))
    assert ours == theirs


@pytest.mark.parametrize("name", NAMES)
def test_labels(tmp_path, name, said):
    tokenizer = real_tokenizer(name)
    compared = set()
    for kind, messages in CONVERSATIONS.items():
        print(kind)
        tokenizer.chat_template = source(name)
        (row,) = read(tmp_path, tokenizer, {"messages": messages}, cache_dir=tmp_path)
        lost = {"Own1"} if re.fullmatch(TEXT_OR_CALL, name) and kind == "text beside a call" else set()
        assert not lost or "leaves out the text beside a tool call. (1 of the rows" in said.text
        assert_trains_on_what_the_model_writes(tokenizer, messages, pieces_of(row), lost)
        theirs = trl_targets(tokenizer, training_copy(name), messages) if training_copy(name) else []
        # Where TRL refuses or loses a part of the conversation, the check above has shown that we do not.
        if words("Own", theirs) == words("Own", messages):
            assert_same_targets(name, [text for piece in pieces_of(row) for text in targets(piece, tokenizer)], theirs)
            compared.add(kind)
    # These take a message only as a list of parts, which we give them and this test does not give TRL.
    if training_copy(name) and not re.match("idefics|smolvlm|llava", name):
        assert compared >= {"one turn", "several turns"}
