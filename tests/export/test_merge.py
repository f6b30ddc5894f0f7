"""`lorafleet merge`, against the base and the adapter in transformers + peft."""

import json
import shutil
import threading

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import engine
from engine.cli import merge as command
from tests.support import quantized_bases, reference, tiny
from tests.support.layouts import train_steps
from tests.support.ranks import run_ranks

IDS = torch.tensor(tiny.make_rows([12])[0].input_ids[None]).long()


def merge(folder, out, *flags):
    command.run([str(folder), str(out), *flags])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(merged, expected, ids=IDS):
    assert (merged(ids).logits - expected(ids).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        *((name, "none") for name in ("llama", "phi4", "gemma3-with-images", "gpt2", "gpt-neox", "mixtral")),
        *((name, "nf4") for name in ("llama", "gpt2", "mixtral")),
        ("qwen3", "int8"),
        ("qwen3.5", "nf4"),
        ("gemma4-with-images", "nf4"),
    ],
)
def test_logits_equal_base_plus_adapter(zoo, name, quantize, tmp_path):
    base, adapter = zoo(name)
    engine.load(base, init_adapter=adapter, quantize=quantize, dtype="fp32").save_adapter(tmp_path / "run")
    merged = merge(tmp_path / "run", tmp_path / "out")
    assert_same_logits(merged, reference.load(base, adapter, quantize))
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_an_adapter_of_an_fp8_base(zoo, tmp_path):
    base, adapter = zoo("llama")
    all_in_fp8 = quantized_bases.trained_in_fp8(adapter, tmp_path / "all")
    assert_same_logits(merge(all_in_fp8, tmp_path / "out"), reference.load(base, adapter, "fp8"))
    too_small = quantized_bases.trained_in_fp8(adapter, tmp_path / "none", fp8_min_size="1024")
    assert_same_logits(merge(too_small, tmp_path / "plain"), reference.load(base, adapter))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_base_that_is_stored_quantized(base, adapter, bits, tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    quantized = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=settings, dtype=torch.float32, device_map={"": reference.DEVICE}
    )
    quantized.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    expected = reference.load(base, adapter)
    for name, weight in quantized.named_parameters():
        if name.endswith("proj.weight"):
            if bits == 4:
                values = dequantize_4bit(weight.data, weight.quant_state)
            else:
                values = weight.data * weight.SCB[:, None] / 127
            expected.base_model.model.get_submodule(name.removesuffix(".weight")).base_layer.weight.data.copy_(values)
    assert_same_logits(merge(adapter, tmp_path / "out", "--model", str(tmp_path / "base")), expected)
    row = engine.Example(IDS[0])
    live = engine.load(tmp_path / "base", init_adapter=adapter, dtype="fp32").logprobs([row])[0]
    assert reference.error(live, reference.logprobs(expected, row)) < 1e-5


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_the_embedding_or_the_head_unties_them(zoo, target, tmp_path):
    base = zoo("gemma")[0]
    adapter = tiny.write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", target])
    merged = merge(adapter, tmp_path / "out")
    assert not merged.config.tie_word_embeddings
    assert_same_logits(merged, reference.load(base, adapter))


NEW = ["<a>", "<b>", "<c>"]
WITH_NEW = engine.Example([5, 320, 7, 321, 322, 320, 9])


