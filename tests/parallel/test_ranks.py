"""Ranks that see different files, or of which one fails, all raise and say why."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import engine
from engine.parallel.ranks import join
from tests.support import tiny
from tests.support.ranks import run_ranks


def load():
    engine.load("base")


def train():
    engine.train({"model": "base", "data": "rows.jsonl"})


def refusal_on_nodes(folders, call):
    """Each rank is a node, with its own files at the same paths."""
    os.chdir(folders[join().rank])
    with pytest.raises(engine.InputError) as refusal:
        call()
    return str(refusal.value)


def other_rows(node):
    tiny.write_jsonl(node / "rows.jsonl", tiny.make_rows(seed=1))


def fewer_rows(node):
    tiny.write_jsonl(node / "rows.jsonl", tiny.make_rows()[:1])


def one_other_weight(node):
    weights = load_file(node / "base/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][100, 30] += 0.01
    save_file(weights, node / "base/model.safetensors")


def other_config(node):
    tiny.write_model(node / "base", num_hidden_layers=2, rms_norm_eps=0.1)


def no_config(node):
    (node / "base/config.json").unlink()


def no_weights(node):
    (node / "base/model.safetensors").unlink()


@pytest.mark.parametrize(
    ("change", "rank", "call", "message"),
    [
        (other_rows, 1, train, "Ranks 0 and 1 differ in the training rows' tokens"),
        (fewer_rows, 1, train, "Ranks 0 and 1 differ in the training rows' tokens"),
        (one_other_weight, 1, train, "Ranks 0 and 1 differ in the model's weights"),
        (other_config, 1, load, "Ranks 0 and 1 differ in the model's config.json"),
        (no_config, 0, load, "has no config.json"),
        (no_weights, 1, load, "has no model.safetensors"),
    ],
)
def test_nodes_with_different_files(short_base, tmp_path, change, rank, call, message):
    nodes = [tmp_path / "first", tmp_path / "second"]
    for node in nodes:
        shutil.copytree(short_base, node / "base")
        tiny.write_jsonl(node / "rows.jsonl", tiny.make_rows())
    change(nodes[rank])
    node_size = 2 if change is no_config else 1
    for refusal in run_ranks(2, refusal_on_nodes, nodes, call, node_size=node_size, timeout=60):
        assert message in refusal
