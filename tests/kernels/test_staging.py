import pytest
import torch

from tests.support.kernels import every_version, kernels, poisoned, random


@every_version
@pytest.mark.parametrize(
    ("rank", "spans"),
    [
        (3, [(0, 50), (50, 61), (61, 72)]),
        (8, [(0, 50), (61, 72)]),
        (48, [(50, 61)]),
        (16, [(0, 44), (44, 66), (66, 69), (69, 72)]),
        (3, [(2, 9), (9, 30), (33, 34), (40, 51), (51, 60), (65, 72)]),
    ],
    ids=str,
)
def test_staged_b_times_staged_a_gives_each_adapters_own_update(kind, dtype, rank, spans):
    width = -(-len(spans) * rank // 16) * 16
    spans = [slice(*span) for span in spans]
    # Values that every type holds, so that no rounding is excused.
    a = random(len(spans) * rank, 40, scale=9).round()
    bs = [random(rows.stop - rows.start, rank, scale=9).round() for rows in spans]
    a_out = poisoned(width, 40, dtype)
    b_out = poisoned(72, width, dtype)
    expected = a.new_zeros(72, 40)
    for rows, its_a, its_b in zip(spans, a.split(rank), bs, strict=True):
        expected[rows] = its_b @ its_a
    kernels(kind).staging.stage(a, torch.cat(bs), spans, a_out, b_out, with_b=False)
    assert b_out.isnan().all()
    kernels(kind).staging.stage(a, torch.cat(bs), spans, a_out, b_out, with_b=True)
    assert torch.equal(b_out.float() @ a_out.float(), expected)
