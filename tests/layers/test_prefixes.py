"""Rows that share prefixes, against transformers + peft on each row alone."""

import pytest
import torch
from torch.nn.functional import pad

import engine
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.layers.attention.operators import Operator
from engine.model.fused import graphs, padding
from tests.support import families, reference, tiny
from tests.support.kernels import assert_accurate, every_version, inset, kernels, random
from tests.support.layouts import in_groups
from tests.support.reference import DEVICE, assert_same, engine_gradients
from tests.support.sharing import (
    BATCH,
    OWN_TOKENS,
    WHOLE_TOKENS,
    answers_to,
    assert_as_peft,
    flash_on_the_cpu,
    loss_fn,
    run,
)
from tests.support.zoo import FUSED

# The text models of those with images are among the others, and phi4's rows would be too long to share.
FAMILIES = [name for name in FUSED if not name.endswith("-with-images") and name != "phi4"]
on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it stands in for what a GPU runs")


def load(base, adapter, **settings):
    return engine.load(base, init_adapter=adapter, dtype="fp32", **settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(zoo, name):
    result = run(load(*zoo(name), recompute=1))
    assert result["tokens"] == [OWN_TOKENS]
    assert_as_peft([result], *zoo(name))


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"micro_batch_tokens": 64, "recompute": "offload"}, [48, 52, 59]),
        ({"micro_batch_tokens": 50}, [46, 46, 48, 52]),
        ({"micro_batch_tokens": 1}, [6, 40, 41, 47, 52, 81]),
    ],
    ids=str,
)
def test_a_run_is_cut_where_the_budget_needs_it(zoo, settings, tokens):
    result = run(load(*zoo("llama"), **settings))
    assert sorted(result["tokens"]) == sorted(tokens)
    assert_as_peft([result], *zoo("llama"))


def test_the_members_of_a_fetch_group_share(zoo):
    model = in_groups(load(*zoo("gemma4"), offload_weights="all", micro_batch_tokens=64), 4)
    result = run(model)
    assert result["tokens"] == [OWN_TOKENS + 40]
    assert_as_peft([result], *zoo("gemma4"))


def test_a_prefix_that_only_the_first_row_trains_on(base, adapter):
    first, second = answers_to(40, [5, 8])
    rows = [engine.Example(first.input_ids), second, engine.Example(second.input_ids)]
    result = run(load(base, adapter), rows)
    assert result["tokens"] == [45 + 8 + 48]
    assert_as_peft([result], base, adapter, tuple(rows))


def test_cross_entropy_and_trained_embeddings(base, tmp_path):
    adapter = tiny.write_adapter(base, tmp_path, target_modules=["embed_tokens", "v_proj", "lm_head"])
    rows = BATCH[:5]
    model = load(base, adapter)
    model.forward_backward(rows)
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter), rows)[1])


@pytest.mark.parametrize("name", ["phi4", "gpt2"])
def test_long_rope_and_the_generic_path_repeat_the_prompt(zoo, name):
    result = run(load(*zoo(name)))
    assert sum(result["tokens"]) == WHOLE_TOKENS
    assert_as_peft([result], *zoo(name))


def test_only_rows_within_long_ropes_first_length_share(tmp_path):
    base = tiny.write_model(tmp_path / "base", **FUSED["phi4"] | {"original_max_position_embeddings": 48})
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    result = run(load(base, adapter))
    assert result["tokens"] == [WHOLE_TOKENS - 40 - 35]
    assert_as_peft([result], base, adapter)


def test_dropout_repeats_the_prompt(base, adapter):
    assert run(load(base, adapter, lora=engine.Lora(dropout=0.3)))["tokens"] == [WHOLE_TOKENS]


def test_the_balancing_loss_repeats_the_prompt_in_both_passes(zoo, tmp_path):
    base, adapter = zoo("mixtral")
    model = load(families.edited(base, tmp_path / "base", output_router_logits=True), adapter)
    assert run(model)["tokens"] == [WHOLE_TOKENS] * 2


@pytest.mark.parametrize(("prompt", "answer"), [(31, 2), (40, 200)])
def test_a_few_template_tokens_are_not_shared(base, adapter, prompt, answer):
    assert run(load(base, adapter), answers_to(prompt, [answer] * 3))["tokens"] == [3 * (prompt + answer)]


class PaddedAsInGraphs(graphs.Graphs):
    """Runs the layers on what a CUDA graph would read: the tensors of the first micro-batch, filled in again."""

    def run(self, hidden, batch):
        shape = self._shape_for_prefixes(batch)
        recorded = self.recordings.setdefault(shape, padding.padded_batch(batch, shape))
        padding.refill(recorded, batch, shape)
        return self.layers(pad(hidden, (0, 0, 0, shape.tokens - len(hidden))), recorded)[: len(hidden)]


@on_the_cpu
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "qwen3.5"])
def test_the_calls_of_flash_attention_and_a_graphs_padding(zoo, name, is_padded, monkeypatch):
    monkeypatch.setattr(Operator, "is_flash", True)
    model = load(*zoo(name))
    with flash_on_the_cpu():
        if is_padded:
            # With room for only one recording, BATCH takes the larger one of these rows.
            monkeypatch.setattr(graphs, "_MOST_SHARING_RECORDINGS", 1)
            model.decoder.graphs = PaddedAsInGraphs(model.decoder._run_layers, 256, has_room=lambda _: True)
            model.forward_backward(answers_to(90, [9, 30, 1, 20]), loss_fn)
            model.trainable.clear_gradient()
        result = run(model)
    assert not is_padded or [(shape.tokens, shape.repeated) for shape in model.decoder.graphs.recordings] == [
        (256, 384)
    ]
    assert_as_peft([result], *zoo(name))


@every_version
@pytest.mark.parametrize("width", [6, 1100])
def test_tokens_are_repeated_and_their_copies_added_up(kind, dtype, width):
    prefixes = SharedPrefixes.of([4, 5, 3, 2], [0, 3, 2, 0], DEVICE)
    sources = torch.tensor([0, 1, 2, 3, 0, 1, 2, 4, 5, 0, 1, 6, 7, 8], device=DEVICE)
    values = random(9, width, dtype=dtype)
    grad = random(14, width, dtype=dtype)
    kernel = kernels(kind).repeats
    whole = prefixes.expand(inset(values), kernel)
    assert torch.equal(whole, values[sources])
    assert torch.equal(prefixes.select(whole, kernel), values)
    sums = prefixes.expand_backward(inset(grad), kernel)
    assert_accurate([sums], lambda grad: [grad.new_zeros(9, width).index_add_(0, sources, grad)], grad)
