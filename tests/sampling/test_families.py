"""Greedy answers of each family against transformers + peft."""

import pytest
import torch

from engine.planner import sampling as sizes
from tests.support import reference, tiny
from tests.support.ranks import run_ranks
from tests.support.sampling import (
    NEW_TOKENS,
    PROMPTS,
    STOP_IDS,
    assert_greedy_as_peft,
    assert_logprobs_are_the_models,
    load,
    make_prompts,
)
from tests.support.zoo import FUSED, GENERIC


@pytest.mark.parametrize("name", [*FUSED, "gpt2", "mamba", "scaled-relu", "capped-relu", "phi2"])
def test_alone(zoo, name, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_ROWS", 3)  # so that rows and slots are used again
    model = load(*zoo(name))
    assert_greedy_as_peft(model.generate(PROMPTS, max_new_tokens=NEW_TOKENS), *zoo(name))
    # Both stay within long RoPE's short rows, as `logprobs` gives a longer row other angles throughout.
    prompts = make_prompts([2, 7])
    assert_logprobs_are_the_models(model, prompts, model.generate(prompts, max_new_tokens=3, temperature=1.0, n=2))


def greedy_in_mode(models, mode):
    return [load(*model, parallel=mode).generate(PROMPTS, max_new_tokens=NEW_TOKENS) for model in models]


@pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
def test_on_two_ranks(zoo, mode):
    # Each family once. test_alone has their further variants.
    models = [zoo(name) for name in FUSED if not name.endswith(("-with-images", "phi3", "-large"))]
    for by_model in run_ranks(2, greedy_in_mode, models, mode):
        for model, results in zip(models, by_model, strict=True):
            assert_greedy_as_peft(results, *model)


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "qwen3.5", "gpt-oss"])
@pytest.mark.slow
def test_on_the_kernels(zoo, name):
    prompts = make_prompts([6, 2])
    results = load(*zoo(name), kernels="triton").generate(prompts, max_new_tokens=3)
    assert_greedy_as_peft(results, *zoo(name), prompts=prompts, new_tokens=3)


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantized_base(zoo, quantize):
    results = load(*zoo("qwen3-moe"), quantize=quantize).generate(PROMPTS, max_new_tokens=NEW_TOKENS)
    assert_greedy_as_peft(results, *zoo("qwen3-moe"), quantize)


def test_adapters_on_the_embedding_and_the_head(zoo, tmp_path):
    base = zoo("granite")[0]
    adapter = tiny.write_adapter(base, tmp_path, target_modules=["embed_tokens", "q_proj", "lm_head"])
    assert_greedy_as_peft(load(base, adapter).generate(PROMPTS, max_new_tokens=NEW_TOKENS), base, adapter)


def test_a_prompt_of_several_chunks_leaves_deltanet_its_state(zoo):
    prompts = make_prompts([64, 131])
    results = load(*zoo("qwen3.5")).generate(prompts, max_new_tokens=3)
    assert_greedy_as_peft(results, *zoo("qwen3.5"), prompts=prompts, new_tokens=3)


def test_a_sampled_placeholder_is_read_as_padding(zoo):
    model = load(*zoo("gemma4-with-images"))
    results = model.generate([[9]], max_new_tokens=4, temperature=50.0, n=100)
    placeholders = set(model.definition.spec.ids_read_as_padding)
    with_one = [answer for answer in results[0] if placeholders.intersection(answer.token_ids[:-1])]
    assert with_one
    assert_logprobs_are_the_models(model, [[9]], [with_one])


@pytest.mark.parametrize("activation", ["silu", "relu"], ids=["fused", "generic"])
def test_dynamic_rope_gives_what_transformers_generate_does(activation, tmp_path):
    base = tiny.write_model(tmp_path / "base", **GENERIC["dynamic-relu"] | {"hidden_act": activation})
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    prompts = make_prompts([14, 19])
    results = load(base, adapter).generate(prompts, max_new_tokens=NEW_TOKENS)
    options = {"eos_token_id": STOP_IDS, "pad_token_id": 1, "output_logits": True, "return_dict_in_generate": True}
    for prompt, (answer,) in zip(prompts, results, strict=True):
        expected = reference.load(base, adapter).generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, **options)
        assert answer.token_ids == expected.sequences[0, len(prompt) :].tolist()
        torch.testing.assert_close(
            answer.logprobs, torch.cat(expected.logits).log_softmax(1).amax(1), rtol=0, atol=1e-4
        )


def test_a_generic_model_whose_cache_fails_samples_without_it(tmp_path):
    """Without a layer of attention, transformers cannot tell this model's cache how long its rows are."""
    fields = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 4, "mamba_chunk_size": 8, "pad_token_id": 1}
    model = load(tiny.write_model(tmp_path, "bamba", num_hidden_layers=1, **fields), None)
    assert_logprobs_are_the_models(model, PROMPTS[:2], model.generate(PROMPTS[:2], max_new_tokens=3))
