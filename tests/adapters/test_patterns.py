"""`rank_pattern` and `alpha_pattern` in an init_adapter."""

import json
import shutil

import pytest
import torch

import engine
from engine.adapters import expressions
from tests.support import reference, tiny

ROWS = tiny.make_rows([3, 12])
# The first pattern that matches wins, and `proj` matches nothing, as it does not start at a dot.
RANKS = {"0.self_attn.k_proj": 7, "[kv]_proj": 2, "proj": 9, r"layers\.1\.mlp\.up_proj": 5, "embed_tokens": 3}
ALPHAS = {"^model.layers.0.mlp.down_proj": 20, "q_proj": 3, "lm_head": 2.5}
TARGETS = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]


def with_config(adapter, folder, **fields):
    shutil.copytree(adapter, folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.mark.filterwarnings("ignore:.*(did not match any|save_embedding_layers)")
@pytest.mark.parametrize(("activation", "use_rslora"), [("silu", False), ("silu", True), ("relu", True)])
def test_patterns_give_pefts_numbers_on_both_paths(tmp_path, activation, use_rslora):
    base = tiny.write_model(tmp_path / "base", hidden_act=activation)
    fields = {"rank_pattern": RANKS, "alpha_pattern": ALPHAS, "use_rslora": use_rslora}
    adapter = tiny.write_adapter(base, tmp_path / "adapter", target_modules=TARGETS, **fields)
    expected_loss, expected = reference.gradients(reference.load(base, adapter), ROWS)
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    assert model.forward_backward(ROWS).item() == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_same(reference.engine_gradients(model), expected)

    model.save_adapter(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/adapter_config.json").read_text())
    assert {key: saved[key] for key in fields} == fields
    before = reference.logprobs(reference.load(base, adapter), ROWS[1])
    assert torch.equal(reference.logprobs(reference.load(base, tmp_path / "saved"), ROWS[1]), before)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rank_pattern": {"q_proj(": 4}}, "'q_proj\\(' is not a regular expression"),
        ({"alpha_pattern": {r"(.|\w|\S)*\d\d\d": 4}}, "takes too long to match"),
        ({"rank_pattern": {"q_proj": 0}}, "rank_pattern of 'q_proj': got '0'"),
        ({"alpha_pattern": {"q_proj": None}}, "alpha_pattern: .* should map names to numbers"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern: .* should map names to numbers"),
    ],
)
def test_bad_patterns_are_refused(short_base, short_adapter, tmp_path, monkeypatch, fields, message):
    monkeypatch.setattr(expressions, "_MOST_SECONDS", 0.2)
    with pytest.raises(engine.InputError, match=message):
        engine.load(short_base, init_adapter=with_config(short_adapter, tmp_path / "edited", **fields))


def test_a_checkpoint_with_other_patterns_is_of_another_run(short_base, short_adapter, tmp_path):
    model = engine.load(short_base, init_adapter=short_adapter)
    engine.save_checkpoint(tmp_path / "run", model, engine.Optimizer(model))
    edited = with_config(short_adapter, tmp_path / "edited", alpha_pattern={"q_proj": 1})
    model = engine.load(short_base, init_adapter=edited)
    with pytest.raises(engine.InputError, match="some adapters have a different rank or alpha"):
        engine.load_checkpoint(tmp_path / "run", model, engine.Optimizer(model))
