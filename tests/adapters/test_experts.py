"""Adapters on stacked experts and on routers, to and from stock PEFT."""

import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.model import choose_adapters
from tests.support import reference, tiny
from tests.support.runs import adapter_of

ROWS = tiny.make_rows([3, 12])
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def shapes_of(parameters):
    return {name: parameter.shape for name, parameter in parameters.items()}


def assert_peft_loads_the_same(base, model, folder):
    """PEFT builds exactly our adapters, finds all their tensors, and computes what we do."""
    model.save_adapter(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        loaded = reference.load(base, folder)
    assert shapes_of(reference.parameters(loaded)) == shapes_of(model.adapter_parameters())
    assert reference.error(model.logprobs(ROWS)[1], reference.logprobs(loaded, ROWS[1])) < 1e-5


def randomize(model):
    for parameter in model.adapter_parameters().values():
        parameter.data.normal_(0, 0.05)
    return model


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3-moe", {"target_modules": SEVEN}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": ["gate_up_proj", "2.mlp.experts.down_proj"]}),
        (
            "qwen3-moe",
            {
                "target_parameters": [*tiny.EXPERTS, "gate.weight"],
                "rank_pattern": {"0.mlp.experts.down_proj": 3, "gate.weight": 2},
                "alpha_pattern": {"2.mlp.experts.gate_up_proj": 3, "gate.weight": 20},
            },
        ),
    ],
)
def test_pefts_adapter_gives_pefts_gradients_and_is_saved_as_it_was(zoo, tmp_path, family, fields):
    base = zoo(family)[0]
    adapter = tiny.write_adapter(base, tmp_path / "adapter", **fields)
    expected_loss, expected = reference.gradients(reference.load(base, adapter), ROWS)
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    assert model.forward_backward(ROWS).item() == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_same(reference.engine_gradients(model), expected)
    assert_peft_loads_the_same(base, model, tmp_path / "saved")
    reference.assert_same(adapter_of(tmp_path / "saved"), adapter_of(adapter), 0)


@pytest.mark.parametrize(
    ("family", "modules", "parameters"),
    [
        ("qwen3-moe", SEVEN, []),
        ("qwen3-moe", ["down_proj", "gate"], []),
        ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"], []),
        ("mixtral", [], ["experts.gate_up_proj"]),
    ],
)
def test_names_mean_what_they_do_in_peft(zoo, tmp_path, family, modules, parameters):
    base = zoo(family)[0]
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=modules, target_parameters=parameters)
    expected = peft.get_peft_model(tiny.load_model(base), config)
    lora = engine.Lora(r=4, alpha=6, dropout=0.1, target_modules=modules, target_parameters=parameters)
    model = engine.load(base, lora=lora, dtype="fp32")
    assert shapes_of(model.adapter_parameters()) == shapes_of(reference.parameters(expected))
    for name, parameter in reference.parameters(expected).items():
        assert model.adapter_parameters()[name].std().item() == pytest.approx(parameter.std().item(), rel=0.2)
    assert {model.definition.lora.scale_of(target) for target in model.definition.modules} == {1.5}
    assert_peft_loads_the_same(base, randomize(model), tmp_path)


def test_all_linear_leaves_the_experts_frozen_here_and_in_peft(zoo, tmp_path, said):
    base = zoo("qwen3-moe")[0]
    model = engine.load(base, dtype="fp32")
    parameters = model.adapter_parameters()
    assert {name.split(".")[-3] for name in parameters} == set(SEVEN)
    assert f"Trainable parameters: {sum(each.numel() for each in parameters.values()):,}." in said.text
    assert "stay frozen. To train them, set lora_target_parameters: mlp.experts.gate_up_proj,mlp" in said.text
    assert_peft_loads_the_same(base, randomize(model), tmp_path)


def test_dropout_skips_experts_and_routers(zoo):
    losses = []
    for dropout in (0, 0.5):
        lora = engine.Lora(dropout=dropout, target_modules=[], target_parameters=[*tiny.EXPERTS, "gate.weight"])
        model = engine.load(zoo("mixtral")[0], lora=lora, dtype="fp32")
        torch.manual_seed(0)
        losses.append(randomize(model).forward_backward(ROWS).item())
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("mixtral", {"target_parameters": "expert.down_proj"}, "Did you mean 'mlp.experts.down_proj'"),
        ("mixtral", {"target_parameters": "q_proj.weight"}, "Name that module in lora_target_modules"),
        ("mixtral", {"target_modules": "experts"}, "go into lora_target_parameters: mlp.gate.weight, mlp.experts"),
        ("mixtral", {"target_modules": "q_proj,w1"}, "without also targeting w3"),
        ("mixtral", {"target_modules": []}, "lora_target_modules: the list is empty"),
        ("llama", {"target_parameters": tiny.EXPERTS}, "It has no experts"),
        ("olmoe", {"target_parameters": tiny.EXPERTS}, "lora_target_parameters needs the fused layers"),
        ("olmoe", {"target_modules": SEVEN}, "experts can get adapters only on the fused path"),
    ],
)
def test_targets_that_cannot_be_met_are_refused(zoo, family, fields, message):
    with pytest.raises(engine.InputError, match=message):
        engine.load(zoo(family)[0], lora=engine.Lora(**fields))


