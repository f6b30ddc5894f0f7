import json
import logging

import pytest

from engine.cli.main import main
from tests.support import tiny
from tests.support.jobs import config_only
from tests.support.ranks import ROOT, run_command


@pytest.fixture
def plan(capsys, monkeypatch):
    """The command in this process. Returns its status and all that it printed."""
    logger = logging.getLogger("engine")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def plan(*words):
        try:
            main(["plan", *map(str, words)])
        except SystemExit as end:
            return end.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return plan


def test_json_for_gpus_that_are_elsewhere_from_config_json_alone():
    model = config_only("llama-7b")
    assert [file.name for file in model.iterdir()] == ["config.json"]
    done = run_command("plan", "--model", model, "--gpus", "v100-16gb,gtx1070x2", "--max_length", 512, "--json")
    found = json.loads(done.stdout)
    assert (found["parallel"], found["dtype"]) == ("pipeline", "fp16")
    assert [rank["gpu"] for rank in found["ranks"]] == ["v100-16gb", "gtx1070", "gtx1070"]
    assert [layer for rank in found["ranks"] for layer in range(*rank["layers"])] == list(range(32))
    assert all(1 < rank["peak_gib"] <= size for rank, size in zip(found["ranks"], (16, 8, 8), strict=True))


@pytest.mark.parametrize(
    ("config", "shape", "gpus"),
    [
        ("five-1070", "llama-7b", "gtx1070x5"),
        ("long-rows", "mistral-7b", "a6000"),
        ("one-24gb", "llama-3-8b", "rtx3090"),
        ("one-3090", "llama-3-8b", "rtx3090"),
        ("two-v100", "mistral-7b", "v100-16gbx2"),
        ("v100-and-1070s", "llama-7b", "v100-16gb,gtx1070x2"),
    ],
)
def test_each_config_fits_the_gpus_that_it_is_named_for(plan, config, shape, gpus):
    status, shown = plan(ROOT / f"configs/{config}.yaml", "--model", config_only(shape), "--gpus", gpus)
    assert status == 0, shown
    assert "an estimate from data sheets" in shown
    assert ("reserved for NCCL" in shown) == ("x" in gpus.replace("tx", ""))


def test_added_tokens_count_without_a_tokenizer(plan):
    def peak(count):
        tokens = [f"<{number}>" for number in range(count)]
        words = ["--model", config_only("llama-3.2-1b"), "--gpus=v100-32gb", "--json", "--add_tokens", *tokens]
        return json.loads(plan(*words)[1])["ranks"][0]["peak_gib"]

    # A value has 16 bits in the embedding and in the trained rows, and fp32 for itself, its gradient and two moments.
    assert 20 <= (peak(10002) - peak(2)) * 2**30 / (10000 * 2048) <= 23


def test_with_data_the_real_rows_count(plan, base, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    words = ["--model", base, "--max_length", 10**7, "--gpus", "t4"]
    assert [plan(*words)[0], plan(*words, "--data", data)[0]] == [2, 0]


def test_without_gpus_it_plans_for_this_machine(plan, base):
    status, shown = plan("--model", base, "--nproc", 1)
    assert (status, shown.split(",")[0]) == (0, "ddp")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["--gpus", "rtx3060", "--host_memory", "0"],
            "GiB short. In the layout that needs the least memory (ddp), rank 0",
        ),
        (["--gpus", "3090"], "unknown GPU '3090'. Did you mean 'rtx3090'?"),
        (["--gpus"], "unknown GPU ''"),
        (["--gpus", "h100", "--nproc", "2"], "both given"),
        (["--gpus", "h100x3", "--gpu_memory", "20,30"], "got 2 values for 3 ranks"),
        (["--gpus", "h100,t4", "--dtype", "bf16"], "t4 has no bf16"),
        (["--gpus", "h100x3", "--pipeline_stages", "2"], "Set pipeline_stages to 1 or 3"),
    ],
)
def test_refusals(plan, words, message):
    status, shown = plan("--model", config_only("llama-3-8b"), *words)
    assert (status, shown.count("\n")) == (2, 1)
    assert message in shown


def test_a_sweep(plan):
    words = ["--model", config_only("llama-7b"), "--gpus", "h100", "--max_length", 256, "--sweep", "lora_r=8,32"]
    status, printed = plan(*words, "--sweep", "optimizer=sgd,adamw")
    assert status == 0
    assert "Sweep: all 4 runs train at once." in printed
    assert "Trainable parameters: 79,953,920." in printed
    assert json.loads(plan(*words, "--json")[1])["runs_at_once"] == 2
