"""Rows as prompts, under the real chat templates."""

import pytest

import engine
from engine.chat.encoder import ChatEncoder
from engine.config.schema import RunSettings
from engine.config.sources import InMemory
from engine.data.prompts import PromptReader
from engine.data.rows import from_memory, recipe_of
from tests.support.real_templates import NAMES, real_tokenizer
from tests.support.rows import answer, user


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("why", [None, "hm"])
def test_training_eval_generate_and_a_server_build_the_same_prompt(name, why):
    tokenizer = real_tokenizer(name)
    earlier = [user("one"), answer("two"), user("three")]
    rows = [{"messages": [*earlier, answer("Paris", why=why)]}]
    (trained,) = engine.read_examples(rows, tokenizer, system_prompt="be brief")
    reader = PromptReader(tokenizer, recipe_of(RunSettings(model="-", system_prompt="be brief"), tokenizer))
    (row,) = reader.read([from_memory(InMemory(rows, "data"), ())])
    prompt_ids, answer_ids = reader.as_trained(row)
    assert trained.input_ids.tolist()[: len(prompt_ids + answer_ids)] == prompt_ids + answer_ids
    assert reader.chat.final_text(tokenizer.decode(answer_ids[:-1])) == "Paris"
    served = tokenizer.apply_chat_template(earlier, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert reader.prompt_ids(row) == served
    assert tokenizer.decode(served).rstrip() == tokenizer.decode(prompt_ids).rstrip()
    assert "be brief" in tokenizer.decode(served)


def test_which_templates_invite_reasoning():
    def invites(name, **variables):
        return ChatEncoder(real_tokenizer(name), variables).invites_reasoning()

    assert invites("qwen3")
    assert invites("gptoss")
    assert not invites("qwen3", enable_thinking=False)
    assert not invites("llama3")
