"""A server's tokens and log-probabilities against those of our own model."""

import numpy as np

import engine
from engine.chat.encoder import ChatEncoder
from tests.support.servers import llama_likeliest, llama_prompt, llama_server, ollama_chat

MESSAGES = [{"role": "user", "content": "what is the capital of France? say one two three"}]
EXACT = 1e-4
GELU = 5e-3  # llama.cpp looks GELU up in a table of 16-bit values


def largest_error(server, model, messages=MESSAGES):
    """Over the eight likeliest tokens, at each of four steps of a greedy answer."""
    ids = ChatEncoder(model.tokenizer).encode_prompt(messages, "messages")
    assert llama_prompt(server, messages) == ids
    rows = []
    theirs = []
    for _ in range(4):
        likeliest = llama_likeliest(server, ids, 8)
        rows += [_row(ids, id_) for id_ in likeliest]
        theirs += likeliest.values()
        ids = [*ids, max(likeliest, key=likeliest.get)]
    assert len(rows) == 32
    return max(abs(ours.item() - logprob) for ours, logprob in zip(model.logprobs(rows), theirs, strict=True))


def assert_as_ours(server, model, tolerance=EXACT, messages=MESSAGES):
    assert largest_error(server, model, messages) < tolerance
    with model.adapters_disabled():
        assert largest_error(server, model, messages) > 10 * GELU


def adapter_server(export, run, folder, *flags):
    adapter = export(run, folder / "a.gguf", "--adapter_only", "--type", "f32", *flags)
    return llama_server(export(run, folder / "a-base.gguf", "--base", "--type", "f32"), "--lora", adapter)


def ollama_error(server, name, model, llama, messages=MESSAGES):
    """Over the eight likeliest first tokens. Ollama gives no ids, so llama.cpp says which they are."""
    ids = ChatEncoder(model.tokenizer).encode_prompt(messages, "messages")
    rows = [_row(ids, id_) for id_ in llama_likeliest(llama, ids, 8)]
    ours = sorted(logprob.item() for logprob in model.logprobs(rows))
    # It reports nothing for half a character, which a random model may well write. The format leaves the figures be.
    answer = ollama_chat(
        server, name, messages, format="json", logprobs=True, top_logprobs=8, options={"num_predict": 1}
    )
    assert answer["prompt_eval_count"] == len(ids)
    theirs = sorted(token["logprob"] for token in answer["logprobs"][0]["top_logprobs"])
    return max(abs(one - other) for one, other in zip(ours, theirs, strict=True))


def _row(prompt, token):
    return engine.Example(np.array([*prompt, token]), np.array([-100] * len(prompt) + [token]))
