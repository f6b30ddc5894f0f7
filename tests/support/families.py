"""Gradients of the fused layers against those of transformers + peft. A model is a pair of a base and an adapter."""

import functools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import engine
from engine.layers.layer import Layer
from tests.support import reference, tiny
from tests.support.layouts import merged
from tests.support.reference import assert_same, engine_gradients

ROWS = tiny.make_rows([3, 19, 9, 27])


def gradients(models, rows=ROWS, **settings):
    results = []
    for base, adapter in models:
        model = engine.load(base, init_adapter=adapter, **{"dtype": "fp32"} | settings)
        assert all(isinstance(layer, Layer) for layer in model.decoder.layers)
        results.append((model.forward_backward(rows).item(), engine_gradients(model)))
    return results


@functools.cache
def peft_gradients(model, rows):
    return reference.gradients(reference.load(*model), rows)


def assert_as_peft(models, by_rank, rows=ROWS):
    for model, results in zip(models, zip(*by_rank, strict=True), strict=True):
        loss, expected = peft_gradients(model, tuple(rows))
        assert [result[0] for result in results] == pytest.approx([loss] * len(results), rel=1e-5)
        assert_same(merged(result[1] for result in results), expected)


def edited(base, folder, factors=(), **fields):
    shutil.copytree(base, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    weights = load_file(folder / "model.safetensors")
    for part, factor in factors:
        weights |= {key: values * factor for key, values in weights.items() if part in key}
    save_file(weights, folder / "model.safetensors")
    return folder
