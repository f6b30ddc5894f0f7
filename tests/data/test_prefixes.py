import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.data.packing import Sharing, plan_step, rows_of, subdivided
from engine.data.prefixes import SHORTEST_PREFIX, common_prefix, common_prefixes
from engine.kernels.attention.prefixes import token_sources
from tests.support.sharing import answers_to


@st.composite
def rows(draw):
    """Of few tokens, so that they have beginnings of all lengths in common."""
    ids = [draw(st.sampled_from([1, 1, 1, 2]))] * draw(st.integers(SHORTEST_PREFIX - 2, 45))
    ids += draw(st.lists(st.integers(1, 2), max_size=12))
    untrained = len(ids) - draw(st.integers(0, 14))
    return engine.Example(ids, [-100] * untrained + ids[untrained:])


def common_of(batch):
    return common_prefixes([row for group in batch for row in rows_of(group)])


def numbers_in(share):
    return sorted(number for micro in share if micro.groups for number in micro.row_numbers)


def assert_has_its_rows(micro):
    """Each whole row comes back from the own tokens, and no more than one target lies among those that it shares."""
    shared = micro.shared or [0] * len(micro.rows)
    own = np.concatenate([row.input_ids[count:] for row, count in zip(micro.rows, shared, strict=True)])
    whole = own[token_sources([len(row) for row in micro.rows], shared)]
    assert whole.tolist() == [token for row in micro.rows for token in row.input_ids]
    assert len(own) == micro.tokens
    for row, count in zip(micro.rows, shared, strict=True):
        assert count < len(row)
        assert (row.labels[1:count] == -100).all()


@given(
    st.lists(rows() | st.tuples(rows(), rows()), max_size=12),
    st.lists(st.sampled_from([1.0, 1.0, 0.1]), min_size=1, max_size=3),
    st.integers(1, 200),
    st.integers(1, 3),
    st.sampled_from([(1, False), (1, True), (3, False)]),
)
def test_a_plan_has_each_row_once_within_the_budget(batch, speeds, budget, group, mode):
    stages, equal = mode
    sharing = Sharing(common_of(batch), member_budget=budget)
    at_least = 2 * stages - 2
    plan = plan_step(batch, speeds, group * budget, 100.0, at_least, equal, sharing=sharing, stages=stages)
    all_rows = [row for each in batch for row in rows_of(each)]
    assert sorted(number for share in plan for number in numbers_in(share)) == list(range(len(all_rows)))
    assert stages == 1 or min(map(len, plan)) >= stages
    assert not equal or len(set(map(len, plan))) == 1
    for micro in (micro for share in plan for micro in share if micro.groups):
        assert micro.tokens <= group * budget or len(micro.groups) == 1
        divided = subdivided(micro, budget)
        assert divided.tokens == sum(member.tokens for member in divided.members_or_self)
        for member in divided.members_or_self:
            assert member.rows == tuple(all_rows[number] for number in member.row_numbers)
            assert member.tokens <= budget or len(member.groups) == 1
            assert_has_its_rows(member)

    # A rank that has run out of memory packs its rows again, alone.
    alone = plan_step(batch, speeds, 50, 100.0, sharing=sharing._replace(is_on=False))
    assert list(map(numbers_in, alone)) == list(map(numbers_in, plan))
    assert not any(micro.shared for share in alone for micro in share)


@pytest.mark.parametrize(
    ("ids", "untrained", "common"),
    [([1] * 50, 40, 40), ([1] * 35 + [2] * 15, 40, 35), ([1] * 50, 31, 0), ([1] * 40, 40, 39), ([1] * 70, 70, 45)],
)
def test_a_prefix_ends_at_a_difference_at_a_target_or_with_a_row(ids, untrained, common):
    row = engine.Example(ids, [-100] * untrained + ids[untrained:])
    assert common_prefix(engine.Example([1] * 45), row) == common


def prompts_with_answers(prompts, prompt, answer, system=0):
    own = [[number + 2] * (prompt - system) for number in range(prompts)]
    return [row for each in own for row in answers_to([1] * system + each, [answer] * 8)]


@pytest.mark.parametrize(
    ("batch", "replicas", "budget", "stages", "tokens"),
    [
        pytest.param((3, 2048, 256), 1, 8192, 1, [[8192, 4096]], id="whole-prompts"),
        pytest.param((1, 2048, 256), 1, 3500, 1, [[3072, 3072]], id="even-pieces"),
        pytest.param((3, 2048, 256, 100), 1, 6000, 1, [[4096] * 3], id="between-prompts-with-one-system-prompt"),
        pytest.param((2, 2048, 256), 2, 8192, 1, [[4096]] * 2, id="a-prompt-for-each-replica"),
        pytest.param((1, 2048, 256), 4, 8192, 1, [[2560]] * 4, id="one-prompt-for-all-replicas"),
        pytest.param((1, 2048, 256), 1, 8192, 5, [[3072, 3072, 1, 1, 1]], id="a-pipeline-with-a-long-prompt"),
        pytest.param((1, 256, 1024), 1, 8192, 5, [[1280] * 8], id="a-pipeline-with-long-answers"),
    ],
)
def test_runs_are_cut_only_where_that_is_needed_or_faster(batch, replicas, budget, stages, tokens):
    batch = prompts_with_answers(*batch)
    at_least = 8 if stages > 1 else 0
    plan = plan_step(
        batch, [1] * replicas, budget, math.inf, at_least, sharing=Sharing(common_of(batch)), stages=stages
    )
    assert [[micro.tokens for micro in share] for share in plan] == tokens
