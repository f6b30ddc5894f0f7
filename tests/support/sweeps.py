"""A small sweep, and its comparison with the same runs alone."""

import pytest

import engine
from engine.config.sweep import combinations
from engine.training.loop.train import as_config
from tests.support import reference, tiny
from tests.support.runs import ROWS, SETTINGS, adapter_of, metrics_of

GRID = {"learning_rate": [0.3, 0.1], "lora_r": [2, 40]}  # which need different numbers of spare columns


def sweep_config(base, folder, **keys):
    """SGD, because Adam would hide a gradient of the wrong scale. It has dropout, clipping and a trained row."""
    shared = {key: value for key, value in SETTINGS.items() if key not in (*GRID, "epochs")}
    shared |= {"optimizer": "sgd", "max_steps": 4, "warmup_steps": 0}
    data = tiny.write_jsonl(folder / "rows.jsonl", ROWS)
    config = shared | {"model": base, "data": data, "output_dir": folder / "sweep", "sweep": GRID} | keys
    return {key: value for key, value in config.items() if key not in config["sweep"]}


def train_alone(config, folder):
    """Each of the sweep's runs in turn, into `folder`."""
    for run in combinations(as_config(config | {"output_dir": folder})).values():
        engine.train(run)
    return folder


def assert_same_runs(sweep, alone, count=4):
    names = sorted(path.name for path in alone.iterdir())
    assert len(names) == count
    for name in names:
        reference.assert_same(adapter_of(sweep / name), adapter_of(alone / name))
        expected = metrics_of(alone / name)
        assert metrics_of(sweep / name) == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in expected]
