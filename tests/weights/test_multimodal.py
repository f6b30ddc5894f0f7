"""The text model of multimodal checkpoints, against transformers + peft."""

import functools

import pytest

import engine
from tests.support import reference, tiny
from tests.support.layouts import assert_same_run, reference_steps, train_steps
from tests.support.ranks import run_ranks

ROWS = tiny.make_rows([3, 19, 9])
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


@pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
def test_mistral3_on_two_ranks(wrappers, mode):
    models = [wrappers("mistral3")]
    by_rank = run_ranks(2, train_in_mode, models, mode)
    for model, results in zip(models, zip(*by_rank, strict=True), strict=True):
        assert_same_run(results, reference_steps(reference.load(*model), max_grad_norm=0.3))
