"""What we read from the variables of SLURM and accelerate."""

import json

import pytest

from engine.config.schema import ModelSettings
from engine.parallel.launch.accelerate import follow_accelerate
from engine.parallel.launch.launchers import Launch, find_launch

SRUN = {
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "MASTER_ADDR": "127.0.0.1",
}
FSDP = {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_MIXED_PRECISION": "fp16"}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_MIXED_PRECISION": "no"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr("os.environ", variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),
        (SRUN, Launch(3, 4, 1, "127.0.0.1", 20112)),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}, None),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, Launch(5, 8, 2, "127.0.0.1", 0)),
    ],
    ids=["batch-script", "srun", "interactive-shell", "torchrun-under-srun"],
)
def test_slurm(environment, variables, expected):
    environment(variables)
    assert find_launch() == expected


@pytest.mark.parametrize(
    ("variables", "keys", "expected", "warning"),
    [
        (FSDP, {}, ("fsdp", "fp16"), None),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "NO_SHARD"}, {}, ("ddp", "fp16"), None),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, {}, ("fsdp", "fp16"), "fsdp_offload_params"),
        (FSDP, {"parallel": "pipeline", "dtype": "fp32"}, ("pipeline", "fp32"), "parallel: pipeline wins"),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"}, {}, ("zero1", "auto"), None),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, ("auto", "auto"), "mixed_precision: fp8"),
    ],
)
def test_accelerate(environment, caplog, variables, keys, expected, warning):
    environment(variables)
    settings = follow_accelerate(ModelSettings(model="m", **keys))
    assert (settings.parallel, settings.dtype) == expected
    if warning:
        assert warning in caplog.text
    else:
        assert not caplog.text


def test_a_deepspeed_file(environment, caplog, tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    config = {
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto"},
        "zero_optimization": zero,
        "train_batch_size": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    environment(DEEPSPEED | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "ds.json")})
    settings = follow_accelerate(ModelSettings(model="m"))
    assert (settings.parallel, settings.dtype) == ("zero3", "bf16")
    assert ["offload_optimizer: cpu" in message for message in caplog.messages] == [True]
