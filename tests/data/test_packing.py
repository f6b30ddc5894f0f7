from hypothesis import given
from hypothesis import strategies as st

import engine
from engine.data.packing import MOST_PADDING, plan_step, rows_of

ROWS = st.integers(1, 60).map(lambda length: engine.Example([1] * length))


@given(
    st.lists(ROWS | st.tuples(ROWS, ROWS), max_size=25),
    st.lists(st.sampled_from([1.0, 1.0, 0.1]), min_size=1, max_size=5),
    st.integers(1, 150),
    st.integers(0, 4),
    st.booleans(),
)
def test_a_plan_has_each_row_once_within_the_budget(batch, speeds, budget, at_least, equal):
    plan = plan_step(batch, speeds, budget, 100.0, at_least, equal)
    real = [micro for share in plan for micro in share if micro.groups]
    numbered = sorted(
        (pair for micro in real for pair in zip(micro.row_numbers, micro.rows, strict=True)), key=lambda p: p[0]
    )
    assert numbered == list(enumerate(row for group in batch for row in rows_of(group)))
    assert all(micro.rows == tuple(row for group in micro.groups for row in rows_of(group)) for micro in real)
    assert all(micro.tokens <= budget or len(micro.groups) == 1 for micro in real)
    assert all(micro.rows[0].target_count == 0 for share in plan for micro in share if not micro.groups)
    assert len(plan) == len(speeds)
    assert min(map(len, plan)) >= at_least
    assert not equal or len(set(map(len, plan))) == 1


def test_work_is_balanced_by_tokens_and_attention_not_by_rows():
    batch = [engine.Example([1] * length) for length in [1000] + [100] * 18]
    # With attention, the long row costs 2,000 and each short one 110.
    assert [[micro.tokens for micro in share] for share in plan_step(batch, [1, 1], 4096, 1000.0)] == [[1000], [1800]]


def test_a_faster_replica_gets_more_rows():
    shares = plan_step([engine.Example([1] * 10)] * 24, [0.1, 1.0, 0.1], 4096, 1000.0)
    assert [sum(len(micro.rows) for micro in share) for share in shares] == [2, 20, 2]


def test_batches_keep_file_order_or_shuffle_anew_each_epoch():
    assert list(engine.batches(range(5), 2, shuffle=False, epochs=2)) == [[0, 1], [2, 3], [4]] * 2
    first, second = engine.batches(range(20), 20, seed=1, epochs=2)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert [first] == list(engine.batches(range(20), 20, seed=1)) != list(engine.batches(range(20), 20, seed=2))


@given(st.lists(st.integers(1, 700), min_size=1, max_size=40), st.integers(1, 3), st.integers(1, 4000))
def test_padded_micro_batches_keep_to_the_budget_with_their_padding(lengths, replicas, budget):
    rows = [engine.Example([1] * length) for length in lengths]
    plan = plan_step(rows, [1.0] * replicas, budget, 1e4, equal_counts=True, padded=True)
    assert len({len(share) for share in plan}) == 1
    real = [micro_batch for share in plan for micro_batch in share if micro_batch.groups]
    assert sorted(number for micro_batch in real for number in micro_batch.row_numbers) == list(range(len(rows)))
    for micro_batch in real:
        padded = len(micro_batch.rows) * max(map(len, micro_batch.rows))
        assert padded <= min(budget, micro_batch.tokens + MOST_PADDING) or len(micro_batch.rows) == 1
