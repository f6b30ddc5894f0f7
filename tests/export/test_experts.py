"""`merge` and `generate` with adapters on experts and routers, against transformers + peft."""

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.config.result_settings import GenerateSettings
from engine.export import generate
from engine.export.result import TrainedAdapter
from tests.export.test_merge import IDS, NEW, WITH_NEW, assert_same_logits, growth_while_merging, merge
from tests.support import quantized_bases, reference, tiny
from tests.support.layouts import train_steps
from tests.support.ranks import run_ranks


def assert_both_equal(expected, adapter, base, plain_base, tmp_path, monkeypatch, quantize="none"):
    """The merged model also has the keys and shapes of the unquantized base."""
    out = tmp_path / "out"
    assert_same_logits(merge(adapter, out, "--model", str(base), "--quantize", quantize, "--dtype", "fp32"), expected)
    merged = {key: tensor.shape for file in out.glob("*.safetensors") for key, tensor in load_file(file).items()}
    assert merged == {key: tensor.shape for key, tensor in load_file(plain_base / "model.safetensors").items()}

    monkeypatch.setattr(generate, "_choose_dtype", lambda _: torch.float32)
    settings = GenerateSettings(prompt="-", model=str(base), quantize=quantize)
    model = generate.load_model(TrainedAdapter.open(adapter, settings))
    ids = IDS.to(model.device)
    assert (model(ids).logits.cpu() - expected(IDS).logits).abs().max() < 1e-4
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(input_ids=ids, **options).tolist() == expected.generate(input_ids=IDS, **options).tolist()
    return model


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("mixtral", "none"),
        ("qwen3-moe", "nf4"),
        ("mixtral", "fp8"),
        ("gpt-oss", "none"),
        ("gpt-oss", "nf4"),
        ("granite-moe", "none"),
        ("granite-moe", "int8"),
        ("glm4-moe", "nf4"),
        ("qwen3.5-moe-with-images", "nf4"),
        ("gemma4-moe-with-images", "nf4"),
    ],
)
def test_a_base_that_training_quantizes(zoo, name, quantize, tmp_path, monkeypatch):
    base, adapter = zoo(name)
    expected = reference.load(base, adapter, quantize)
    assert_both_equal(expected, adapter, base, base, tmp_path, monkeypatch, quantize)


def test_experts_without_a_family(zoo, tmp_path, monkeypatch):
    base, adapter = zoo("olmoe")
    quantized, plain = quantized_bases.in_fp8(base, tmp_path)
    assert_both_equal(reference.load(plain, adapter), adapter, quantized, plain, tmp_path, monkeypatch)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_routers_and_ranks_of_their_own(zoo, quantize, tmp_path, monkeypatch):
    base = zoo("qwen3-moe")[0]
    adapter = tiny.write_adapter(
        base,
        tmp_path / "adapter",
        target_modules=["q_proj", "v_proj", "lm_head"],
        target_parameters=["experts.gate_up_proj", "gate.weight"],
        rank_pattern={"gate_up_proj": 6, "v_proj": 2},
        alpha_pattern={"2.mlp.experts.gate_up_proj": 3, "q_proj": 20},
    )
    expected = reference.load(base, adapter, quantize)
    assert_both_equal(expected, adapter, base, base, tmp_path, monkeypatch, quantize)


@pytest.mark.parametrize(
    ("name", "publish"),
    [
        ("qwen3", lambda *folders: quantized_bases.in_fp8(*folders, "tensors")),
        ("qwen3-moe", lambda *folders: quantized_bases.in_fp8(*folders, dense=["model.layers.2.mlp.experts"])),
        ("qwen3.5-moe-with-images", quantized_bases.in_fp8),
        ("glm4-moe", lambda *folders: quantized_bases.in_fp8(*folders, "channels")),
        ("granite-moe", quantized_bases.in_fp8),
        ("gpt-oss", quantized_bases.in_mxfp4),
        ("mixtral", lambda *folders: quantized_bases.in_nf4(*folders, with_experts=True)),
    ],
)
def test_a_base_that_is_published_quantized(zoo, name, publish, tmp_path, monkeypatch):
    base, adapter = zoo(name)
    quantized, plain = publish(base, tmp_path)
    engine.load(quantized, init_adapter=adapter, dtype="fp32").save_adapter(tmp_path / "run")
    assert_both_equal(reference.load(plain, adapter), tmp_path / "run", quantized, plain, tmp_path, monkeypatch)


def test_generate_keeps_the_experts_quantized(zoo):
    adapter = zoo("mixtral")[1]
    model = generate.load_model(TrainedAdapter.open(adapter, GenerateSettings(prompt="-", quantize="nf4")))
    experts = model.model.layers[0].mlp.experts
    held = sum(tensor.nbytes for name, tensor in experts.named_buffers() if ".update." not in name)
    assert not list(experts.parameters())
    assert held < 0.6 * model.config.num_local_experts * 3 * 64 * 192


def test_added_tokens_on_a_quantized_mixture(zoo, tmp_path, monkeypatch):
    model = engine.load(zoo("gemma4-moe-with-images")[0], add_tokens=NEW, quantize="int8", dtype="fp32")
    train_steps(model, [[WITH_NEW]] * 2)
    model.save_adapter(tmp_path)
    monkeypatch.setattr(generate, "_choose_dtype", lambda _: torch.float32)
    loaded = generate.load_model(TrainedAdapter.open(tmp_path, GenerateSettings(prompt="-")))
    with loaded.device:
        assert reference.error(reference.logprobs(loaded, WITH_NEW), model.logprobs([WITH_NEW])[0]) < 1e-5


@pytest.mark.slow
def test_merging_holds_a_shard_and_the_experts_that_are_being_read(zoo, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 16, "num_hidden_layers": 5}
    base = tiny.write_model(tmp_path / "base", "mixtral", shard_size="100MB", **sizes)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    shards = [path.stat().st_size for path in base.glob("*.safetensors")]
    assert len(shards) > 6
    growth = run_ranks(1, growth_while_merging, zoo("mixtral")[1], adapter, tmp_path)[0]
    assert growth < 2.5 * max(shards)
