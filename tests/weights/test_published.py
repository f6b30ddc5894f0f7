"""Checkpoints that are published quantized train as their decoded values do, and stay quantized in memory."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.cli import merge
from engine.config.schema import ModelSettings
from engine.hardware.profile import GpuProfile
from engine.model.definition import ModelDefinition
from engine.model.layer_context import layer_context
from engine.weights.base import BaseWeights
from engine.weights.prequantized.config import is_left_dense
from engine.weights.skeleton import build_skeleton
from tests.support import quantized_bases, reference, tiny
from tests.support.layouts import train_steps
from tests.support.ranks import run_ranks
from tests.support.sampling import assert_greedy_as_peft, make_prompts
from tests.weights.test_multimodal import load_as_the_model_card_says

ROWS = tiny.make_rows([7, 3])
DENSE = ["model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.o_proj", "model.layers.2.mlp.experts"]
CASES = {
    "fp8-blocks": ("qwen3-moe", lambda *folders: quantized_bases.in_fp8(*folders, dense=DENSE, block=(16, 32))),
    "fp8-tensors": ("llama", lambda *folders: quantized_bases.in_fp8(*folders, "tensors")),
    "fp8-channels": ("mixtral", lambda *folders: quantized_bases.in_fp8(*folders, "channels")),
    "fp8-deltanet": ("qwen3.5-moe-with-images", lambda *folders: quantized_bases.in_fp8(*folders, block=(16, 32))),
    "mxfp4": ("gpt-oss", quantized_bases.in_mxfp4),
    "fp8-generic": ("olmoe", quantized_bases.in_fp8),
    "nf4-dense-experts": ("mixtral", lambda *folders: quantized_bases.in_nf4(*folders, with_experts=False)),
    "nf4-experts": ("qwen3-moe", lambda *folders: quantized_bases.in_nf4(*folders, with_experts=True)),
    "nf4-generic": ("olmoe", lambda *folders: quantized_bases.in_nf4(*folders, with_experts=True)),
}


def stores(folder, with_files):
    """Of each layer, as a run makes them, or else as its plan does."""
    definition = ModelDefinition.from_settings(ModelSettings(model=str(folder)))
    base = BaseWeights(folder, build_skeleton(definition.config)) if with_files else None
    context = layer_context(definition, GpuProfile.named("t4"), "torch", torch.float16, base)
    return [definition.spec.build_layer(number, context).store for number in range(definition.spec.layers)]


@pytest.mark.parametrize("case", CASES)
def test_gradients_answers_and_planned_bytes(zoo, case, tmp_path):
    name, publish = CASES[case]
    base, adapter = zoo(name)
    quantized, plain = publish(base, tmp_path)
    model = engine.load(quantized, init_adapter=adapter, dtype="fp32")
    model.forward_backward(ROWS)
    expected = reference.gradients(reference.load(plain, adapter), ROWS)[1]
    reference.assert_same(reference.engine_gradients(model), expected)
    prompts = make_prompts([6])
    assert_greedy_as_peft(model.generate(prompts, max_new_tokens=3), plain, adapter, prompts=prompts, new_tokens=3)

    held = stores(quantized, with_files=True)
    plans = [stores(quantized, with_files=False)]
    # Only its keys show that bitsandbytes has quantized a model's experts.
    if case not in ("nf4-experts", "nf4-generic"):
        (quantized / "model.safetensors").unlink()
        plans.append(stores(quantized, with_files=False))
    for plan in plans:
        for planned, store in zip(plan, held, strict=True):
            assert store.layout.bytes <= planned.layout.bytes <= 1.05 * store.layout.bytes
            assert planned.scratch_fields == store.scratch_fields
    assert held[1].layout.bytes < 0.9 * stores(plain, with_files=True)[1].layout.bytes


@pytest.mark.parametrize("case", ["fp8-blocks", "mxfp4"])
def test_stock_libraries_give_the_same_as_the_model_card_says(zoo, case, tmp_path):
    name, publish = CASES[case]
    base, adapter = zoo(name)
    model = engine.load(publish(base, tmp_path)[0], init_adapter=adapter, dtype="fp32")
    model.save_adapter(tmp_path / "run")
    stock = load_as_the_model_card_says(tmp_path / "run").float()
    assert reference.error(model.logprobs(ROWS)[0], reference.logprobs(stock, ROWS[0])) < 1e-5


def trained_in(base, adapter, mode):
    return train_steps(engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode), [ROWS] * 2)["losses"]


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        ("mxfp4", "fsdp"),
        pytest.param("mxfp4", "pipeline", marks=pytest.mark.slow),
        pytest.param("fp8-blocks", "fsdp", marks=pytest.mark.slow),
        pytest.param("fp8-blocks", "zero3", marks=pytest.mark.slow),
    ],
)
def test_it_can_be_sharded(zoo, case, mode, tmp_path):
    name, publish = CASES[case]
    base, adapter = zoo(name)
    quantized, plain = publish(base, tmp_path)
    expected = trained_in(plain, adapter, "ddp")
    assert run_ranks(2, trained_in, quantized, adapter, mode)[0] == pytest.approx(expected, rel=1e-5)


def test_what_was_left_dense_is_used_in_place(zoo, tmp_path):
    name, publish = CASES["fp8-blocks"]
    first = stores(publish(zoo(name)[0], tmp_path)[0], with_files=True)[0]
    assert list(first.scratch_fields) == ["qkv"]
    in_mxfp4 = stores(quantized_bases.in_mxfp4(zoo("gpt-oss")[0], tmp_path / "mxfp4")[0], with_files=True)
    assert [store.decoded_bytes for store in in_mxfp4] == [0] * len(in_mxfp4)


def test_mxfp4_needs_the_fused_layers_and_merges_into_bf16(zoo, tmp_path):
    base, adapter = zoo("gpt-oss")
    quantized, _ = quantized_bases.in_mxfp4(base, tmp_path)
    quantized_bases.edit_json(quantized / "config.json", dtype=None)
    merge.run([str(adapter), str(tmp_path / "merged"), "--model", str(quantized)])
    assert tiny.load_model(tmp_path / "merged").dtype == torch.bfloat16
    quantized_bases.edit_json(quantized / "config.json", num_attention_heads=32, num_key_value_heads=16, head_dim=4)
    with pytest.raises(engine.InputError, match="stored in MXFP4, which only the fused layers read"):
        engine.load(quantized)


def test_a_run_resumes_and_its_adapter_goes_onto_the_16_bit_base(base, tmp_path):
    quantized, plain = quantized_bases.in_fp8(base, tmp_path)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = {"model": quantized, "data": data, "output_dir": tmp_path / "run", "dtype": "fp32"}
    engine.train(config | {"max_steps": 1})
    assert [each["step"] for each in engine.train(config | {"max_steps": 2, "resume": "auto"})][-1] == 2
    on_each = [engine.load(each, init_adapter=tmp_path / "run", dtype="fp32") for each in (quantized, plain)]
    assert reference.error(*(torch.cat(model.logprobs(ROWS)) for model in on_each)) < 1e-6


def test_fp8_weights_are_never_read_without_their_scales(base, tmp_path):
    """Here config.json does not say that they are quantized."""
    quantized, plain = quantized_bases.in_fp8(base, tmp_path, "channels")
    shutil.copy(plain / "config.json", quantized)
    logprobs = [torch.cat(engine.load(each, dtype="fp32").logprobs(ROWS)) for each in (quantized, plain)]
    assert torch.equal(*logprobs)


def test_refusals(zoo, tmp_path):
    quantized, _ = quantized_bases.in_fp8(zoo("mixtral")[0], tmp_path)
    tensors = load_file(quantized / "model.safetensors")
    quantization = json.loads((quantized / "config.json").read_text())["quantization_config"]

    def refused(message, stored=tensors, config=quantization, **settings):
        save_file(stored, quantized / "model.safetensors")
        quantized_bases.edit_json(quantized / "config.json", quantization_config=config)
        with pytest.raises(engine.InputError, match=message):
            engine.load(quantized, **settings)

    key = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    refused("is stored in FP8 with its own scales. Leave quantize out", quantize="nf4")
    without_scale = {name: each for name, each in tensors.items() if name != f"{key}_scale_inv"}
    refused(f"lack {key}_scale_inv", without_scale)
    refused("only some parts of", without_scale | {key: tensors[key].float()})
    rebuilt = {name.replace(".experts.", ".experts.own."): each for name, each in tensors.items()}
    rebuilt = {name.replace(".w", ".linear", 1) if ".own." in name else name: each for name, each in rebuilt.items()}
    refused("which transformers' class for the model does not", rebuilt)
    refused("only e4m3fn", tensors | {key: tensors[key].float().to(torch.float8_e5m2)})
    refused("only e4m3fn", {name: each.float() for name, each in tensors.items()})
    refused("does not fit its shape", config=quantization | {"weight_block_size": None})
    refused("does not fit its shape", config=quantization | {"weight_block_size": [16, 16]})
    refused("not two counts", config=quantization | {"weight_block_size": 128})
    integers = {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}}}
    refused(r"quantized \(compressed-tensors\)", config={"quant_method": "compressed-tensors"} | integers)
    rotated = quantized_bases.FP8_FORMS["channels"][0] | {"transform_config": {"config_groups": {"u": {}}}}
    refused(r"quantized \(compressed-tensors\)", config=rotated)


@pytest.mark.parametrize(
    ("listed", "is_dense"),
    [
        ("model.layers.*.self_attn", True),
        ("model.language_model.layers.1.self_attn.q_proj", True),
        ("language_model.model.layers.1", True),
        ("re:.*q_proj$", True),
        ("q_proj", True),
        ("model.layers.*.mlp", False),
        ("model.layers.11", False),
        ("model.layers.1.self_attn.q", False),
        ("model.vision_tower", False),
    ],
)
def test_the_lists_of_dense_modules(listed, is_dense):
    assert is_left_dense({"modules_to_not_convert": [listed]}, "model.layers.1.self_attn.q_proj.weight") == is_dense
