"""Tokens whose embedding rows the base has left at zero."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.cli import merge
from tests.support import reference, tiny
from tests.support.ranks import run_ranks
from tests.support.rows import chat
from tests.support.runs import adapter_of

END = 3  # <|im_end|>
ZERO = [END, 200, 300]  # the tokens whose rows are near zero


def with_zero_rows(folder, **fields):
    weights = load_file(tiny.write_model(folder, num_hidden_layers=2, **fields) / "model.safetensors")
    weights["model.embed_tokens.weight"][ZERO] *= 1e-4
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return with_zero_rows(tmp_path_factory.mktemp("base"))


def config_for(base, tmp_path, row):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row])
    return {"model": base, "data": data, "output_dir": tmp_path / "run", "dtype": "fp32", "lr_scheduler": "constant"}


def trained_rows(folder):
    indices = json.loads((folder / "adapter_config.json").read_text()).get("trainable_token_indices")
    return indices["embed_tokens"] if isinstance(indices, dict) else indices


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"messages": chat("q", "a")}, {}, [END]),
        ({"text": "a<|im_end|>b"}, {}, [END]),
        ({"input_ids": [5, 300, 6, 200, 7]}, {}, [200, 300]),
        ({"text": "a"}, {"add_tokens": ["<|im_end|>", "<new>"]}, [END, tiny.VOCAB]),
        ({"text": "a"}, {}, None),
        ({"messages": chat("q", "a")}, {"train_embeddings": "none"}, None),
    ],
)
def test_the_rows_of_those_that_occur_are_trained(base, tmp_path, said, row, keys, expected):
    engine.train(config_for(base, tmp_path, row) | keys)
    assert trained_rows(tmp_path / "run") == expected
    assert ("`lorafleet merge` before serving" in said.text) == bool(expected)


@pytest.mark.parametrize("tied", [False, True])
def test_they_train_as_in_peft_through_a_stop_and_a_merge(tmp_path, tied):
    base = with_zero_rows(tmp_path / "base", tie_word_embeddings=tied)
    row = engine.Example([5, 300, 6, END, 7, END])
    config = config_for(base, tmp_path, row) | {"optimizer": "sgd", "learning_rate": 0.01}
    engine.train(config)
    expected = reference.load(base, tmp_path / "run/checkpoint-1")
    reference.train(expected, [[row]], torch.optim.SGD(reference.parameters(expected).values(), lr=0.01))
    run_ranks(2, engine.train, config | {"max_steps": 2, "parallel": "fsdp" if tied else "pipeline"})
    assert trained_rows(tmp_path / "run") == [END, 300]
    reference.assert_same(adapter_of(tmp_path / "run"), reference.parameters(expected))
    merge.run([str(tmp_path / "run"), str(tmp_path / "merged")])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert reference.error(reference.logprobs(merged, row), reference.logprobs(expected, row)) < 1e-4


def test_a_run_that_began_without_them_goes_on_without_them(base, tmp_path):
    config = config_for(base, tmp_path, {"messages": chat("q", "a")})
    engine.train(config | {"train_embeddings": "none"})
    engine.train(config | {"train_embeddings": "auto", "max_steps": 2})
    assert trained_rows(tmp_path / "run") is None


def test_load_trains_those_of_the_template_and_refuses_others(base, tmp_path):
    engine.load(base).save_adapter(tmp_path / "adapter")
    assert trained_rows(tmp_path / "adapter") == [END]
    plain = with_zero_rows(tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    with pytest.raises(engine.InputError, match=r"untrained tokens.*: <\|im_end\|>.*add_tokens"):
        engine.load(plain).forward_backward([engine.Example([5, END, 6])])
    assert engine.load(plain, add_tokens=["<|im_end|>"]).forward_backward([engine.Example([5, END, 6])]).isfinite()


def test_a_custom_loops_checkpoint_without_them_still_loads(base, tmp_path):
    row = engine.Example([5, tiny.VOCAB, END, 6])
    earlier = engine.load(base, add_tokens=["<new>"], train_embeddings="new", dtype="fp32")
    optimizer = engine.Optimizer(earlier, 0.01)
    earlier.forward_backward([row])
    optimizer.step()
    engine.save_checkpoint(tmp_path, earlier, optimizer)
    model = engine.load(base, add_tokens=["<new>"], dtype="fp32")
    engine.load_checkpoint(tmp_path, model, engine.Optimizer(model))
    assert reference.error(model.logprobs([row])[0], earlier.logprobs([row])[0]) < 1e-6
