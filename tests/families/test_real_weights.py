"""A published mixture of experts against transformers + peft. Each of the two takes 6 GB, so they run in turn."""

import pytest
import torch
import transformers

import engine
from tests.support import reference, tiny
from tests.support.ranks import run_ranks

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LEARNING_RATE = 2e-4
# They are short, since among a hundred tokens some have experts within 3e-5 of a tie. Once rounding has changed one
# token's experts, the two runs part ways, as PEFT's own do on one thread and on two.
TEXTS = [
    "The harbour froze in 1873, and the ships waited for spring.",
    "Bees make honey from nectar, and wax from honey.",
    "Mercury is the planet closest to the Sun, but Venus is hotter.",
    "Water boils at 100 degrees Celsius at sea level.",
    "A spider has eight legs, and most have eight eyes as well.",
]


def write_adapter(folder):
    tiny.write_adapter(GRANITE, folder, target_modules=ATTENTION, target_parameters=tiny.EXPERTS)


def our_steps(adapter, batches):
    model = engine.load(GRANITE, init_adapter=adapter, dtype="fp32", max_length=256)
    assert model.definition.spec.why_generic is None
    optimizer = engine.Optimizer(model, LEARNING_RATE)
    losses = []
    norms = []
    for batch in batches:
        losses.append(model.forward_backward(batch).item())
        norms.append(optimizer.step())
    return losses, norms


def pefts_steps(adapter, batches):
    model = reference.load(GRANITE, adapter).train()
    # PEFT adds its update to the experts' weights, and would keep all those sums for backward.
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(reference.parameters(model).values(), LEARNING_RATE, weight_decay=0)
    return reference.train(model, batches, optimizer)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_granite_follows_pefts_losses_with_adapters_on_attention_and_experts(tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    except OSError:
        pytest.skip(f"needs {GRANITE}")
    batches = [[engine.Example(tokenizer(text).input_ids)] for text in TEXTS]
    # Each in a process of its own, which gives its memory back.
    run_ranks(1, write_adapter, tmp_path)
    ((losses, norms),) = run_ranks(1, our_steps, tmp_path, batches)
    ((expected_losses, expected_norms),) = run_ranks(1, pefts_steps, tmp_path, batches, timeout=1500)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert norms == pytest.approx(expected_norms, rel=1e-3)
