from engine.model.spec import ModelSpec
from engine.planner.budget import Room

LLAMA_3_8B = ModelSpec(32, 4096, 14336, 32, 8, 128, 128256, 1e-5, False, None, False, False)


def room(gib):
    return Room(LLAMA_3_8B, layers=32, in_flight=1, link_buffers=0, itemsize=2, free=gib << 30)


def test_spare_memory_buys_larger_micro_batches_and_less_recompute():
    budgets = [room(gib).token_budget(2048, "auto", sharded=False) for gib in (60, 16, 4)]
    assert budgets == [8192, 3072, 2048]
    assert room(16).policies(3072, "auto") == ["keep"] * 32
    assert 16 < room(4).policies(2048, "auto").count("recompute") < 32


def test_sharded_weights_prefer_recompute_to_more_gathers():
    assert room(16).token_budget(2048, "auto", sharded=True) == 8192


def test_explicit_settings_win():
    assert room(60).policies(512, 2) == ["recompute"] * 2 + ["keep"] * 30
    assert set(room(1).policies(8192, "none")) == {"keep"}
    assert set(room(60).policies(512, "offload")) == {"offload"}
