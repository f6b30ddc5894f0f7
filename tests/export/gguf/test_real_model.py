"""SmolLM2, trained on tickets and exported as users do it, in real llama.cpp and real Ollama."""

import csv
from pathlib import Path

import pytest

import engine
from engine.chat.encoder import ChatEncoder
from engine.chat.fallbacks import turn
from engine.cli import export as command
from tests.support.convertible import SMOLLM
from tests.support.servers import llama_prompt, llama_server, needs_llama_cpp, needs_ollama, ollama_chat, ollama_create

pytestmark = needs_llama_cpp

TICKETS = Path(__file__).parents[3] / "examples/tickets.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The file, and for each conversation its tokens and our answer. Four tickets are soon learned by heart."""
    folder = tmp_path_factory.mktemp("tickets")
    with TICKETS.open() as file:
        tickets = list(csv.DictReader(file))[:4]
    conversations = [[turn("system", "Classify."), turn("user", ticket["subject"])] for ticket in tickets]
    rows = [
        {"messages": [*messages, turn("assistant", ticket["label"])]}
        for messages, ticket in zip(conversations, tickets, strict=True)
    ]
    model = engine.load(SMOLLM, dtype="fp32")
    examples = engine.read_examples(rows, model.tokenizer)
    optimizer = engine.Optimizer(model, learning_rate=2e-3)
    for _ in range(8):
        model.forward_backward(examples)
        optimizer.step()
    model.save_adapter(folder / "run")
    command.run([str(folder / "run"), str(folder / "tickets.gguf")])

    answers = [completions[0] for completions in model.generate(conversations, max_new_tokens=8)]
    assert all(answer.stopped for answer in answers)
    assert {answer.text for answer in answers} <= {ticket["label"] for ticket in tickets}
    prompts = [ChatEncoder(model.tokenizer).encode_prompt(messages, "messages") for messages in conversations]
    return folder / "tickets.gguf", list(zip(conversations, prompts, answers, strict=True))


def test_llama_cpp_gives_our_answers_and_stops(trained):
    gguf, cases = trained
    with llama_server(gguf) as server:
        for messages, prompt, ours in cases:
            assert llama_prompt(server, messages) == prompt
            theirs = server.call("/v1/chat/completions", messages=messages, temperature=0, max_tokens=8)["choices"][0]
            assert (theirs["message"]["content"], theirs["finish_reason"]) == (ours.text, "stop")


@needs_ollama
def test_ollama_gives_our_answers_and_stops(trained, ollama):
    gguf, cases = trained
    ollama_create(ollama, "tickets", gguf.with_name("Modelfile"))
    for messages, prompt, ours in cases:
        theirs = ollama_chat(ollama, "tickets", messages, options={"num_predict": 8})
        assert theirs["prompt_eval_count"] == len(prompt)
        assert (theirs["message"]["content"], theirs["done_reason"]) == (ours.text, "stop")
