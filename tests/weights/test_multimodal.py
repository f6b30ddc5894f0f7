"""The text model of multimodal checkpoints, against transformers + peft."""

import base64
import functools
import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
from engine.cli import generate, merge, plan
from engine.config.schema import ModelSettings
from engine.model.definition import ModelDefinition
from engine.weights.skeleton import build_skeleton
from tests.support import reference, tiny
from tests.support.layouts import assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks
from tests.support.runs import adapter_of

ROWS = tiny.make_rows([3, 19, 9])
WITH_NEW_TOKEN = engine.Example([5, tiny.VOCAB, 7, tiny.VOCAB, 9])
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.1,
}
_MISTRAL = {"model_type": "mistral", "head_dim": 32, "sliding_window": None}
_TEXT_TARGETS = r".*language_model.*\.(q|down)_proj"
WRAPPERS = {
    "mistral3": {"text_config": _MISTRAL, "vision_config": _VIT, "tie_word_embeddings": False},
    "mistral3-ministral3": {
        "text_config": {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": _YARN,
            "max_position_embeddings": 32,
            "tie_word_embeddings": True,
        },
        "vision_config": _VIT,
    },
    "gemma3": {"text_config": {"head_dim": 16}, "vision_config": _VIT},
    # Its head size varies by layer, and its last layer takes another's keys and values.
    "gemma4": {
        "text_config": {
            "head_dim": 16,
            "global_head_dim": 32,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 16,
            "vocab_size_per_layer_input": tiny.VOCAB,
        },
        "vision_config": _VIT | {"num_key_value_heads": 1, "head_dim": 16},
    },
    # The wrapper does not divide the logits by logits_scaling, as the text model's own class does.
    "llava-granite": {"text_config": {"model_type": "granite", "logits_scaling": 4.0}, "vision_config": _VIT},
    "idefics3": {"text_config": {"model_type": "llama", "pad_token_id": 1}, "vision_config": _VIT},
    "qwen2_5_vl": {"text_config": {"rope_parameters": _MROPE}, "vision_config": _QWEN_VIT},
    "qwen3_vl": {
        "text_config": {"head_dim": 16, "rope_parameters": _MROPE},
        "vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0]},
        "tie_word_embeddings": True,
    },
    "qwen3_5": {
        "text_config": {
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        "vision_config": _QWEN_VIT,
    },
    "voxtral": {
        "text_config": {"model_type": "llama", "head_dim": 16},
        "audio_config": {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
}


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    """The base and an adapter for a name in WRAPPERS."""

    @functools.cache
    def write(name):
        base = tiny.write_model(tmp_path_factory.mktemp(name), name.split("-")[0], **WRAPPERS[name])
        return base, tiny.write_adapter(base, tmp_path_factory.mktemp(f"{name}-adapter"))

    return write


def assert_same_gradients(base, adapter):
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    loss = model.forward_backward(ROWS)
    expected_loss, expected = reference.gradients(reference.load(base, adapter), ROWS)
    assert loss.item() == pytest.approx(expected_loss, rel=1e-5)
    reference.assert_same(reference.engine_gradients(model), expected)
    return model


@pytest.mark.parametrize("name", WRAPPERS)
def test_gradients_equal_those_of_transformers_and_peft(wrappers, name):
    assert_same_gradients(*wrappers(name))


def train_in_mode(models, mode):
    return [
        train_steps(engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode), max_grad_norm=0.3)
        for base, adapter in models
    ]


@pytest.mark.parametrize(
    ("mode", "names"),
    [("fsdp", ["mistral3", "mistral3-ministral3", "qwen3_vl"]), ("pipeline", ["mistral3", "mistral3-ministral3"])],
)
def test_three_steps_on_two_ranks(wrappers, mode, names):
    models = [wrappers(name) for name in names]
    by_rank = run_ranks(2, train_in_mode, models, mode)
    for model, results in zip(models, zip(*by_rank, strict=True), strict=True):
        assert_same_run(results, reference_steps(reference.load(*model), max_grad_norm=0.3))


def load_as_the_model_card_says(folder):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    variables = {}
    exec(code.replace("PATH_OF_THIS_FOLDER", str(folder)), variables)
    return variables["model"]


def assert_same_logprobs(stock_model, model, row=ROWS[1]):
    assert reference.error(reference.logprobs(stock_model, row), model.logprobs([row])[0]) < 1e-5


def merged_model(folder, out):
    merge.run([str(folder), str(out)])
    model, report = transformers.AutoModelForMultimodalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    return model


def generated(folder, capsys):
    capsys.readouterr()
    generate.run([str(folder), "--prompt", "one two", "--raw", "--max_new_tokens", "6"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_new_adapter_loads_as_its_model_card_says_and_merges(wrappers, name, tmp_path):
    base = wrappers(name)[0]
    model = engine.load(base, add_tokens=["<new>"], dtype="fp32")
    train_steps(model, [[WITH_NEW_TOKEN, *ROWS]] * 2)
    model.save_adapter(tmp_path / "run")

    stock = load_as_the_model_card_says(tmp_path / "run")
    assert_same_logprobs(stock, model, WITH_NEW_TOKEN)
    with_adapter = {module for module in stock.modules() if isinstance(module, peft.tuners.lora.LoraLayer)}
    assert with_adapter <= set(stock.get_decoder().modules()), "target_modules should match no tower"
    uses_auto_peft = "AutoPeftModelForCausalLM" in (tmp_path / "run/README.md").read_text()
    assert uses_auto_peft == (name in ("gemma3", "qwen3_5"))

    assert_same_logprobs(merged_model(tmp_path / "run", tmp_path / "merged"), model, WITH_NEW_TOKEN)
    before = load_file(base / "model.safetensors")
    after = {}
    for shard in (tmp_path / "merged").glob("*.safetensors"):
        after |= load_file(shard)
    assert after.keys() == before.keys()
    tower_keys = [key for key in before if re.search("vis|audio", key)]
    assert tower_keys
    assert all(torch.equal(after[key], before[key]) for key in tower_keys)


@pytest.mark.parametrize("name", ["mistral3", "llava-granite", "qwen3_vl"])
def test_towers_are_neither_read_nor_planned(wrappers, name, tmp_path):
    base, adapter = wrappers(name)
    without_towers = shutil.copytree(base, tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    text_weights = {key: tensor for key, tensor in weights.items() if re.search("language_model|lm_head", key)}
    assert len(text_weights) < len(weights)
    save_file(text_weights, without_towers / "model.safetensors")
    model = engine.load(without_towers, init_adapter=adapter, dtype="fp32")
    assert_same_logprobs(reference.load(base, adapter), model)
    skeleton = build_skeleton(transformers.AutoConfig.from_pretrained(base))
    assert all(re.search("language_model|lm_head", name) for name in skeleton.state_dict())


def with_renamed_keys(adapter, folder, decoder, head):
    """As if it had been trained on a class that has these names. Its targets are the usual short names."""
    shutil.copytree(adapter, folder)
    tensors = {
        key.replace(".model.language_model.", f".{decoder}.").replace(".lm_head.", f".{head}."): tensor
        for key, tensor in adapter_of(adapter).items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["target_modules"] = sorted({key.split(".")[-3] for key in tensors if "lora_A" in key})
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def assert_form_is_kept(base, init_adapter, expected, tmp_path):
    """`expected` is the model that init_adapter makes of the base."""
    model = engine.load(base, init_adapter=init_adapter, dtype="fp32")
    assert_same_logprobs(expected, model)
    keys = adapter_of(init_adapter).keys()
    assert model.adapter_parameters().keys() == {key for key in keys if "lora_" in key}

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = {"model": base, "init_adapter": init_adapter, "data": data, "dtype": "fp32", "learning_rate": 0.01}
    config |= {"lr_scheduler": "constant", "lora_dropout": 0.1}
    engine.train(config | {"output_dir": tmp_path / "unbroken", "max_steps": 2})
    run = tmp_path / "run"
    engine.train(config | {"output_dir": run, "max_steps": 1})
    engine.train(config | {"output_dir": run, "max_steps": 2})
    assert adapter_of(run).keys() == adapter_of(run / "checkpoint-2").keys() == keys
    reference.assert_same(adapter_of(run), adapter_of(tmp_path / "unbroken"), 1e-6)

    trained = engine.load(base, init_adapter=run, dtype="fp32")
    assert_same_logprobs(load_as_the_model_card_says(run), trained)
    assert_same_logprobs(merged_model(run, tmp_path / "merged"), trained)
    return trained


@pytest.mark.parametrize(
    ("name", "decoder", "head", "targets"),
    [
        ("gemma3", "model", "lm_head", _TEXT_TARGETS),
        ("mistral3", "model", "lm_head", _TEXT_TARGETS + "|lm_head"),
        ("mistral3", "language_model.model", "language_model.lm_head", _TEXT_TARGETS + "|lm_head"),
    ],
    ids=["gemma3-text", "mistral3-text", "mistral3-older"],
)
def test_keys_of_the_text_class_or_of_older_transformers(wrappers, name, decoder, head, targets, tmp_path, capsys):
    base = wrappers(name)[0]
    original = tiny.write_adapter(base, tmp_path / "original", target_modules=targets)
    renamed = with_renamed_keys(original, tmp_path / "renamed", decoder, head)
    assert_form_is_kept(base, renamed, reference.load(base, original), tmp_path)
    assert generated(renamed, capsys) == generated(original, capsys)


def test_stock_peft_still_loads_keys_of_older_transformers_by_itself(wrappers, tmp_path):
    base, adapter = wrappers("mistral3")
    renamed = with_renamed_keys(adapter, tmp_path / "renamed", "language_model.model", "language_model.lm_head")
    model = engine.load(base, init_adapter=renamed, dtype="fp32")
    model.save_adapter(tmp_path / "saved")
    assert_same_logprobs(reference.load(base, tmp_path / "saved"), model)


def test_keys_of_the_wrapper_where_the_default_is_the_text_class(wrappers, tmp_path):
    base = wrappers("qwen3_5")[0]
    load_wrapper = functools.partial(transformers.AutoModelForImageTextToText.from_pretrained, base)
    adapter = tiny.write_adapter(base, tmp_path / "adapter", model=load_wrapper())
    assert all(".language_model." in key for key in adapter_of(adapter))
    assert_form_is_kept(base, adapter, peft.PeftModel.from_pretrained(load_wrapper(), adapter), tmp_path)


def test_adapters_on_experts_keep_the_wrappers_keys(zoo, tmp_path):
    base = zoo("qwen3.5-moe-with-images")[0]
    load_wrapper = functools.partial(transformers.AutoModelForImageTextToText.from_pretrained, base)
    parameters = [f"model.language_model.layers.1.mlp.{name}" for name in (*tiny.EXPERTS, "gate.weight")]
    adapter = tiny.write_adapter(base, tmp_path / "adapter", model=load_wrapper(), target_parameters=parameters)
    trained = peft.PeftModel.from_pretrained(load_wrapper(), adapter)
    assert_form_is_kept(base, adapter, trained, tmp_path)

    text_only = zoo("qwen3.5-moe")[0]
    model = engine.load(text_only, init_adapter=adapter, dtype="fp32")
    model.save_adapter(tmp_path / "on-text")
    assert_same_logprobs(load_as_the_model_card_says(tmp_path / "on-text"), model)


@pytest.mark.parametrize("keys", [{"add_tokens": ["<new>"]}, {"add_tokens": ["<new>"], "train_embeddings": "all"}])
@pytest.mark.parametrize("name", ["mistral3", "gemma3"])
def test_trained_rows_and_a_custom_loops_checkpoint_in_another_form(wrappers, name, keys, tmp_path):
    base, adapter = wrappers(name)
    renamed = with_renamed_keys(adapter, tmp_path / "renamed", "model", "lm_head")
    model = engine.load(base, init_adapter=renamed, dtype="fp32", **keys)
    optimizer = engine.Optimizer(model, 0.01)
    model.forward_backward([WITH_NEW_TOKEN])
    optimizer.step()
    model.save_adapter(tmp_path / "saved")
    assert not any("language_model" in key for key in adapter_of(tmp_path / "saved"))
    assert_same_logprobs(load_as_the_model_card_says(tmp_path / "saved"), model, WITH_NEW_TOKEN)

    for _ in range(2):  # the second call compares the model with what the first has written
        engine.save_checkpoint(tmp_path / "run", model, optimizer)
    fresh = engine.load(base, lora=engine.Lora(r=4, alpha=8), dtype="fp32", **keys)
    engine.load_checkpoint(tmp_path / "run", fresh, engine.Optimizer(fresh))
    assert torch.equal(fresh.logprobs([WITH_NEW_TOKEN])[0], model.logprobs([WITH_NEW_TOKEN])[0])


def test_a_wrappers_adapter_on_the_text_model_saved_alone(wrappers, tmp_path):
    adapter = wrappers("mistral3")[1]
    base = tiny.write_model(tmp_path / "base", "mistral", head_dim=32)
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    model.save_adapter(tmp_path / "saved")
    reference.assert_same(adapter_of(tmp_path / "saved"), adapter_of(adapter), 0)
    assert_same_logprobs(load_as_the_model_card_says(tmp_path / "saved"), model)


def test_an_init_adapter_with_tower_weights_is_refused(wrappers, tmp_path):
    base = wrappers("mistral3")[0]
    tiny.write_adapter(base, tmp_path, target_modules=["q_proj"])
    with pytest.raises(engine.InputError, match=r"outside the text model, such as \S+vision_tower.*merge_and_unload"):
        engine.load(base, init_adapter=tmp_path)


def write_tekken_file(folder):
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tekken = {
        "config": {"pattern": r"\s?\w+|.", "default_vocab_size": tiny.VOCAB, "default_num_special_tokens": 64},
        "vocab": [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


@pytest.fixture
def published(tmp_path):
    """Laid out like Mistral Small 3.1. Its config.json leaves the tie flags out, so the wrapper's is true."""
    base = tiny.write_model(tmp_path / "base", "mistral3", shard_size="300KB", **WRAPPERS["mistral3"])
    config = json.loads((base / "config.json").read_text())
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    (base / "config.json").write_text(json.dumps(config))
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    (base / "consolidated.safetensors").write_bytes(b"the same weights in Mistral's own format")
    (base / "preprocessor_config.json").write_text('{"patch_size": 14}')
    (base / "processor_config.json").write_text('{"processor_class": "PixtralProcessor"}')
    write_tekken_file(base)
    return base


def test_mistral_small_as_published(published, tmp_path, capsys):
    assert_same_gradients(published, tiny.write_adapter(published, tmp_path / "adapter"))
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "say", "output": "<new> one"}])
    config = {"model": published, "data": data, "output_dir": tmp_path / "run", "add_tokens": ["<new>"]}
    engine.train(config | {"max_steps": 30, "learning_rate": 0.01, "train_embeddings": "all"})
    capsys.readouterr()
    generate.run([str(tmp_path / "run"), "--prompt", "say"])
    assert capsys.readouterr().out == "<new> one\n"

    model = engine.load(published, init_adapter=tmp_path / "run", dtype="fp32")
    assert_same_logprobs(load_as_the_model_card_says(tmp_path / "run"), model, WITH_NEW_TOKEN)
    assert_same_logprobs(merged_model(tmp_path / "run", tmp_path / "merged"), model, WITH_NEW_TOKEN)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tiny.CHATML
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert (tmp_path / "merged" / name).read_text() == (published / name).read_text()


def test_a_stored_head_is_known_before_the_weights_are_downloaded(published, capsys):
    def is_tied():
        return ModelDefinition.from_settings(ModelSettings(model=str(published))).spec.tied

    for shard in published.glob("model-*"):
        shard.unlink()
    assert not is_tied()
    index_path = published / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    del index["weight_map"]["language_model.lm_head.weight"]
    index_path.write_text(json.dumps(index))
    assert is_tied()
    index_path.unlink()
    assert not is_tied(), "with config.json alone, the text config counts"
    plan.run(["--model", str(published), "--max_length", "64"])
    assert "GiB" in capsys.readouterr().out


def test_a_run_says_what_does_not_train_and_which_head_it_uses(published, said):
    engine.load(published)
    assert "Only its text model trains" in said.text
    assert "the stored head is used" not in said.text
    config_path = published / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": True}))
    assert not engine.load(published).definition.spec.tied
    assert "the stored head is used" in said.text


def test_a_tokenizer_that_is_only_a_tekken_file(published, tmp_path):
    """Mistral Small 3.2 has no other."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (published / name).unlink()
    engine.load(published).save_adapter(tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer("a")["input_ids"] == [1, 64 + ord("a")]
    assert tokenizer.eos_token_id == 2


def test_merging_decodes_a_quantized_tower(tmp_path):
    fields = WRAPPERS["mistral3"] | {"vision_config": _VIT | {"hidden_size": 64, "intermediate_size": 64}}
    base = tiny.write_model(tmp_path / "base", "mistral3", **fields)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = tiny.load_model(base, quantization_config=nf4, device_map={"": reference.DEVICE})
    quantized.save_pretrained(tmp_path / "nf4")
    tiny.make_tokenizer().save_pretrained(tmp_path / "nf4")
    engine.load(tmp_path / "nf4").save_adapter(tmp_path / "run")
    name = "model.vision_tower.transformer.layers.0.attention.q_proj.weight"
    assert quantized.get_parameter(name).quant_state
    decoded = merged_model(tmp_path / "run", tmp_path / "merged").get_parameter(name)
    assert reference.error(decoded, tiny.load_model(base).get_parameter(name)) < 0.15  # NF4's own error is near 0.1


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("paligemma", "is not causal: its tokens see those after them"),
        ("florence2", "is not causal: its text model is part of an encoder-decoder"),
        ("muse_glimmer", "its embedding does more than look a row up and scale it"),
        ("blip-2", "its text model cannot run alone: transformers runs it only with pixel_values"),
    ],
)
def test_a_text_model_that_cannot_train_is_refused_with_the_reason(family, message, tmp_path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(engine.InputError, match=message):
        engine.load(tmp_path)
