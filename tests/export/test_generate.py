"""`lorafleet generate`."""

import pytest

import engine
from engine.cli import generate as command
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama", "none"), ("qwen3", "nf4"), ("qwen3.5-with-images", "none"), ("gpt2", "none")]
)
def test_it_gives_the_trained_answer_and_stops(zoo, name, quantize, tmp_path, capsys):
    answer = "<new> one \x1b two"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "say", "output": answer}])
    config = {"model": zoo(name)[0], "data": data, "output_dir": tmp_path / "run", "add_tokens": ["<new>"]}
    metrics = engine.train(
        config | {"train_embeddings": "all", "quantize": quantize, "max_steps": 30, "learning_rate": 1e-2}
    )
    assert metrics[-1]["loss"] < 0.1
    capsys.readouterr()
    command.run([str(tmp_path / "run"), "--prompt", "say"])
    assert capsys.readouterr().out == "<new> one \\x1b two\n"


def test_sampling_follows_the_seed(adapter, capsys):
    def answer(*flags):
        command.run([str(adapter), "--prompt", "one two", "--max_new_tokens", "8", *flags])
        return capsys.readouterr().out

    hot = ["--temperature", "2"]
    assert answer(*hot) == answer(*hot)
    assert len({answer(), answer("--raw"), answer("--system", "think"), answer(*hot), answer(*hot, "--seed", "1")}) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "prompt is not set. Pass --prompt:"),
        (["--prompt", "two", "words"], "in quotes"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["--prompt", "a", "--max_tokens", "3"], "Did you mean 'max_new_tokens'"),
    ],
)
def test_refusals(adapter, flags, message):
    with pytest.raises(engine.InputError, match=message):
        command.run([str(adapter), *flags])
