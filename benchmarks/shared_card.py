"""One rank of `lorafleet train`, on a card that the ranks share, as if each had a smaller and older one.

LAUNCHER -m benchmarks.shared_card GIB CAPABILITY CONFIG [--key value ...]
"""

import os
import sys
from pathlib import Path

import torch

import engine
from engine.cli.rank import run_as_rank
from engine.config.read import read_config
from engine.hardware.profile import CardProfile


def connect_by_loopback():
    """NCCL lets ranks share a card if it takes them for different hosts. All their traffic then crosses `lo`."""
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def main(gib, capability, config, *flags):
    memory, (major, minor) = int(float(gib) * 2**30), map(int, capability.split("."))
    device = torch.cuda.current_device()
    torch.cuda.set_per_process_memory_fraction(memory / torch.cuda.get_device_properties(device).total_memory, device)
    card = CardProfile.of_card(f"as sm_{major}{minor} with {gib} GiB", memory, (major, minor))
    for line in engine.train(read_config(Path(config), flags), card=card):
        if os.environ["RANK"] == "0":
            print("step {step}: loss {loss:.4f}, gradient norm {grad_norm:.3f}".format(**line))
    allocated, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    print(f"rank {os.environ['RANK']}: peak {allocated:.2f} GiB allocated, {reserved:.2f} GiB reserved")


if __name__ == "__main__":
    connect_by_loopback()
    run_as_rank(lambda: main(*sys.argv[1:]))
