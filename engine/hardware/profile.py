"""The description of a GPU that every hardware choice reads. Another GPU's profile selects its code paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from engine.errors import InputError, suggest
from engine.hardware.data_sheets import CPU_SPEED, GPUS, Speed
from engine.hardware.host import available_memory
from engine.hardware.timing import measured_speed

AttentionBackend = Literal["cudnn", "flash", "efficient", "plain"]

KERNEL_NAMES = frozenset(
    {
        "lora",
        "rope",
        "loss",
        "norm",
        "glu",
        "glu_lora",
        "fp8",
        "quant",
        "attention_gate",
        "attention_sinks",
        "wide_attention",
        "window_attention",
        "repeats",
        "softcap",
        "staging",
        "convolution",
        "delta_rule",
        "gated_norm",
        "routing",
        "grouped_matmul",
        "outer_products",
        "expert_activation",
        "combine",
        "cached_attention",
        "recurrent_delta_rule",
        "sampling",
    }
)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

GIB = 1 << 30
# What a process holds on its GPU outside torch's allocator, for CUDA's context and the kernels that it loads.
_CONTEXT = GIB
# Estimates of what an NCCL communicator allocates, for planning before it is open. With NVSwitch it has more channels.
_COMMUNICATOR = int(0.15 * GIB)
_NVLINK_COMMUNICATOR = int(0.6 * GIB)
_WITH_NVSWITCH = {(8, 0), (9, 0), (10, 0), (10, 3)}
_MOST_GPUS = 1024
_FIRST_WITH_FP8 = (8, 9)
# Bytes that one thread block may use, from NVIDIA's table of compute capabilities.
_SHARED_MEMORY = {(7, 0): 96 << 10, (7, 5): 64 << 10, (8, 0): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}


@dataclass(frozen=True)
class GpuProfile:
    name: str
    memory: int  # bytes that this rank may allocate, beside the context
    capability: tuple[int, int] | None  # None on a CPU
    bf16: bool
    attention: AttentionBackend  # the best one; each micro-batch may need a more general one
    triton_kernels: frozenset[str]  # the others use their PyTorch reference
    speed: Speed
    nccl: int = 0  # bytes that a plan has set aside for NCCL, beside `memory`

    @classmethod
    def of_gpu(cls, name: str, memory: int, capability: tuple[int, int], speed: Speed) -> "GpuProfile":
        has_bf16 = capability >= (8, 0)  # older GPUs only emulate it
        attention: AttentionBackend = "efficient"
        if capability >= (9, 0):
            attention = "cudnn"
        elif capability >= (8, 0):
            attention = "flash"
        kernels = KERNEL_NAMES
        if capability < (8, 0):
            # tl.dot cannot use these GPUs' tensor cores, while cuBLAS and torch's attention can.
            kernels -= {"lora", "delta_rule", "wide_attention", "window_attention", "grouped_matmul", "outer_products"}
        if capability != (9, 0):
            kernels -= {"glu_lora"}  # it is faster only with large tiles, which are tuned for Hopper
        if capability < _FIRST_WITH_FP8:
            kernels -= {"fp8"}
        return cls(name, memory, capability, has_bf16, attention, kernels, speed)

    @classmethod
    def named(cls, name: str) -> "GpuProfile":
        gib, capability, speed = GPUS[name]
        return cls.of_gpu(name, int(gib * GIB) - _CONTEXT, capability, speed)

    @classmethod
    def detect(cls, device: torch.device, ranks_on_node: int = 1) -> "GpuProfile":
        if device.type == "cpu":
            return cls("cpu", available_memory() // ranks_on_node, None, False, "plain", frozenset(), CPU_SPEED)
        gpu = torch.cuda.get_device_properties(device)
        speed = measured_speed(device) or CPU_SPEED  # a GPU that is too full to be timed will be refused anyway
        return cls.of_gpu(gpu.name, free_memory(device), (gpu.major, gpu.minor), speed)

    def limited_to(self, gib: float) -> "GpuProfile":
        return replace(self, memory=min(self.memory, int(gib * GIB) - self.context))

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability is not None and self.capability >= (7, 0)

    @property
    def fp8(self) -> bool:
        return self.capability is not None and self.capability >= _FIRST_WITH_FP8

    @property
    def context(self) -> int:
        """The bytes that a rank uses on its GPU outside torch's allocator."""
        return _CONTEXT + self.nccl if self.capability else 0

    @property
    def communicator_bytes(self) -> int:
        if self.capability is None:
            return 0
        return _NVLINK_COMMUNICATOR if self.capability in _WITH_NVSWITCH else _COMMUNICATOR

    @property
    def shared_memory(self) -> int:
        if self.capability is None or self.capability < (7, 0):
            return 48 << 10
        return _SHARED_MEMORY.get(self.capability, 99 << 10)


def free_memory(device: torch.device) -> int:
    """What torch can still allocate on a GPU."""
    free, total = torch.cuda.mem_get_info(device)
    # About half of the context exists by now; the rest comes as libraries load.
    unclaimed = free + torch.cuda.memory_reserved(device) - _CONTEXT // 2
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(unclaimed, total - _CONTEXT, cap) - torch.cuda.memory_allocated(device)


def gpus_from(text: str) -> list[GpuProfile]:
    """A list such as `v100-16gb,gtx1070x2`."""
    gpus: list[GpuProfile] = []
    for entry in re.sub(r"\s", "", text.lower()).split(","):
        found = re.fullmatch(r"(.+)(?<![gr]t)x(\d{1,9})", entry)
        name = found[1] if found else entry
        count = int(found[2]) if found else 1
        if name not in GPUS:
            raise InputError(f"--gpus: unknown GPU {name!r}.{suggest(name, GPUS)} Choose from {', '.join(GPUS)}.")
        if not 0 < count <= _MOST_GPUS - len(gpus):
            raise InputError(f"--gpus: got {entry}. List 1 to {_MOST_GPUS} GPUs in all.")
        gpus += [GpuProfile.named(name)] * count
    return gpus


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def choose_dtype(setting: str, gpus: Sequence[GpuProfile]) -> torch.dtype:
    """One precision for all ranks: `auto` follows the weakest GPU."""
    without_bf16 = [gpu for gpu in gpus if gpu.capability and not gpu.bf16]
    if setting == "bf16" and without_bf16:
        raise InputError(f"dtype: {without_bf16[0].name} has no bf16. Use fp16 or auto.")
    if setting != "auto":
        return DTYPES[setting]
    if any(gpu.capability is None for gpu in gpus):
        return torch.float32
    return torch.float16 if without_bf16 else torch.bfloat16