def test_an_adapter_on_experts_is_refused_on_the_generic_path(zoo, tmp_path):
    base = zoo("olmoe")[0]
    adapter = tiny.write_adapter(base, tmp_path, target_parameters=tiny.EXPERTS)
    with pytest.raises(engine.InputError, match=r"has target_parameters\. They need the fused layers"):
        engine.load(base, init_adapter=adapter)


def test_an_adapter_on_single_experts_is_stacked_as_peft_does(zoo, tmp_path):
    base = zoo("mixtral")[0]
    config = tiny.load_model(base).config
    hidden = config.hidden_size
    width = config.intermediate_size
    sizes = {"gate": (config.num_local_experts, hidden)}
    for expert in range(config.num_local_experts):
        sizes |= {f"experts.{expert}.{name}": (width, hidden) for name in ("w1", "w3")}
        sizes[f"experts.{expert}.w2"] = (hidden, width)
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for name, (outputs, inputs) in sizes.items():
            module = f"base_model.model.model.layers.{layer}.block_sparse_moe.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(2, inputs) / 10
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, 2) / 10
    save_file(tensors, tmp_path / WEIGHTS)
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["gate", "w1", "w2", "w3"]).save_pretrained(tmp_path)

    model = engine.load(base, init_adapter=tmp_path, dtype="fp32")
    expected = reference.load(base, tmp_path)
    reference.assert_same(reference.engine_weights(model), reference.parameters(expected), 0)
    assert reference.error(model.logprobs(ROWS)[1], reference.logprobs(expected, ROWS[1])) < 1e-5
    edit_config(tmp_path, use_rslora=True)
    with pytest.raises(engine.InputError, match="does not stack exactly under use_rslora"):
        engine.load(base, init_adapter=tmp_path)


def test_the_swapped_layout_of_old_peft_is_refused(zoo, tmp_path):
    base, adapter = zoo("mixtral")
    oblong = shutil.copytree(adapter, tmp_path / "oblong")
    tensors = load_file(oblong / WEIGHTS)
    for a_key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        b_key = a_key.replace("lora_A", "lora_B")
        tensors |= {a_key: tensors[b_key].T.contiguous(), b_key: tensors[a_key].T.contiguous()}
    save_file(tensors, oblong / WEIGHTS)
    with pytest.raises(engine.InputError, match=r"PEFT 0\.18 or older"):
        engine.load(base, init_adapter=oblong)

    base = zoo("qwen3-moe")[0]  # its experts are as wide as the model
    square = tiny.write_adapter(base, tmp_path / "square", target_modules=[], target_parameters=["experts.down_proj"])
    engine.load(base, init_adapter=square).save_adapter(tmp_path / "ours")
    engine.load(base, init_adapter=tmp_path / "ours")
    edit_config(square, peft_version="0.18.1")
    with pytest.raises(engine.InputError, match=r"PEFT 0\.18 or older"):
        engine.load(base, init_adapter=square)


@pytest.mark.parametrize("reached_experts", [True, False])
def test_a_resumed_run_keeps_its_targets_and_its_dropout(zoo, tmp_path, monkeypatch, reached_experts):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = {"model": zoo("qwen3-moe")[0], "data": data, "dtype": "fp32", "output_dir": tmp_path / "run"}
    config |= {"lr_scheduler": "constant", "learning_rate": 1e-2, "lora_target_modules": SEVEN, "lora_r": 2}
    with monkeypatch.context() as patch:
        if not reached_experts:
            patch.setattr(choose_adapters, "convert_config", lambda peft_config, _: peft_config)
        engine.train(config | {"max_steps": 1, "lora_dropout": 0.3})
        engine.train(config | {"max_steps": 3, "lora_dropout": 0.3, "output_dir": tmp_path / "unbroken"})
    engine.train(config | {"max_steps": 2})
    engine.train(config | {"max_steps": 3})
    assert any("experts" in key for key in adapter_of(tmp_path / "run")) == reached_experts
    reference.assert_same(adapter_of(tmp_path / "run"), adapter_of(tmp_path / "unbroken"))
    assert ("mlp.experts.gate_up_proj" in (tmp_path / "run/README.md").read_text()) == reached_experts
    with pytest.raises(engine.InputError, match=r"lora_target_parameters: it was .*, and is now .*mlp.gate.weight"):
        engine.train(config | {"max_steps": 4, "lora_target_parameters": "gate.weight"})
