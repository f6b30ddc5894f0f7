"""A tiny run that has learned a few tickets by heart, through formats and a system prompt."""

import engine
from tests.support import tiny

SYSTEM = {"role": "system", "content": "think first"}
FORMATS = {"system_prompt": SYSTEM["content"], "prompt_format": "say {subject}: {body}", "answer_format": "{label}"}
TICKETS = [
    {"subject": "one", "body": "{label}, two", "label": "Paris"},
    {"subject": "three", "body": "four", "label": "hello there"},
    {"subject": "five", "body": "six seven", "label": "ten"},
]


def prompt_of(ticket):
    return f"say {ticket['subject']}: {ticket['body']}"


def train(base, folder):
    """All embedding rows train, so the base differs from it in more than the adapters."""
    data = tiny.write_jsonl(folder / "tickets.jsonl", TICKETS)
    config = {"model": base, "data": data, "output_dir": folder / "run", "train_embeddings": "all", "dtype": "fp32"}
    history = engine.train(config | FORMATS | {"max_steps": 50, "learning_rate": 1e-2})
    assert history[-1]["loss"] < 0.05
    return folder / "run"
