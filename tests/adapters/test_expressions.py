"""Regular expressions and exclusions as targets, against the modules that PEFT gives an adapter."""

import peft
import pytest

import engine
from engine.config.schema import ModelSettings, check
from engine.model.definition import ModelDefinition
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks


def modules_of(base, targets, excluded=None):
    values = {"model": base, "lora_target_modules": targets, "lora_exclude_modules": excluded}
    return ModelDefinition.from_settings(check(ModelSettings, values), needs_tokenizer=False).modules


@pytest.mark.parametrize(
    ("targets", "excluded"),
    [
        (r"model.layers.[\d]+.(mlp|cross_attn|self_attn).(up|down|q)_proj", None),
        (r".*\.layers\.(0|2)\.self_attn\.[qv]_proj|lm_head", None),
        (r"^(?!model\.layers\.0\.).*q_proj", ["layers.1.self_attn.q_proj"]),
        ("all-linear", r".*\.[0-1]{1,2}\.mlp.*"),
        ("all-linear", ["o_proj", "lm_head"]),
    ],
)
def test_they_mean_what_they_do_in_peft(base, targets, excluded):
    model = peft.get_peft_model(
        tiny.load_model(base), peft.LoraConfig(target_modules=targets, exclude_modules=excluded)
    )
    assert sorted(modules_of(base, targets, excluded)) == sorted(model.targeted_module_names)


@pytest.mark.parametrize("name", ["gemma3-with-images", "qwen3.5-with-images"])
@pytest.mark.parametrize("path", ["model.language_model", "language_model.model", "model"])
def test_a_multimodal_model_takes_the_paths_of_any_of_its_classes(zoo, name, path):
    modules = modules_of(zoo(name)[0], rf"{path}.layers.[01].mlp.up_proj|.*lm_head", ".*vision.*")
    assert [module.partition("layers.")[2] for module in modules] == ["0.mlp.up_proj", "1.mlp.up_proj", ""]


def test_experts_stay_frozen(zoo):
    modules = modules_of(zoo("qwen3.5-moe")[0], ".*(gate|up|down)_proj")
    assert modules
    assert all(".shared_expert." in module for module in modules)


@pytest.mark.parametrize(
    ("targets", "excluded", "message"),
    [
        ("(q|v)_proj", None, "has to match a whole name, such as model.layers.0."),
        (".*(q_proj", None, "is not a regular expression"),
        (r"(.|\w|\S)*\d\d\d", None, "takes too long to match"),
        ("all-linear", "o_prj", "lora_exclude_modules: 'o_prj' matches no module.*Did you mean 'o_proj'"),
        ("q_proj", ".*attn.*", "leaves no module"),
    ],
)
def test_refusals(base, monkeypatch, targets, excluded, message):
    monkeypatch.setattr("engine.adapters.expressions._MOST_SECONDS", 0.2)
    with pytest.raises(engine.InputError, match=message):
        modules_of(base, targets, excluded)


def train_in_a_pipeline(base, folder):
    lora = engine.Lora(r=4, target_modules=r".*\.0\..*_proj", exclude_modules=["k_proj", "up_proj"])
    model = engine.load(base, lora=lora, dtype="fp32", parallel="pipeline")
    model.save_adapter(folder)
    return train_steps(model, BATCHES)


def test_a_stage_without_adapters_and_the_files_that_peft_loads(base, tmp_path):
    results = run_ranks(2, train_in_a_pipeline, base, tmp_path)
    expected = reference_steps(reference.load(base, tmp_path), max_grad_norm=1.0)
    assert len(expected["end"]) == 2 * 5
    assert_same_run(results, expected)


def test_another_tools_config_skips_names_that_the_model_lacks(base, tmp_path, said):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows([2]))
    config = {"model": base, "data": data, "output_dir": tmp_path / "run", "adapter": "lora", "max_steps": 1}
    with pytest.raises(engine.InputError, match="has no module 'c_fc'"):
        engine.train(config | {"lora_target_modules": "c_fc"})
    config["lora_target_modules"] = "q_proj,c_fc"
    engine.train(config)
    assert "this model has no c_fc" in said.text
    assert len(engine.train(config | {"max_steps": 2})) == 2
    assert len(engine.train(tmp_path / "run/lorafleet.yaml")) == 2
