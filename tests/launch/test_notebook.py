"""`engine.train` starts its own ranks, also from a notebook."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import datasets
import pytest
import torch

import engine
from tests.support import reference, tiny
from tests.support.ranks import ROOT
from tests.support.runs import checkpoints_in

NOTEBOOK = ROOT / "examples/kaggle.ipynb"


@pytest.fixture
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def test_the_notebook_in_a_jupyter_kernel(short_base, tmp_path, monkeypatch, on_path):
    nbclient = pytest.importorskip("nbclient")
    import nbformat

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += f"\nMODEL = {str(short_base)!r}\nEPOCHS = 1"
    client = nbclient.NotebookClient(
        notebook, skip_cells_with_tag="install", resources={"metadata": {"path": tmp_path}}
    )
    client.execute()
    training, generating = (str(cell.outputs) for cell in notebook.cells[-3::2])
    assert "Ranks 0-1: " in training
    assert "eval_loss" in training, "the metrics that the call has returned"
    assert checkpoints_in(tmp_path / "outputs/sums") == [7]
    assert generating != "[]"
    assert "lorafleet:" not in generating


@pytest.mark.gpu
def test_its_code_on_two_t4s_after_cuda_has_been_used(short_base, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests/support/two_t4s"), *sys.path]))
    monkeypatch.chdir(tmp_path)
    torch.ones(1, device="cuda")
    names = {}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code" and cell["source"][0][0] not in "%!":
            exec("".join(cell["source"]), names)
            names["MODEL"] = short_base
    printed = capsys.readouterr().err
    assert "fp16" in printed
    assert printed.count(" t4 ") == 2
    assert names["metrics"][-1]["loss"] < 0.9 * names["metrics"][0]["loss"]


@pytest.fixture
def config(short_base, short_adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    rows = [{"input_ids": row.input_ids, "labels": row.labels} for row in tiny.make_rows()]
    return {"model": short_base, "init_adapter": short_adapter, "data": rows, "output_dir": tmp_path / "run"}


def test_an_interrupt_saves_and_the_same_call_goes_on(config, short_base, short_adapter):
    metrics = config["output_dir"] / "metrics.jsonl"

    def interrupt():
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit) as stopped:
        engine.train(config | {"max_steps": 10_000}, nproc=2)
    (step,) = checkpoints_in(config["output_dir"])
    assert stopped.value.code == 75
    history = engine.train(config | {"max_steps": step + 1, "nproc": 2})
    expected = reference.loss(reference.load(short_base, short_adapter), tiny.make_rows()).item()
    assert (len(history), history[0]["loss"]) == (step + 1, pytest.approx(expected, rel=1e-5))


def test_bad_input_is_raised_in_the_caller_whatever_its_folder_and_path(config, tmp_path, monkeypatch):
    for name in ("engine.py", "signal.py"):
        (tmp_path / name).write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", tmp_path, *sys.path])
    rows = datasets.Dataset.from_dict({"text": ["a"]}).with_transform(lambda batch: {"title": batch["text"]})
    with pytest.raises(engine.InputError, match=r"^<data in memory>, row 1: cannot tell what to train on"):
        engine.train(config | {"data": rows, "nproc": 2})
    with pytest.raises(engine.InputError, match="nproc: got 0"):
        engine.train(config, nproc=0)
