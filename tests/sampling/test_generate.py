"""What `model.generate` takes and returns."""

import numpy as np
import pytest
import torch
import transformers

import engine
from engine.layers.cache.passes import Prefill
from engine.planner import sampling as sizes
from engine.sampling.passes import Passes
from engine.training.load import load_for_inference, model_settings
from tests.support import tiny
from tests.support.sampling import (
    NEW_TOKENS,
    PROMPTS,
    assert_greedy_as_peft,
    assert_logprobs_are_the_models,
    load,
    make_prompts,
    peft_logprobs,
    tokens_of,
)

QUESTION = [{"role": "user", "content": "say hello"}]


@pytest.fixture(scope="module")
def model(base, adapter):
    return load(base, adapter)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (0.6, 0.7)])
def test_frequencies_follow_the_softmax(model, base, adapter, temperature, top_p):
    count = 6000
    (answers,) = model.generate([PROMPTS[2]], max_new_tokens=1, temperature=temperature, top_p=top_p, n=count)
    observed = torch.tensor([answer.token_ids[0] for answer in answers]).bincount(minlength=tiny.VOCAB)
    scores = peft_logprobs((base, adapter), tuple(PROMPTS[2]), (0,)) / temperature
    expected = count * transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)
    assert observed[expected == 0].sum() == 0
    is_common = expected >= 5
    assert (observed[is_common] > 0).sum() > 50
    pearson = ((observed - expected).square() / expected)[is_common].sum()
    cells = is_common.sum()
    assert abs(pearson - cells) < 3.5 * (2 * cells).sqrt()


def test_each_position_has_noise_of_its_own(model):
    (answers,) = model.generate([[5]], max_new_tokens=2, temperature=1e4, n=256)
    assert sum(len(answer.token_ids) == 2 and len(set(answer.token_ids)) == 1 for answer in answers) < 5


def test_messages_texts_and_ids_are_prompts(model):
    tokenizer = model.tokenizer
    templated = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    plain = tokenizer("say hello")["input_ids"]
    prompts = [QUESTION, templated, "say hello", np.array(plain), torch.tensor(plain)]
    answers = tokens_of(model.generate(iter(prompts), max_new_tokens=4))
    assert answers[0] == answers[1] != answers[2] == answers[3] == answers[4]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "say hello"}]}]
    assert tokens_of(model.generate([in_parts], max_new_tokens=4)) == answers[:1]
    assert model.generate([]) == []


def test_an_answer_ends_at_a_stop_token_which_its_text_leaves_out(model):
    (answers,) = model.generate([QUESTION], max_new_tokens=10, temperature=100.0, n=256)
    stopped = [answer for answer in answers if answer.stopped]
    assert {model.tokenizer.decode(answer.token_ids[-1]) for answer in stopped} == {"</s>", "<|im_end|>"}
    for answer in answers:
        assert answer.text == model.tokenizer.decode(answer.token_ids[:-1] if answer.stopped else answer.token_ids)
        assert len(answer.logprobs) == len(answer.token_ids)


def test_an_answer_ends_at_the_models_last_position(tmp_path):
    model = load(tiny.write_model(tmp_path, "gpt2", n_positions=8), None)
    ((answer,),) = model.generate([[5] * 6])
    assert (len(answer.token_ids), answer.stopped) == (2, False)
    with pytest.raises(engine.InputError, match=r"prompts\[0\]: it has 8 tokens, and the model only 8 positions"):
        model.generate([[5] * 8])


