"""Which micro-batches run once as usual before a CUDA graph is recorded for them. This needs no GPU."""

import pytest

import engine
from engine.model.fused.graphs import Graphs


@pytest.mark.parametrize(("kernels_vary", "expected"), [(False, [256]), (True, [256, 128])])
def test_a_new_size_runs_first_if_it_may_take_other_kernels(base, kernels_vary, expected, monkeypatch):
    """Here every recording fails, so any other pass runs without padding."""
    monkeypatch.setattr(Graphs, "_pool_for", lambda *_: None)
    monkeypatch.setattr(Graphs, "_record", lambda *_: False)
    model = engine.load(base, dtype="fp32", kernels="torch")
    tokens = []

    def layers(hidden, batch):
        tokens.append(len(hidden))
        return hidden

    model.decoder.graphs = Graphs(layers, 256, kernels_vary=kernels_vary)
    for length in (200, 100, 90):
        model.forward_backward([engine.Example([5] * length)])
    assert [count for count in tokens if count % 128 == 0] == expected
