"""The sampler in 16 bits, on the compiled kernels, and from CUDA graphs."""

import gc

import pytest
import torch

import engine
from engine.hardware.profile import GpuProfile
from engine.planner import sampling as sizes
from engine.sampling.decoding import Decoding
from tests.support import tiny
from tests.support.other_gpu import load_as
from tests.support.reference import DEVICE
from tests.support.sampling import as_row, errors_against_logprobs, load, make_prompts, peft_logprobs

pytestmark = pytest.mark.gpu

PROMPTS = make_prompts([3, 40, 17, 9])
OPTIONS = {"max_new_tokens": 20, "temperature": 1.0, "n": 2}


@pytest.fixture
def replays(monkeypatch):
    """A list that gets an entry for each replay of a CUDA graph."""
    seen = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


def as_lists(results):
    return [(answer.token_ids, answer.logprobs.tolist()) for answers in results for answer in answers]


@pytest.mark.parametrize(
    ("name", "dtype", "quantize", "like"),
    [
        ("qwen3", "bf16", "none", None),
        ("qwen3", "bf16", "nf4", None),
        ("qwen3", "fp16", "none", "gtx1070"),
        ("qwen3.5", "bf16", "none", None),
        ("qwen3.5", "fp16", "nf4", "t4"),
        ("gemma4", "bf16", "none", None),
        ("gpt-oss", "bf16", "none", None),
    ],
    ids=str,
)
def test_replays_give_what_the_steps_do_and_are_as_accurate_as_training(
    zoo, name, dtype, quantize, like, replays, monkeypatch
):
    gpu = GpuProfile.named(like) if like else GpuProfile.detect(DEVICE)
    if dtype == "bf16" and not gpu.bf16:
        pytest.skip("this GPU lacks bf16")
    # The other tests check the kernels, and the self-test would compile them again at other sizes.
    monkeypatch.setattr("engine.training.setup.kernel_checks.failed_kernels", lambda *_: {})
    monkeypatch.setattr(sizes, "MOST_ROWS", 6)  # so that rows are used again, and some are padding
    base, adapter = zoo(name)
    model = load_as(gpu, base, init_adapter=adapter, dtype=dtype, quantize=quantize, max_length=64)
    results = model.generate(PROMPTS, **OPTIONS)
    assert len(replays) >= 18
    monkeypatch.setattr(Decoding, "_step_and_record", lambda self, count: self._step(count, self._cache.shape.longest))
    assert as_lists(model.generate(PROMPTS, **OPTIONS)) == as_lists(results)

    pairs = [(prompt, answer) for prompt, answers in zip(PROMPTS, results, strict=True) for answer in answers]
    exact = []
    for prompt, answer in pairs:
        arguments = (base, adapter, quantize, None, model.dtype)
        everything = peft_logprobs(arguments, tuple(prompt), tuple(answer.token_ids))
        exact.append(everything.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0])
    scored = model.logprobs([as_row(prompt, answer.token_ids) for prompt, answer in pairs])
    sampled = [answer.logprobs for _, answer in pairs]
    # Medians, since a router's near tie changes a few tokens by a lot.
    sampler_error, training_error = ((torch.cat(each) - torch.cat(exact)).abs().median() for each in (sampled, scored))
    assert sampler_error <= 2 * training_error


def test_sampling_between_steps_reads_the_live_adapter_and_keeps_no_memory(zoo, replays, monkeypatch):
    monkeypatch.setattr("engine.training.setup.kernel_checks.failed_kernels", lambda *_: {})
    model = load(*zoo("qwen3"), dtype="auto")
    optimizer = engine.Optimizer(model, 0.05)
    rows = tiny.make_rows()
    first = model.generate(PROMPTS, **OPTIONS)
    for _ in range(3):  # these record training's own graphs
        model.forward_backward(rows)
        optimizer.step()
    gc.collect()
    allocated = torch.cuda.memory_allocated()
    replays.clear()
    later = model.generate(PROMPTS, **OPTIONS)
    assert replays
    assert torch.cuda.memory_allocated() == allocated
    assert (
        errors_against_logprobs(model, PROMPTS, later).mean()
        < 0.1 * errors_against_logprobs(model, PROMPTS, first).mean()
    )
    assert model.forward_backward(rows).isfinite()

    # Further calls record into the same pool, and leave what training has cached.
    reserved = torch.cuda.memory_reserved()
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: pytest.fail("the allocator's cache was emptied"))
    for _ in range(3):
        assert as_lists(model.generate(PROMPTS, **OPTIONS)) == as_lists(later)
    assert torch.cuda.memory_reserved() <= reserved + (4 << 20)
