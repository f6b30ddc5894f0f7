"""Each shipped config, on as many ranks as it is named for and with those GPUs' profiles, at a tiny size."""

import math

import pytest

from engine.config.read import read_config
from engine.hardware.profile import gpus_from
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.other_gpu import train_as
from tests.support.ranks import ROOT, run_ranks

ROWS = tiny.make_rows([1, 3, 9, 27, 4, 6, 2])


def train(name, gpus, flags):
    config = read_config(ROOT / f"configs/{name}.yaml", flags)
    own_gpu = gpus_from(gpus)[join().rank]
    return [line["loss"] for line in train_as(own_gpu, config)]


@pytest.mark.parametrize(
    ("name", "gpus", "keys"),
    [
        ("five-1070", "gtx1070x5", {"parallel": "pipeline"}),
        ("v100-and-1070s", "v100-16gb,gtx1070x2", {}),
        ("long-rows", "a6000", {"recompute": "offload", "host_memory": 2}),
        ("one-3090", "rtx3090", {}),
    ],
)
def test_it_starts_at_the_references_loss_and_learns(tmp_path, name, gpus, keys):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=5)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    keys = keys | {"model": base, "init_adapter": adapter, "data": data, "output_dir": tmp_path / "run", "max_steps": 3}
    flags = [f"--{key}={value}" for key, value in (keys | {"kernels": "torch", "lora_dropout": 0}).items()]
    losses = run_ranks(len(gpus_from(gpus)), train, name, gpus, flags)[0]
    quantize = "nf4" if name == "long-rows" else "none"
    expected = reference.loss(reference.load(base, adapter, quantize), ROWS).item()
    assert losses[0] == pytest.approx(expected, rel=5e-3)
    assert losses[0] > losses[1] > losses[2]


def test_dpo_starts_at_ln_2_and_learns(base, adapter, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "say", "chosen": " one two", "rejected": " a word"}])
    keys = {"model": base, "init_adapter": adapter, "data": data, "output_dir": tmp_path / "run", "max_steps": 2}
    flags = [f"--{key}={value}" for key, value in (keys | {"kernels": "torch", "learning_rate": 1e-3}).items()]
    losses = train("dpo", "rtx3060", flags)
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[1] < losses[0]