def test_a_prompt_is_prefilled_once_and_takes_the_rows_of_answers_that_have_ended(model, monkeypatch):
    passes = []
    run = Passes.run

    def record(self, batch, *arguments):
        passes.append((isinstance(batch.sampling, Prefill), len(batch.ids)))
        run(self, batch, *arguments)

    monkeypatch.setattr(Passes, "run", record)
    monkeypatch.setattr(sizes, "MOST_ROWS", 8)
    monkeypatch.setattr("engine.sampling.sampler.generation_config", lambda *_: {"eos_token_id": range(0, 320, 5)})
    results = model.generate(make_prompts([9] * 12), max_new_tokens=30, temperature=1.0, n=2)
    assert sum(tokens for is_prefill, tokens in passes if is_prefill) == 12 * 9
    decoded = [tokens for is_prefill, tokens in passes if not is_prefill]
    assert sum(decoded) == sum(len(answer.token_ids) - 1 for answers in results for answer in answers)
    last_prefill = max(number for number, (is_prefill, _) in enumerate(passes) if is_prefill)
    assert min(tokens for _, tokens in passes[:last_prefill]) == 7  # the eighth row waits for its neighbour


def test_streamed_tokens_are_the_answers(model):
    seen = []
    answer = model.stream(QUESTION, seen.append, max_new_tokens=5, temperature=1.0, seed=3)
    assert (
        [[seen]]
        == [[answer.token_ids]]
        == tokens_of(model.generate([QUESTION], max_new_tokens=5, temperature=1.0, seed=3))
    )


def test_a_model_for_inference_samples_and_scores_without_gradients(base, adapter):
    model = load_for_inference(model_settings(base, init_adapter=adapter, dtype="fp32"))
    results = model.generate(PROMPTS, max_new_tokens=NEW_TOKENS)
    assert_greedy_as_peft(results, base, adapter)
    assert_logprobs_are_the_models(model, PROMPTS, results)
    assert model.adapters.gradient.untyped_storage().nbytes() == 4

    bare = load_for_inference(model_settings(base, dtype="fp32"))
    assert bare.adapter_parameters() == {}
    with model.adapters_disabled():
        without_adapter = tokens_of(model.generate(PROMPTS, max_new_tokens=NEW_TOKENS))
    assert tokens_of(bare.generate(PROMPTS, max_new_tokens=NEW_TOKENS)) == without_adapter != tokens_of(results)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("hello", {}, "prompts: got a str. Pass a list of prompts"),
        (QUESTION, {}, r"prompts\[0\]: got a dict"),
        ([5, 6], {}, r"prompts\[0\]: got a int"),
        (["a", []], {}, r"prompts\[1\]: it has no tokens"),
        ([["a", "b"]], {}, r"prompts\[0\]: it holds values that are neither"),
        ([[5, -1]], {}, r"prompts\[0\]: it holds values that are neither"),
        ([b"hello"], {}, r"prompts\[0\]: got a bytes"),
        ([[5, 320]], {}, r"prompts\[0\]: token id 320 is beyond"),
        ([[{"content": "hello"}]], {}, r"prompts\[0\].*role"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens: got 0"),
        (["a"], {"max_new_tokens": 10**30}, r"prompts\[0\]: .* need .* GiB .* Lower max_new_tokens"),
        (["a"], {"temperature": float("nan")}, "temperature: got nan"),
        (["a"], {"top_p": 0}, "top_p: got 0"),
        (["a"], {"n": 1.5}, "n: got 1.5"),
        (["a"], {"n": 10**9}, "n: got 1000000000"),
        (["a"], {"seed": None}, "seed: got None"),
    ],
)
def test_bad_input_is_refused(model, prompts, options, message):
    with pytest.raises(engine.InputError, match=message):
        model.generate(prompts, **options)


def test_messages_need_a_template(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    with pytest.raises(engine.InputError, match=r"the model has no chat template\. Pass a text"):
        model.generate([QUESTION])


def test_logits_that_are_not_finite_are_no_answer(base, adapter):
    model = load(base, adapter)
    next(iter(model.adapter_parameters().values())).data.fill_(torch.nan)
    with pytest.raises(engine.InputError, match=r"prompts\[0\]: the logits of new token 1 are not finite"):
        model.generate(["a"], temperature=1.0, top_p=0.5)