def train_new_tokens(base, folder, settings):
    model = engine.load(base, add_tokens=NEW, **settings)
    train_steps(model, [[WITH_NEW, *tiny.make_rows()]] * 3)
    model.save_adapter(folder)
    return model.logprobs([WITH_NEW])[0]


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("qwen3", {"dtype": "fp16", "parallel": "pipeline"}, 2e-3),
        ("gemma2", {"dtype": "fp32", "train_embeddings": "all"}, 1e-5),
        ("llama", {"dtype": "fp32"}, 1e-5),
        ("gemma4", {"dtype": "fp32", "parallel": "fsdp"}, 1e-5),
        ("gpt2", {"dtype": "fp32"}, 1e-5),
    ],
)
def test_added_tokens_from_nothing_but_the_run_and_the_base(zoo, name, settings, tolerance, tmp_path):
    base = zoo(name)[0]
    ranks = 2 if "parallel" in settings else 1
    live = run_ranks(ranks, train_new_tokens, base, tmp_path / "run", settings)[0]
    merged = merge((tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "out", "--dtype", "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    embedding = merged.get_input_embeddings().weight
    assert tokenizer.convert_tokens_to_ids(NEW) == [320, 321, 322]
    assert tokenizer.chat_template == tiny.CHATML
    assert len(embedding) == merged.config.vocab_size == 323
    assert (merged.get_output_embeddings().weight is embedding) == (name != "llama")
    assert torch.pdist(embedding[320:]).min() > 1e-3, "the new rows all started at the mean, and should have moved"
    assert reference.error(reference.logprobs(merged, WITH_NEW), live) < tolerance
    assert_same_logits(merged, reference.load(base, tmp_path / "moved", vocab=323), torch.tensor([[5, 320, 322]]))


def all_values(model):
    return torch.cat([parameter.flatten().double() for parameter in model.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_keep_an_update_that_is_below_their_last_place(base, tmp_path, dtype):
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype).save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    adapter = tiny.write_adapter(tmp_path / "base", tmp_path / "adapter", lora_alpha=4 * torch.finfo(dtype).eps)
    exact = all_values(merge(adapter, tmp_path / "exact", "--dtype", "fp32"))
    rounded = merge(adapter, tmp_path / "rounded")
    assert rounded.dtype == dtype
    before = all_values(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    update = exact - before

    def share_of_update(weights):
        return ((weights - before) @ update / (update @ update)).item()

    assert share_of_update(exact.to(dtype)) < 0.5
    assert share_of_update(all_values(rounded)) == pytest.approx(1, abs=0.05)
    merge(adapter, tmp_path / "again")
    assert all(
        path.read_bytes() == (tmp_path / "again" / path.name).read_bytes() for path in (tmp_path / "rounded").iterdir()
    )


def test_it_stops_at_the_token_that_ended_the_answers(base, adapter, tmp_path):
    config = merge(adapter, tmp_path / "out").generation_config
    assert config.eos_token_id == tiny.make_tokenizer().convert_tokens_to_ids(["</s>", "<|im_end|>"])


def test_the_merged_folder_has_a_model_card(base, adapter, tmp_path):
    merge(adapter, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "library_name: transformers" in card
    assert f"| Base model | {base.name} |" in card
    assert str(base.parent) not in card
    code = card.partition("```python")[2].partition("```")[0]
    names = {}
    exec(code.replace("PATH_OF_THIS_FOLDER", str(tmp_path / "out")), names)
    assert_same_logits(names["model"], reference.load(base, adapter))


def growth_while_merging(warm_up, folder, out):
    command.run([str(warm_up), str(out / "warm-up")])
    process = psutil.Process()
    done = threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    command.run([str(folder), str(out / "merged")])
    done.set()
    return max(sizes) - sizes[0]


@pytest.mark.slow
def test_memory_stays_within_two_shards(adapter, tmp_path):
    base = tiny.write_model(
        tmp_path / "base",
        shard_size="50MB",
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=16,
        initializer_range=0.02,
    )
    shards = [path.stat().st_size for path in base.glob("*.safetensors")]
    assert len(shards) > 4
    wide = tiny.write_adapter(base, tmp_path / "adapter")
    assert run_ranks(1, growth_while_merging, adapter, wide, tmp_path)[0] < 2 * max(shards)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_logits(merged, reference.load(base, wide))


def test_refusals_leave_nothing_behind(base, adapter, tmp_path, monkeypatch):
    def refused(message, *words):
        with pytest.raises(engine.InputError, match=message):
            command.run(list(map(str, words)))

    refused("RUN_DIR OUT_DIR", adapter)
    refused("has no adapter_config.json", base, tmp_path / "out")
    refused("exists already", adapter, base)
    refused("--dtype: got 'int4'", adapter, tmp_path / "out", "--dtype", "int4")
    moved = shutil.copytree(adapter, tmp_path / "moved")
    config = json.loads((moved / "adapter_config.json").read_text())
    (moved / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(tmp_path / "gone")}))
    refused("pass it as --model", moved, tmp_path / "out")
    refused(
        "does not fit this model", moved, tmp_path / "out", "--model", tiny.write_model(moved / "b", hidden_size=32)
    )

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("engine.export.merge.save_tensors", full_disk)
    refused("No space left", adapter, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [moved]
