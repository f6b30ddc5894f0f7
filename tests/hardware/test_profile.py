import pytest
import torch

import engine
from engine.hardware.cuda import build_problem
from engine.hardware.data_sheets import GPUS
from engine.hardware.profile import GIB, GpuProfile, choose_dtype, gpus_from
from engine.hardware.timing import measured_speed
from engine.kernels import select_kernels
from engine.kernels.lora.matmuls import TorchLora, TritonLora
from engine.kernels.norm import TritonNorm

GTX_1070, V100, RTX_3090 = map(GpuProfile.named, ["gtx1070", "v100-16gb", "rtx3090"])
CPU = GpuProfile.detect(torch.device("cpu"))


def test_precision_follows_the_weakest_gpu():
    assert choose_dtype("auto", [RTX_3090]) == torch.bfloat16
    assert choose_dtype("auto", [RTX_3090, V100, GTX_1070]) == torch.float16
    assert choose_dtype("auto", [CPU]) == torch.float32
    with pytest.raises(engine.InputError, match="v100-16gb has no bf16"):
        choose_dtype("bf16", [RTX_3090, V100])


def test_the_profile_picks_the_kernels():
    old = select_kernels("auto", V100, torch.float16)
    new = select_kernels("auto", RTX_3090, torch.float16)
    assert (type(old.lora), type(old.norm), type(new.lora)) == (TorchLora, TritonNorm, TritonLora)
    assert (V100.attention, RTX_3090.attention) == ("efficient", "flash")
    assert not select_kernels("auto", CPU, torch.float32).in_triton


def test_triton_is_refused_where_it_would_be_wrong_or_cannot_run():
    with pytest.raises(engine.InputError, match="kernels: "):
        select_kernels("triton", CPU, torch.bfloat16)


def test_lists_of_gpus():
    assert [gpu.name for gpu in gpus_from("V100-16GB, gtx1070x2,rtx3090")] == [
        "v100-16gb",
        *["gtx1070"] * 2,
        "rtx3090",
    ]
    assert [gpu.name for name in GPUS for gpu in gpus_from(f"{name},{name}x1")[1:]] == list(GPUS)


@pytest.mark.parametrize(
    ("text", "message"),
    [("gtx1071x2", "Did you mean 'gtx1070'"), ("t4x0", "1 to 1024"), ("t4x999999999", "1 to 1024"), ("t4,", "GPU ''")],
)
def test_bad_lists_of_gpus(text, message):
    with pytest.raises(engine.InputError, match=message):
        gpus_from(text)


@pytest.mark.gpu
def test_a_gpu_is_timed_once_and_its_data_sheet_offers_no_more_memory_than_cuda(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    device = torch.device("cuda", 0)
    gpu = GpuProfile.detect(device)
    assert gpu.speed.measured
    assert 1e12 < gpu.speed.flops < 1e16
    assert GpuProfile.detect(device).speed == gpu.speed != measured_speed(device, again=True)
    for name in {"h100", "h200", "t4"} & set(gpu.name.lower().split()):
        assert GPUS[name].gib == pytest.approx(torch.cuda.mem_get_info()[1] / GIB - 0.1, abs=0.1)


def test_a_torch_build_serves_a_gpu_with_its_generations_code_or_with_ptx():
    old = ["sm_50", "sm_60", "sm_70", "sm_86"]
    new = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    assert [build_problem("gpu", each, old) for each in [(6, 1), (7, 5), (8, 9)]] == [None] * 3
    assert [build_problem("gpu", each, new) for each in [(8, 6), (9, 0), (13, 0)]] == [None] * 3
    for capability, build in [((6, 1), new), ((7, 0), new), ((8, 0), old), ((12, 0), old)]:
        assert "launch/install.sh" in build_problem("gpu", capability, build)
