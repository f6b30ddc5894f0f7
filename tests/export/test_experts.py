"""`merge` and `generate` with adapters on experts and routers, against transformers + peft."""

import pytest
from safetensors.torch import load_file

import engine
from engine.config.result_settings import GenerateSettings
from engine.export.inference import RunOrModel
from tests.export.test_merge import IDS, NEW, WITH_NEW, assert_same_logits, growth_while_merging, merge
from tests.support import quantized_bases, reference, tiny
from tests.support.layouts import train_steps
from tests.support.ranks import run_ranks


def load_to_generate(adapter, **flags):
    return RunOrModel.open(str(adapter), GenerateSettings(dtype="fp32", **flags)).load(32, 8)


def assert_both_equal(expected, adapter, base, plain_base, tmp_path, quantize="none"):
    """The merged model also has the keys and shapes of the unquantized base."""
    out = tmp_path / "out"
    assert_same_logits(merge(adapter, out, "--model", str(base), "--quantize", quantize, "--dtype", "fp32"), expected)
    merged = {key: tensor.shape for file in out.glob("*.safetensors") for key, tensor in load_file(file).items()}
    assert merged == {key: tensor.shape for key, tensor in load_file(plain_base / "model.safetensors").items()}

    if quantize == "fp8":
        return  # on a GPU without FP8, `generate` stores the base in another format
    model = load_to_generate(adapter, model=str(base), quantize=quantize)
    ((answer,),) = model.generate(IDS[:1].tolist(), max_new_tokens=3)
    tokens = expected.generate(input_ids=IDS[:1], max_new_tokens=len(answer.token_ids), do_sample=False)[0]
    assert answer.token_ids == tokens[IDS.shape[1] :].tolist()
    row = engine.Example(tokens)
    assert reference.error(model.logprobs([row])[0], reference.logprobs(expected, row)) < 1e-5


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
def test_a_base_that_training_quantizes(zoo, name, quantize, tmp_path):
    base, adapter = zoo(name)
    if quantize == "fp8":
        adapter = quantized_bases.trained_in_fp8(adapter, tmp_path / "fp8")
    expected = reference.load(base, adapter, quantize)
    assert_both_equal(expected, adapter, base, base, tmp_path, quantize)


def test_experts_without_a_family(zoo, tmp_path):
    base, adapter = zoo("olmoe")
    quantized, plain = quantized_bases.in_fp8(base, tmp_path)
    assert_both_equal(reference.load(plain, adapter), adapter, quantized, plain, tmp_path)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_routers_and_ranks_of_their_own(zoo, quantize, tmp_path):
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
    assert_both_equal(expected, adapter, base, base, tmp_path, quantize)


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
def test_a_base_that_is_published_quantized(zoo, name, publish, tmp_path):
    base, adapter = zoo(name)
    quantized, plain = publish(base, tmp_path)
    engine.load(quantized, init_adapter=adapter, dtype="fp32").save_adapter(tmp_path / "run")
    assert_both_equal(reference.load(plain, adapter), tmp_path / "run", quantized, plain, tmp_path)


def test_generate_keeps_the_experts_quantized(zoo):
    def stored_bytes(quantize):
        model = load_to_generate(zoo("mixtral")[1], quantize=quantize)
        return sum(tensor.nbytes for tensor in model.decoder.layers[0].parameters())

    assert 0 < stored_bytes("nf4") < 0.3 * stored_bytes("none")


def test_added_tokens_on_a_quantized_mixture(zoo, tmp_path):
    model = engine.load(zoo("gemma4-moe-with-images")[0], add_tokens=NEW, quantize="int8", dtype="fp32")
    train_steps(model, [[WITH_NEW]] * 2)
    model.save_adapter(tmp_path)
    assert reference.error(load_to_generate(tmp_path).logprobs([WITH_NEW])[0], model.logprobs([WITH_NEW])[0]) < 1e-5


@pytest.mark.slow
def test_merging_holds_a_shard_and_the_experts_that_are_being_read(zoo, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 16, "num_hidden_layers": 5}
    base = tiny.write_model(tmp_path / "base", "mixtral", shard_size="100MB", **sizes)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    shards = [path.stat().st_size for path in base.glob("*.safetensors")]
    assert len(shards) > 6
    growth = run_ranks(1, growth_while_merging, zoo("mixtral")[1], adapter, tmp_path)[0]
    assert growth < 2.5 * max(shards)
