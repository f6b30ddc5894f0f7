"""Shared prefixes on several ranks, against transformers + peft on each row alone."""

import engine
from tests.support.layouts import in_groups
from tests.support.ranks import run_ranks
from tests.support.sharing import BATCH, OWN_TOKENS, answers_to, assert_as_peft, run

ONE_PROMPT = tuple(answers_to(36, [20] * 4))


def run_each(cases):
    results = []
    for (base, adapter), batch, settings in cases:
        settings = dict(settings)
        group = settings.pop("group", 1)
        model = engine.load(base, init_adapter=adapter, dtype="fp32", **settings)
        results.append(run(in_groups(model, group), batch))
    return results


def tokens_by_case(ranks, cases):
    """For each case, each rank's micro-batches."""
    by_case = list(zip(*run_ranks(ranks, run_each, cases), strict=True))
    for (model, batch, _), results in zip(cases, by_case, strict=True):
        assert_as_peft(results, *model, batch)
    return [[result["tokens"] for result in results] for results in by_case]


def test_replicas_keep_runs_together_unless_one_would_idle(zoo):
    cases = [
        (zoo("llama"), BATCH, {"parallel": "ddp"}),
        (zoo("llama"), ONE_PROMPT, {"parallel": "ddp"}),
        (zoo("llama"), BATCH, {"parallel": "fsdp", "micro_batch_tokens": 64}),
        (zoo("gemma4"), BATCH, {"parallel": "fsdp", "micro_batch_tokens": 60, "group": 2}),
    ]
    together, cut, sharded, in_fetch_groups = tokens_by_case(2, cases)
    assert together == [[67], [52]]
    assert cut == [[76], [76]]
    assert [len(tokens) for tokens in sharded] == [2, 2]
    assert sum(map(sum, sharded)) == sum(map(sum, in_fetch_groups)) == OWN_TOKENS + 40


def test_one_prompts_answers_feed_a_pipeline(zoo):
    cases = [(zoo("gemma4"), batch, {"parallel": "pipeline"}) for batch in (ONE_PROMPT, BATCH)]
    one_prompt, mixed = tokens_by_case(3, cases)
    assert one_prompt == [[76, 76]] * 3
    assert sum(mixed[0]) <= OWN_TOKENS + 40


def test_ranks_that_share_rows_divide_the_own_tokens(zoo):
    settings = {"parallel": "ddp", "context_parallel": 2, "recompute": 1}
    for tokens in tokens_by_case(2, [(zoo(name), BATCH, settings) for name in ("qwen3.5", "gpt-oss", "gemma4")]):
        assert tokens == [[(OWN_TOKENS + 1) // 2], [OWN_TOKENS // 2]]
