"""What experts could break. test_families.py has what all families must do."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.hardware.profile import GpuProfile
from engine.model.paths import spec_of
from tests.support import published, reference, tiny
from tests.support.families import ROWS, assert_as_peft, edited, gradients
from tests.support.halves import assert_16_bits_are_accurate
from tests.support.ranks import run_ranks
from tests.support.routing import recorded_choices, write_with_separated_routing
from tests.support.zoo import MIXTURES


@pytest.mark.parametrize("name", MIXTURES)
def test_an_expert_gets_no_token_and_stock_peft_loads_our_adapter(zoo, name, tmp_path):
    base, adapter = zoo(name)
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    loss = model.forward_backward(ROWS).item()
    model.save_adapter(tmp_path)
    loaded = reference.load(base, tmp_path)
    with recorded_choices(loaded) as layers, torch.no_grad():
        assert reference.loss(loaded, ROWS).item() == pytest.approx(loss, rel=1e-5)

    experts = next(stack.experts for stacks in model.definition.spec.stacks for stack in stacks.values())
    for passes in layers:
        assert experts - 1 not in torch.cat(passes)
    of_experts = [values for key, values in reference.engine_gradients(model).items() if is_a_of_experts(key)]
    assert len(of_experts) == 2 * len(layers) > 0
    for gradient in of_experts:
        by_expert = gradient.view(experts, -1)
        assert by_expert[:-1].any()
        assert not by_expert[-1].any()


def is_a_of_experts(key):
    return ".experts." in key and ".lora_A." in key


def with_each_policy(models, mode, policies):
    return [gradients(models, parallel=mode, recompute=policy, micro_batch_tokens=40) for policy in policies]


@pytest.mark.parametrize(
    ("mode", "ranks", "policies", "names"),
    [
        pytest.param("zero3", 2, [1], ["gpt-oss", "glm4-moe", "gemma4-moe"], id="zero3-some"),
        *(
            pytest.param(mode, ranks, ["none", "all"], MIXTURES, id=mode, marks=pytest.mark.slow)
            for mode, ranks in [("auto", 1), ("fsdp", 2), ("zero3", 2), ("pipeline", 3)]
        ),
    ],
)
def test_in_each_mode(zoo, mode, ranks, policies, names):
    models = list(map(zoo, names))
    for by_rank in zip(*run_ranks(ranks, with_each_policy, models, mode, policies), strict=True):
        assert_as_peft(models, by_rank)


def test_gate_and_up_beyond_their_limit(zoo, tmp_path):
    """The zoo's model stays within it, since a gradient that jumps there would blur the tests in 16 bits."""
    base, adapter = zoo("gpt-oss")
    models = [(edited(base, tmp_path / "base", [("gate_up_proj", 5)], swiglu_limit=3.0, swiglu_alpha=1.3), adapter)]
    assert_as_peft(models, [gradients(models)])


def test_sigmoid_scores_that_are_neither_grouped_nor_normalized(zoo, tmp_path):
    base, adapter = zoo("glm4-moe")
    fields = {"use_qk_norm": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}
    models = [(edited(base, tmp_path / "base", **fields), adapter)]
    assert_as_peft(models, [gradients(models)])


def test_a_checkpoint_with_a_layer_for_multi_token_prediction(zoo, tmp_path):
    base, adapter = zoo("glm4-moe")
    folder = shutil.copytree(base, tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    weights |= {key.replace(".2.", ".3.", 1): -values for key, values in weights.items() if "layers.2." in key}
    for module in ("embed_tokens", "shared_head.head", "eh_proj"):
        weights[f"model.layers.3.{module}.weight"] = torch.ones(tiny.VOCAB, 64)
    save_file(weights, folder / "model.safetensors")
    assert_as_peft([(base, adapter)], [gradients([(folder, adapter)])])


def test_a_checkpoint_whose_experts_are_stacked_though_transformers_saves_them_singly(zoo, tmp_path):
    base, adapter = zoo("qwen3.5-moe-with-images")
    folder = shutil.copytree(base, tmp_path / "base")
    weights = transformers.AutoModelForMultimodalLM.from_pretrained(base).state_dict()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    weights["mtp.layers.0.mlp.experts.0.gate_proj.weight"] = torch.ones(64, 64)
    save_file(weights, folder / "model.safetensors")
    assert_as_peft([(base, adapter)], [gradients([(folder, adapter)])])


@pytest.mark.parametrize("name", published.MIXTURES)
def test_a_published_config_takes_the_fused_path(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published.MIXTURES[name]))
    spec = spec_of(transformers.AutoConfig.from_pretrained(tmp_path), name)
    assert spec.why_generic is None
    assert spec.stacks[-1]


@pytest.fixture(scope="module", params=[name for name in MIXTURES if not name.endswith("-with-images")])
def separated(request, zoo, tmp_path_factory):
    base = zoo(request.param)[0]
    # At a smaller rank, B of a shared expert's gate has too few values for its error to be more than chance.
    adapter = tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"), r=16)
    folder = tmp_path_factory.mktemp("separated")
    chosen = write_with_separated_routing(base, folder)
    model = reference.load(folder, adapter)
    ids = torch.arange(tiny.VOCAB)
    with recorded_choices(model) as layers, torch.no_grad():
        model(input_ids=ids[None])
    for (choices,) in layers:
        assert torch.equal(choices.sort().values, chosen[ids])
    return folder, adapter


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "like"), [("bf16", None), ("fp16", None), ("fp16", "gtx1070")], ids=str)
def test_in_16_bits(separated, dtype, like):
    if dtype == "bf16" and not GpuProfile.detect(reference.DEVICE).bf16:
        pytest.skip("this GPU lacks bf16")
    assert_16_bits_are_accurate(*separated, dtype, (40, 300, 7), gpu=like and GpuProfile.named(like), recompute=1)
