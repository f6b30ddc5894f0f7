"""Every type of causal or multimodal model in transformers either trains as it does there, or is refused truthfully."""

import logging
import re
from contextlib import suppress

import numpy as np
import peft
import pytest
import torch
import transformers
from packaging.version import Version

import engine
from engine.cli.main import main
from tests.support import reference, shrinking, tiny

VERSION = Version(transformers.__version__).release[:2]
# The tables describe this version. A later one may add types that are refused or cannot be built, but none may train
# wrongly or raise anything but InputError.
VERSION_OF_TABLES = (5, 27)
REFUSED = {
    "is not causal: its text model is part of an encoder-decoder": [
        "florence2",
        "pix2struct",
        "pp_formulanet",
        "t5gemma2",
        "udop",
        "vision-encoder-decoder",
    ],
    "its tokens see those after them": ["paligemma", "xlnet"],
    "transformers runs it only with (pixel_values|state)": [
        "blip",
        "blip-2",
        "instructblip",
        "instructblipvideo",
        "pi0",
    ],
    "transformers' class for it has no (LM head|token embedding)": [
        "nemotron_h_omni",
        "pi05",
        "qwen2_5_omni",
        "qwen3_omni_moe",
    ],
    "its forward fails here": ["gemma4_unified_assistant", "kosmos-2", "voxtral_realtime"],
    "it is not one embedding, one stack of layers and one linear head": ["kyutai_speech_to_text"],
    "its embedding and its head differ in shape": ["cpmant", "mllama", "molmo2", "moshi", "reformer"],
    "its embedding does more than look a row up and scale it": [
        "inkling2",
        "inkling2_loop",
        "inkling2_loop_text",
        "inkling2_text",
        "inkling_mm_model",
        "inkling_text",
        "muse_glimmer",
        "muse_spark",
    ],
    "its embedding shares its matrix with": ["diffusion_gemma", "prophetnet"],
    "its layers share matrices": ["zamba", "zamba2"],
    "and not a plain linear module": ["dory", "idefics"],
    "They are named for another class": ["emu3"],
    r"It is a \w+Classification, which is not a causal language model": ["shieldgemma2"],
}
REASON_OF = {model_type: reason for reason, model_types in REFUSED.items() for model_type in model_types}
# transformers' Auto classes cannot build these at any size. Those that need a missing package are skipped too.
NOT_BUILDABLE = {"evolla", "gemma4_assistant", "musicgen", "musicgen_melody"}
if VERSION < VERSION_OF_TABLES:
    # Their default configs were incomplete, or did not survive `to_dict`.
    NOT_BUILDABLE |= {
        "dbrx",
        "diffusion_gemma",
        "gemma4_unified_assistant",
        "granite4_vision",
        "vision-encoder-decoder",
    }
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
VARIANTS = [
    pytest.param("gemma4_text", _GEMMA_4_EXPERTS, id="gemma4_text-with-experts"),
    pytest.param("gemma4_text", _GEMMA_4_EXPERTS | {"attention_k_eq_v": True}, id="gemma4_text-with-experts-k-eq-v"),
]
MAX_LENGTH = shrinking.POSITIONS + 4


@pytest.fixture(autouse=True)
def _restore_the_log_after_a_command(monkeypatch):
    logger = logging.getLogger("engine")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))


def make_rows(longest):
    """Of different lengths, without the ids of special tokens."""
    random = np.random.default_rng(0)
    return [engine.Example(random.integers(4, 256, length)) for length in (7, longest, 16)]


def write_tiny_model(model_type, fields, folder):
    try:
        model = shrinking.tiny_model(shrinking.tiny_config(model_type, **fields))
        model.save_pretrained(folder)
    except Exception as error:
        is_expected = model_type in NOT_BUILDABLE or isinstance(error, ImportError)
        if not is_expected and VERSION <= VERSION_OF_TABLES:
            raise
        assert_default_config_gets_a_plan_or_a_refusal(model_type, folder)
        pytest.skip(f"transformers cannot build it: {type(error).__name__}: {str(error).strip()[:100]}")
    tiny.make_tokenizer().save_pretrained(folder)
    return model


