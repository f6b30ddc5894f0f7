"""What NCCL's errors mean, and what to do about each. This file does not import torch."""

import os
import re

from engine.errors import first_line

DIRECT_COPIES_REMEDY = (
    "Set NCCL_P2P_DISABLE=1, as launch/mixed.sh does, so that copies go through the host. "
    "To fix the link itself, turn off IOMMU and ACS in the BIOS, or reseat the GPUs and their risers."
)
_NETWORK_REMEDY = (
    "Set NCCL_SOCKET_IFNAME on each node to an interface that leads to the others, and check the firewall. "
    "If InfiniBand is there but not set up, set NCCL_IB_DISABLE=1."
)
_HIDDEN_GPUS_REMEDY = (
    "SLURM may be hiding each rank's GPU from the others, as it does under --gpus-per-task. "
    "Ask for the GPUs with --gpus-per-node, or use launch/slurm.sbatch."
)
_UNKNOWN_REMEDY = "Run again with NCCL_DEBUG=INFO, which makes NCCL say more."
# By a regular expression for NCCL's message. The first that matches applies.
_REMEDIES = {
    "Duplicate GPU": "Two ranks are on one GPU. Start at most one rank for each GPU, and check CUDA_VISIBLE_DEVICES.",
    "/dev/shm|shared memory": "/dev/shm is too small for NCCL; Docker gives it only 64 MB. "
    "Start the container with --shm-size=8g or --ipc=host.",
    "out of memory|Failed to CUDA (host )?c?alloc": "NCCL found no room for its buffers. Check what else uses the GPU.",
    "driver version is insufficient": "The NVIDIA driver is too old for this torch. Run launch/install.sh.",
    "invalid device ordinal|GetHandleByPciBusId": _HIDDEN_GPUS_REMEDY,
    "peer access|P2P": DIRECT_COPIES_REMEDY,
    r"socket|connect|ibv_|NET/": _NETWORK_REMEDY,
}


def is_nccl_error(error: BaseException) -> bool:
    return "Last error:" in str(error)


def explain(error: BaseException) -> str:
    """The cause and its remedy. torch's first line only says where NCCL was called."""
    cause = " ".join(str(error).partition("Last error:")[2].split())[:300].rstrip(".") or first_line(error)
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, cause, re.IGNORECASE):
            return f"{cause}. {remedy}"
    remedy = _HIDDEN_GPUS_REMEDY if "SLURM_GPUS_PER_TASK" in os.environ else _UNKNOWN_REMEDY
    return f"{cause}. {remedy}"


def silence_remedy(has_several_nodes: bool) -> str:
    return f"{_NETWORK_REMEDY} Within a node: {DIRECT_COPIES_REMEDY}" if has_several_nodes else DIRECT_COPIES_REMEDY
