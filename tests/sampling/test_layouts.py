"""A sample depends on the seed, the prompt's place and the answer's number, and on nothing else."""

import json
import shutil

import pytest
import torch

import engine
from engine.planner import sampling as sizes
from engine.sampling.decoding import Decoding
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.sampling import load, make_prompts, tokens_of

PROMPTS = make_prompts([4, 17, 1, 9, 9])
OPTIONS = {"max_new_tokens": 6, "temperature": 0.6, "top_p": 0.9, "n": 3, "seed": 5}
ROWS = tiny.make_rows([3, 9, 4, 6])


@pytest.fixture(scope="module")
def often_stopping(zoo, tmp_path_factory):
    """A model whose answers end at unlike times, since an eighth of its tokens stop them."""

    def write(name):
        base = shutil.copytree(zoo(name)[0], tmp_path_factory.mktemp(name) / "base")
        (base / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, tiny.VOCAB, 8))}))
        return base, zoo(name)[1]

    return {name: write(name) for name in ("gemma4", "qwen3.5", "gpt2")}


def sampled(model, prompts=PROMPTS, **options):
    return tokens_of(model.generate(prompts, **OPTIONS | options))


def sample_train_and_sample(base, adapter, **layout):
    model = load(base, adapter, **layout)
    optimizer = engine.Optimizer(model, 0.5, optimizer="sgd")
    before = sampled(model)
    with model.adapters_disabled():
        without_adapter = sampled(model, PROMPTS[:1])  # fewer prompts than ranks
    model.forward_backward(ROWS)
    optimizer.step()
    after = sampled(model, PROMPTS[:2])
    return before, without_adapter, after, round(model.forward_backward(ROWS).item(), 3)


def in_each(model, layouts):
    return [sample_train_and_sample(*model, **layout) for layout in layouts]


_TWO_RANKS = [
    {"parallel": "fsdp"},
    {"parallel": "pipeline"},
    {"parallel": "zero2"},
    {"parallel": "zero3"},
    {"parallel": "fsdp", "context_parallel": 2},
    {"parallel": "ddp", "offload_weights": "all"},
]


@pytest.mark.parametrize(
    ("name", "ranks", "layouts"),
    [
        ("qwen3.5", 2, _TWO_RANKS),
        ("gemma4", 4, [{"parallel": "pipeline", "pipeline_stages": 2}]),
        ("gpt2", 2, [{"parallel": "fsdp"}]),
    ],
    ids=["every-mode", "two-pipelines", "generic"],
)
def test_every_layout_gives_the_same_samples_before_and_after_a_step(often_stopping, name, ranks, layouts):
    expected = sample_train_and_sample(*often_stopping[name])
    before, without_adapter, after, _ = expected
    assert len({len(answer) for answers in before for answer in answers}) > 2
    assert before[:1] != without_adapter
    assert before[:2] != after
    for by_layout in run_ranks(ranks, in_each, often_stopping[name], layouts):
        assert by_layout == [expected] * len(layouts)


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "gpt2"])
def test_the_batch_and_the_caches_size_change_no_sample(often_stopping, name, monkeypatch):
    model = load(*often_stopping[name])
    expected = sampled(model)
    assert sampled(model, [[7] * 30, *PROMPTS[1:2]], n=2)[1] == expected[1][:2]
    assert sampled(model, PROMPTS[:2], seed=6) != expected[:2]
    monkeypatch.setattr(sizes, "MOST_PREFILL_TOKENS", 1)
    for rows in (2, 7):  # too few for a prompt's answers, and no multiple of them
        monkeypatch.setattr(sizes, "MOST_ROWS", rows)
        assert sampled(model) == expected


def test_steps_that_run_on_beyond_a_stop_token_change_no_sample(often_stopping, monkeypatch):
    """As with CUDA graphs, whose passes have padding rows too. Here each is run, and not replayed."""
    model = load(*often_stopping["qwen3.5"])
    expected = sampled(model)
    start = Decoding.__init__

    def start_with_graphs(self, *arguments):
        start(self, *arguments)
        self.uses_graphs = True

    monkeypatch.setattr(Decoding, "__init__", start_with_graphs)
    monkeypatch.setattr(Decoding, "_step_and_record", lambda self, count: self._step(count, self._cache.shape.longest))
    monkeypatch.setattr(sizes, "MOST_ROWS", 6)
    assert sampled(model) == expected


def test_sampling_leaves_training_as_it_was(base, adapter):
    def two_batches(between):
        model = load(base, adapter, lora=engine.Lora(dropout=0.3))
        torch.manual_seed(0)
        model.forward_backward(ROWS[:2])
        between(model)
        model.forward_backward(ROWS[2:])
        return model.adapters.gradient, torch.rand(1)

    assert all(map(torch.equal, two_batches(sampled), two_batches(lambda model: None)))


def differing_calls(base):
    model = load(base, None)
    rank = model.ranks.rank
    messages = []
    for prompts, seed in (([[5, rank]], 0), ([[5]], rank), ([[5, 1000 * rank]], 0)):
        with pytest.raises(engine.InputError) as refusal:
            model.generate(prompts, seed=seed)
        messages.append(str(refusal.value))
    return messages


def test_ranks_that_make_unlike_calls_all_raise(base):
    for prompts, seed, bad_id in run_ranks(2, differing_calls, base):
        assert prompts.startswith("Ranks 0 and 1 differ in the prompts.")
        assert seed.startswith("Ranks 0 and 1 differ in seed.")
        assert bad_id.startswith("prompts[0]: token id 1000 is beyond")