def assert_default_config_gets_a_plan_or_a_refusal(model_type, folder):
    (folder / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    assert status_of("plan", "--model", folder, "--gpus", "h100") in (0, 2)


def status_of(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as ending:
        return ending.code
    return 0


def load(folder):
    """The decoder of an encoder-decoder has cross-attention that never runs. The refusal names a module that does."""
    settings = {"dtype": "fp32", "max_length": MAX_LENGTH, "recompute": "all"}
    try:
        return engine.load(folder, lora=engine.Lora(r=2), **settings)
    except engine.InputError as error:
        advice = re.search(r"never calls \S+encoder_attn.* such as (\S+)\.$", str(error))
        if not advice:
            raise
    return engine.load(folder, lora=engine.Lora(r=2, target_modules=advice[1]), **settings)


def with_the_same_adapters(base, model, folder):
    """PEFT's model, from the config that the engine saves.

    The values are copied, since for a few types PEFT renames the keys of any file, even its own, and skips them.
    """
    model.save_adapter(folder)
    config = peft.LoraConfig.from_pretrained(folder)
    config.inference_mode = False
    adapted = peft.get_peft_model(base, config).eval()
    values = reference.engine_weights(model)
    parameters = reference.parameters(adapted)
    assert parameters.keys() == values.keys()
    for name, parameter in parameters.items():
        parameter.data.copy_(values[name])
    return adapted


def loss_of(base, rows):
    """From the logits, since some classes' own loss expects labels that are shifted already."""
    total = 0
    for row in rows:
        ids = torch.tensor(row.input_ids).long()
        logits = base(input_ids=ids[None], use_cache=False).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum")
    return total / sum(row.target_count for row in rows)


def assert_trains_as_in_transformers(model, base, folder):
    rows = make_rows(model.definition.max_length)
    for parameter in model.adapter_parameters().values():
        parameter.data.normal_(0, 0.1)
    loss = model.forward_backward(rows)
    adapted = with_the_same_adapters(base, model, folder)
    expected_loss = loss_of(adapted.get_base_model(), rows)
    expected_loss.backward()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)

    # As one vector: an adapter that only helps to choose keys or experts has no gradient.
    gradients = reference.engine_gradients(model)
    parameters = reference.parameters(adapted)
    expected = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters.values()]
    actual = [gradients[name] for name in parameters]
    as_vector = torch.nn.utils.parameters_to_vector
    assert reference.error(as_vector(actual), as_vector(expected)) < 1e-4


def assert_is_the_real_reason(message, model_type, base, folder):
    assert "again" not in message, "the checkpoint is complete"
    is_listed = model_type in REASON_OF and re.search(REASON_OF[model_type], message)
    assert is_listed or VERSION != VERSION_OF_TABLES, message
    if "its forward fails here" in message:
        # It must be transformers that fails on text alone, and not our use of it.
        with pytest.raises(Exception) as failure:  # noqa: PT011
            loss_of(base, make_rows(8))
        assert type(failure.value).__name__ in message
    elif "is not supported: its tokens see those after them" in message:
        first, second = tiny.load_model(folder)(input_ids=torch.tensor([[5, 6], [5, 7]]), use_cache=False).logits
        assert reference.error(first[0], second[0]) > 1e-4
    else:
        assert is_listed or VERSION > VERSION_OF_TABLES, message


@pytest.mark.parametrize(
    ("model_type", "fields"), [*(pytest.param(each, {}, id=each) for each in shrinking.MODEL_TYPES), *VARIANTS]
)
def test_it_trains_or_is_refused_with_its_reason(model_type, fields, tmp_path):
    base = write_tiny_model(model_type, fields, tmp_path)
    try:
        model = load(tmp_path)
    except engine.InputError as error:
        assert_is_the_real_reason(str(error), model_type, base, tmp_path)
        return
    assert model_type not in REASON_OF or VERSION != VERSION_OF_TABLES
    if type(base) is not transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(base.config), type(base)):
        # The adapter is for the text model, which AutoModelForCausalLM takes out of this wrapper.
        base = tiny.load_model(tmp_path, attn_implementation="eager")
    assert_trains_as_in_transformers(model, base, tmp_path / "adapter")


@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_refusal_ends_a_command_with_status_2(command, tmp_path, capsys):
    write_tiny_model("zamba2", {}, tmp_path)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", make_rows(8))
    assert status_of(command, "--model", tmp_path, "--data", data, "--output_dir", tmp_path / "run") == 2
    assert "its layers share matrices" in capsys.readouterr().err


def test_a_plan_allocates_no_parameter(tmp_path):
    """Each of this model's stacks of experts is larger than any host's memory."""
    shrinking.tiny_config("mixtral", intermediate_size=1 << 36).save_pretrained(tmp_path)
    assert status_of("plan", "--model", tmp_path, "--gpus", "h100") == 2


def test_a_model_whose_long_rows_fail_in_16_bits_is_refused(tmp_path):
    base = write_tiny_model("xlstm", {}, tmp_path)
    with suppress(RuntimeError):
        loss_of(base.bfloat16(), make_rows(MAX_LENGTH))
        pytest.skip("this version of transformers runs it in 16 bits")
    with pytest.raises(engine.InputError, match=r"does not run in 16 bits.* Set dtype: fp32"):
        engine.load(tmp_path, dtype="bf16")


def test_a_classifier_is_not_taken_for_an_incomplete_download(tmp_path):
    config = shrinking.tiny_config("llama")
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(engine.InputError, match=r"lack lm_head\.weight\. It is a LlamaForSequenceClassification"):
        engine.load(tmp_path)
