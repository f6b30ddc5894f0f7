"""Each fused family against transformers + peft."""

import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import engine
from engine.hardware.profile import GpuProfile
from engine.training import load
from tests.support import reference, tiny
from tests.support.families import ROWS, assert_as_peft, edited, gradients
from tests.support.halves import assert_16_bits_are_accurate
from tests.support.layouts import merged
from tests.support.other_gpu import load_as
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same, engine_gradients
from tests.support.zoo import FUSED, MIXTURES


@pytest.mark.parametrize("name", FUSED)
def test_alone(zoo, name, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 32)
    assert_as_peft([zoo(name)], [gradients([zoo(name)], recompute=2)])


@pytest.mark.parametrize(
    "name",
    [
        *("phi4", "gemma2", "gemma3", "gemma4", "granite", "smollm3", "olmo3", "qwen3.5-with-images"),
        *("qwen3-moe", "gpt-oss", "glm4-moe", "gemma4-moe"),
    ],
)
@pytest.mark.slow
def test_on_the_kernels(zoo, name):
    rows = tiny.make_rows([3], longest_prompt=1)
    assert_as_peft([zoo(name)], [gradients([zoo(name)], rows, kernels="triton")], rows)


def in_mode(models, mode):
    return gradients(models, parallel=mode, recompute=1, micro_batch_tokens=40)


@pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
def test_on_two_ranks(zoo, mode):
    models = list(map(zoo, FUSED))
    assert_as_peft(models, run_ranks(2, in_mode, models, mode))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in FUSED if name not in MIXTURES])  # test_mixtures.py has those
@pytest.mark.parametrize(("dtype", "like"), [("bf16", None), ("fp16", None), ("fp16", "gtx1070")], ids=str)
def test_in_16_bits(zoo, name, dtype, like):
    if dtype == "bf16" and not GpuProfile.detect(reference.DEVICE).bf16:
        pytest.skip("this GPU lacks bf16")
    assert_16_bits_are_accurate(*zoo(name), dtype, (40, 300, 7), gpu=like and GpuProfile.named(like), recompute=1)


@pytest.mark.parametrize("name", ["phi3", "gemma2", "gemma3-with-images", "gemma4"])
@pytest.mark.parametrize(
    "keys",
    [{"lora_target_modules": "all-linear,embed_tokens,lm_head"}, {"train_embeddings": "all"}],
    ids=["adapted", "trained"],
)
def test_stock_peft_takes_over_a_run_that_trained_the_embeddings(zoo, name, keys, tmp_path):
    rows = [engine.Example([0, 1, 5, 0, 1, 7, 9]), *ROWS[:2]]  # with the padding token, whose row gets no gradient
    settings = {"model": zoo(name)[0], "data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "dtype": "fp32", **keys}
    settings |= {"optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler": "constant"}
    engine.train(settings | {"output_dir": tmp_path / "run", "max_steps": 2})
    (line,) = engine.train(settings | {"output_dir": tmp_path / "next", "init_adapter": tmp_path / "run"})
    loss, expected = reference.gradients(reference.load(settings["model"], tmp_path / "run"), rows)
    assert line["loss"] == pytest.approx(loss, rel=1e-5)
    before, after = (load_file(tmp_path / run / "adapter_model.safetensors") for run in ("run", "next"))
    assert_same({key: (before[key] - after[key]) * 10 for key in expected}, expected, 1e-3)


def test_granites_multipliers_reach_the_adapters_on_the_embedding_and_the_head(zoo, tmp_path):
    base = zoo("granite")[0]
    models = [(base, tiny.write_adapter(base, tmp_path, target_modules=["embed_tokens", "q_proj", "lm_head"]))]
    assert_as_peft(models, [gradients(models)])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("gemma3", {"attn_logit_softcapping": 2.0}),
        ("gemma4-large", {"hidden_activation": "relu"}),
    ],
)
def test_a_field_that_the_fused_layers_lack_sends_the_model_to_the_generic_path(zoo, name, fields, tmp_path, said):
    base = edited(zoo(name)[0], tmp_path / "base", **fields)
    adapter = zoo(name)[1]
    model = engine.load(base, init_adapter=adapter, dtype="fp32")
    (line,) = [line for line in said.messages if "the generic path), which is slower" in line]
    assert f"config.json has {next(iter(fields))} = " in line
    model.forward_backward(ROWS)
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter), ROWS)[1])


