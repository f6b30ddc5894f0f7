"""`lorafleet generate`."""

import peft
import pytest

import engine
from engine.cli import generate as command
from engine.export import generate
from tests.support import reference, tiny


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


def test_an_added_token_gets_the_per_layer_inputs_that_it_had_in_training(zoo, tmp_path, monkeypatch):
    model = engine.load(zoo("gemma4")[0], add_tokens=["<new>"], dtype="fp32")
    model.save_adapter(tmp_path)
    loaded = []
    add_adapter = generate._add_adapter
    monkeypatch.setattr(generate, "_add_adapter", lambda *given: loaded.append(add_adapter(*given)) or loaded[0])
    monkeypatch.setattr(generate, "_choose_dtype", lambda _: model.dtype)
    command.run([str(tmp_path), "--prompt", "<new>", "--max_new_tokens", "2"])
    row = engine.Example([5, tiny.VOCAB, 7, 9])
    with loaded[0].device:
        assert reference.error(reference.logprobs(loaded[0], row), model.logprobs([row])[0]) < 1e-5


def test_an_adapter_that_peft_leaves_out_is_not_ignored(adapter, monkeypatch):
    def without_the_mlp(base, result):
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))

    monkeypatch.setattr(generate, "_add_adapter", without_the_mlp)
    with pytest.raises(engine.InputError, match=r"does not load the adapter on model.layers.0.mlp.gate_proj"):
        command.run([str(adapter), "--prompt", "hi"])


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
