"""On the PYTHONPATH, it makes one GPU pass for two T4s in every process of a run."""

import os

from engine.cli import spawn
from engine.hardware.profile import GpuProfile

os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
spawn.rank_count = lambda nproc: nproc
GpuProfile.detect = lambda *_: GpuProfile.named("t4")
