"""Weights and adapters in the forms that people have them, and the ways in which they are broken."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from tests.support import reference, tiny

ROWS = tiny.make_rows([7, 3])


def logprobs(base, **settings):
    return torch.cat(engine.load(base, dtype="fp32", **settings).logprobs(ROWS))


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "copy")


def test_many_files(base, tmp_path):
    assert len(list(tiny.write_model(tmp_path, shard_size="100KB").glob("*.safetensors"))) > 3
    assert torch.equal(logprobs(tmp_path), logprobs(base))


@pytest.mark.parametrize("zipped", [True, False])
def test_old_bin_weights(base, copy, zipped):
    tensors = load_file(copy / "model.safetensors")
    torch.save(tensors, copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (copy / "model.safetensors").unlink()
    assert torch.equal(logprobs(copy), logprobs(base))


def test_a_bin_file_cannot_run_code(copy):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    (copy / "model.safetensors").unlink()
    torch.save({"x": MakesAFolder()}, copy / "pytorch_model.bin")
    with pytest.raises(engine.InputError, match="could run code"):
        engine.load(copy)
    assert not (copy / "ran").exists()


@pytest.mark.parametrize(("double", "skipped"), [(True, []), (False, ["model.layers.1.mlp.up_proj"])])
def test_an_already_quantized_checkpoint(base, adapter, tmp_path, double, skipped):
    from bitsandbytes.functional import dequantize_4bit

    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        llm_int8_skip_modules=["lm_head", *skipped],
    )
    quantized = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=nf4, dtype=torch.float32, device_map={"": reference.DEVICE}
    )
    quantized.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    expected = reference.load(base, adapter)
    decoded = 0
    for name, weight in quantized.named_parameters():
        if getattr(weight, "quant_state", None):
            layer = expected.base_model.model.get_submodule(name.removesuffix(".weight"))
            layer.base_layer.weight.data.copy_(dequantize_4bit(weight.data, weight.quant_state))
            decoded += 1
    assert decoded == 21 - len(skipped)
    model = engine.load(tmp_path, init_adapter=adapter, dtype="fp32")
    model.forward_backward(ROWS)
    reference.assert_same(reference.engine_gradients(model), reference.gradients(expected, ROWS)[1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "home-made"}, "its type 'home-made' is not a causal language model"),
        ({"is_causal": False}, "is not causal"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"tie_word_embeddings": True}, "but they differ"),
        ({"num_hidden_layers": 4}, "the weights lack model.layers.3"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[192, 64\], but config.json implies \[64, 64\]"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
    ],
)
def test_a_config_that_cannot_be_honoured(copy, fields, message):
    edit_json(copy / "config.json", **fields)
    with pytest.raises(engine.InputError, match=message):
        engine.load(copy)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file(copy, file):
    (copy / file).write_bytes((copy / file).read_bytes()[:-100])
    with pytest.raises(engine.InputError, match=file.split(".")[0]):
        engine.load(copy)
    (copy / file).unlink()
    with pytest.raises(engine.InputError, match=f"has no {file.split('.')[0]}"):
        engine.load(copy)


def test_an_init_adapter_with_a_renamed_key(base, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "renamed")
    tensors = load_file(adapter / "adapter_model.safetensors")
    key = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    tensors[key.replace("up_proj", "upper")] = tensors.pop(key)
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(engine.InputError, match=rf"unknown key \S+upper\S+; it lacks {key}"):
        engine.load(base, init_adapter=folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"rank_pattern": {"q_proj": 2}}, r"q_proj.lora_A.weight is \[4, 64\], not \[2, 64\]"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"modules_to_save": ["lm_head"]}, "it lacks the rows of lm_head"),
        ({"trainable_token_indices": [3, 4]}, "it lacks the rows of model.embed_tokens"),
        ({"r": 8}, r"is \[4, \d+\], not \[8, \d+\]"),
    ],
)
def test_an_init_adapter_that_would_mean_something_else(base, adapter, tmp_path, fields, message):
    folder = shutil.copytree(adapter, tmp_path / "edited")
    edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(engine.InputError, match=message):
        engine.load(base, init_adapter=folder)


@pytest.mark.parametrize("fields", [{"r": 3, "use_rslora": True}, {"layers_to_transform": [0, 2]}])
def test_an_init_adapter_wins_and_is_saved_as_it_was(base, tmp_path, fields):
    start = tiny.write_adapter(base, tmp_path / "start", **fields)
    model = engine.load(base, init_adapter=start, lora=engine.Lora(r=32, target_modules="q_proj"))
    model.save_adapter(tmp_path / "saved")
    before = reference.logprobs(reference.load(base, start), ROWS[0])
    after = reference.logprobs(reference.load(base, tmp_path / "saved"), ROWS[0])
    assert torch.equal(before, after)


def test_fresh_adapters_start_as_pefts_do(base):
    weights = reference.engine_weights(engine.load(base, lora=engine.Lora(r=32)))
    for name, values in weights.items():
        if "lora_B" in name:
            assert not values.any()
        else:
            assert values.abs().max() * values.shape[1] ** 0.5 == pytest.approx(1, abs=0.01)
    assert len({values[0, 0].item() for name, values in weights.items() if "lora_A" in name}) == 21


def test_a_token_beyond_the_embedding_is_refused_on_the_host(base):
    with pytest.raises(engine.InputError, match="token id 320 is beyond the model's 320 embeddings"):
        engine.load(base).forward_backward([engine.Example([1, 2], [-100, 320])])


@pytest.mark.parametrize(
    "fields", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [3, 4, 5]}], ids=str
)
def test_embedding_rows_that_peft_trained(base, tmp_path, fields):
    file = tiny.write_adapter(base, tmp_path, **fields) / "adapter_model.safetensors"
    save_file({key: value * (1 if "lora" in key else 2) for key, value in load_file(file).items()}, file)
    row = engine.Example([3, 9, 4, 5, 20])
    (ours,) = engine.load(base, init_adapter=tmp_path, dtype="fp32").logprobs([row])
    assert reference.error(ours, reference.logprobs(reference.load(base, tmp_path), row)) < 1e-5