def test_a_field_that_transformers_ignores_in_this_family(zoo, tmp_path):
    fields = {"sliding_window": 2, "final_logit_softcapping": 1.0, "query_pre_attn_scalar": 3}
    models = [(edited(zoo("llama")[0], tmp_path / "base", **fields), zoo("llama")[1])]
    assert_as_peft(models, [gradients(models)])


def test_the_models_own_dropout_is_named(zoo, tmp_path, said):
    engine.load(edited(zoo("phi3")[0], tmp_path / "base", attention_dropout=0.1, resid_pdrop=0.2))
    (line,) = [line for line in said.messages if "own dropout is off" in line]
    assert "attention_dropout = 0.1" in line
    assert "resid_pdrop = 0.2" in line


def on_a_gpu_without_bf16(base, adapter, mode):
    gpu = GpuProfile.named("gtx1070")
    decoders = []
    build_model = load._build_model
    gpu = gpu if torch.cuda.is_available() else replace(gpu, triton_kernels=frozenset())

    def remember(*arguments):
        assert not any(decoder() for decoder in decoders), "the first load still takes memory"
        built = build_model(*arguments)
        decoders.append(weakref.ref(built.decoder.layers[0]))
        return built

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "_build_model", remember)
        model = load_as(gpu, base, init_adapter=adapter, parallel=mode, max_length=64)
    loss = model.forward_backward(ROWS).item()
    first = engine_gradients(model)
    optimizer = engine.Optimizer(model, 1e-2)
    for _ in range(4):
        optimizer.step()
        last = model.forward_backward(ROWS).item()
    return model.dtype, loss, first, last


@pytest.mark.parametrize(
    ("name", "factors", "dtype", "mode"),
    [
        # As in Gemma 3, where the norms after attention and the MLP take the stream beyond 65,504.
        *(("gemma3", [("post_", 3e4)], torch.float16, mode) for mode in ("auto", "pipeline")),
        # The part of the per-layer inputs multiplies that stream itself by a matrix. A gate that grew with it
        # would make GELU a step, whose gradient rounding the weights alone changes by a third.
        *(("gemma4", [("post_", 3e4), ("input_gate", 1e-3)], torch.float16, mode) for mode in ("auto", "pipeline")),
        # The MLP's activation, and its output.
        ("gemma4", [("gate_proj", 200), ("up_proj", 200)], torch.float16, "auto"),
        ("gemma4-large", [("up_proj", 1e3), ("down_proj", 1e3)], torch.float16, "auto"),
        # The experts' output, as in the last layers of gpt-oss.
        *(
            ("gpt-oss", [("2.mlp.experts.down_proj", 1e5), ("2.mlp.experts.down_proj_bias", 0.1)], torch.float16, mode)
            for mode in ("auto", "pipeline")
        ),
        # The MLP's activation beside the experts, their output, and the norms after both.
        (
            "gemma4-moe",
            [("mlp.gate_proj", 200), ("mlp.up_proj", 200), ("experts.down_proj", 1e5)],
            torch.float16,
            "auto",
        ),
        ("gemma4-moe", [("post_", 3e4)], torch.float16, "auto"),
        *(("llama", [("up_proj", 1e3), ("down_proj", 1e3)], torch.float32, mode) for mode in ("auto", "fsdp", "zero3")),
    ],
)
def test_a_model_that_overflows_fp16_trains_without_bf16(zoo, name, factors, dtype, mode, tmp_path):
    base = edited(zoo(name)[0], tmp_path / "base", factors)
    adapter = zoo(name)[1]
    assert not reference.logprobs(reference.load(base, adapter).half(), ROWS[1]).isfinite().all()
    results = run_ranks(1 if mode == "auto" else 2, on_a_gpu_without_bf16, base, adapter, mode)
    expected_loss, expected = reference.gradients(reference.load(base, adapter), ROWS)
    for its_dtype, loss, _, last in results:
        assert its_dtype == dtype
        assert loss == pytest.approx(expected_loss, rel=1e-2 if dtype == torch.float16 else 1e-5)
        assert last < 0.98 * loss
    assert_same(merged(result[2] for result in results), expected, 5e-2 if dtype == torch.float16 else 1e-4)
