"""One rank of `lorafleet train`, on a GPU that the ranks share, as if each had a smaller or older one.

LAUNCHER -m benchmarks.shared_gpu GPUS [CONFIG] [--key value ...]

GPUS is a list as for `lorafleet plan --gpus`. Each rank takes its GPU's code paths, and is capped to its memory less
1 GiB. At the end, rank 0 prints a line of JSON with the losses, and each rank's planned and measured peak.
"""

import json
import os
import sys

import torch

from engine.cli import train
from engine.cli.rank import run_as_rank
from engine.config.read import from_file
from engine.config.schema import Config
from engine.diagnostics.benchmark import planned_peak
from engine.hardware.cuda import limit_allocator
from engine.hardware.profile import GIB, gpus_from
from engine.parallel.ranks import join
from engine.planner.description import as_json
from engine.training.loop.train import run

MARK = "@result "


def connect_by_loopback():
    """NCCL lets ranks share a GPU if it takes them for different hosts. All their traffic then crosses `lo`."""
    os.environ.update(NCCL_HOSTID=f"rank{os.environ.get('RANK')}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def main(gpus, *arguments):
    ranks = join()
    parsed = train.parser().parse(arguments)
    config = from_file(Config, parsed.config, parsed.keys)
    gpu = gpus_from(gpus)[ranks.rank]
    if ranks.device.type == "cuda":
        limit_allocator(ranks.device, gpu.memory)
    metrics, model = run(config, gpu)
    planned = model.plan.ranks[ranks.rank]
    has_graphs = model.decoder.graph_replays > 0
    mine = {
        "planned": planned_peak(model) / GIB,
        "graphs": planned.graph_tokens if has_graphs else 0,
        "recomputed": len(planned.placement.layers) - planned.largest.kept,
        "offloaded": planned.largest.offloaded,
        "reserved": torch.cuda.max_memory_reserved() / GIB,
        "allocated": torch.cuda.max_memory_allocated() / GIB,
        "pool": sum(page.nbytes for page in model.decoder.pool.pages) / GIB,
        "retried": model.recovery.current != planned,
    }
    result = {"plan": as_json(model.plan), "ranks": ranks.gather(mine), "metrics": metrics}
    if ranks.rank == 0:
        print(MARK + json.dumps(result), flush=True)
    return model


if __name__ == "__main__":
    connect_by_loopback()
    run_as_rank(lambda: main(*sys.argv[1:]))
