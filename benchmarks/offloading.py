"""The speed with weights in host memory, against that with all of them on the GPU and the same recomputation.

The GPU takes a smaller one's code paths and memory, but is planned with its own speeds. So it has less time to hide a
copy than the smaller one would. `--slowdowns` makes every copy between host and GPU so many times, as a slow link.
The exit status is 1 if a run fails, or its losses differ from the resident run's.
"""

import argparse
import math
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

import engine
from benchmarks import workers
from benchmarks.memory import checkpoint, host_memory
from engine.hardware.copy_stream import CopyStream
from engine.hardware.cuda import limit_allocator
from engine.hardware.profile import GIB, GpuProfile
from engine.hardware.timing import host_link_speed
from engine.parallel.ranks import join
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model

# Relative. Packed otherwise, the same rows round otherwise in 16 bits.
LOSS_TOLERANCE = 2e-3


class Case(NamedTuple):
    shape: str
    gpu: str
    rows: int
    timed_steps: int
    length: int = 2048


CASES = {
    "70b-3090": Case("llama-3-70b-nf4", "rtx3090", rows=8, timed_steps=1),
    "qwen3-moe-3060": Case("qwen3-30b-a3b", "rtx3060", rows=16, timed_steps=3),
}


def repeat_copies(times):
    copy = CopyStream.copy

    def repeated(target, source):
        for _ in range(times):
            copy(target, source)

    CopyStream.copy = staticmethod(repeated)


def profile_for(job, device):
    own = GpuProfile.detect(device)
    if device.type != "cuda":
        return own
    gpu = replace(GpuProfile.named(job["gpu"]), speed=own.speed._replace(host_link=host_link_speed(device)))
    if job["keys"].get("offload_weights") == "none":
        return replace(gpu, memory=own.memory)
    limit_allocator(device, gpu.memory)
    return gpu


def measure(job):
    repeat_copies(job["slowdown"])
    gpu = profile_for(job, join().device)
    setup = check_setup(model_settings(job["model"], quantize="nf4", max_length=job["length"], **job["keys"]), gpu)
    plan = plan_model(setup, Workload.assumed(job["length"], job["rows"]))
    model = load_model(setup, plan, fetch_weights(setup))
    optimizer = engine.Optimizer(model)
    generator = torch.Generator().manual_seed(0)
    seconds = []
    losses = []
    for _ in range(1 + job["timed_steps"]):
        ids = torch.randint(setup.definition.spec.vocab, (job["rows"], job["length"]), generator=generator)
        start = time.perf_counter()
        loss = model.forward_backward([engine.Example(row) for row in ids])
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    (rank,) = plan.ranks
    if model.recovery.current != rank:
        raise RuntimeError("The plan ran out of memory.")
    return {
        "seconds": statistics.median(seconds[1:]),
        "estimate": plan.seconds,
        "losses": losses,
        "link": gpu.speed.host_link,
        "streamed": rank.placement.streamed,
        "budget": rank.budget,
        "group": rank.placement.group,
        "recomputed": len(rank.placement.layers) - rank.largest.kept,
        "planned": rank.memory.peak / GIB,
        "reserved": torch.cuda.max_memory_reserved() / GIB,
        "host": host_memory(psutil.Process())[1],
    }


def run(worker, **changes):
    worker.job = worker.job | changes
    result = worker.run_alone()
    if "error" in result:
        sys.exit(result["error"])
    return result


def table_row(name, case, result, resident):
    cells = [
        name,
        f"{result['link'] / 1e9:.1f}",
        f"{result['streamed']}",
        f"{result['group']} x {result['budget']:,}",
        f"{case.rows * case.length / result['seconds']:,.0f}",
        f"{resident['seconds'] / result['seconds']:.3f}",
        f"{result['estimate'] / result['seconds']:.2f}",
        f"{result['planned']:.2f}",
        f"{result['reserved']:.2f}",
        f"{result['host']:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def compare(name, slowdowns, models):
    case = CASES[name]
    job = {"trainer": "lorafleet", **case._asdict(), "slowdown": 1, "keys": {}}
    with workers.started("benchmarks.offloading", [job] * (2 + len(slowdowns))) as (first, second, *slowed):
        model = str(checkpoint(case.shape, models))
        torch.cuda.empty_cache()
        streamed = run(first, model=model)
        same_work = {"recompute": streamed["recomputed"], "micro_batch_tokens": streamed["budget"]}
        resident = run(second, model=model, keys={"offload_weights": "none", **same_work})
        print(table_row(f"{name}, resident", case, resident, resident), flush=True)

        def report(result):
            print(table_row(name, case, result, resident), flush=True)
            pairs = zip(result["losses"], resident["losses"], strict=True)
            if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
                sys.exit(f"The losses are {result['losses']}, and {resident['losses']} with resident weights.")

        report(streamed)
        for worker, slowdown in zip(slowed, slowdowns, strict=True):
            report(run(worker, model=model, slowdown=slowdown))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--slowdowns", type=int, nargs="*", default=[])
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoints are kept")
    arguments = parser.parse_args()
    print(
        "| Case | Link GB/s | Layers on the host | Tokens for each fetch | Tokens/s | Of resident "
        "| Estimated / measured time | Planned GiB | Reserved GiB | Host GiB |\n" + "|---" * 10 + "|"
    )
    for name in arguments.cases:
        compare(name, arguments.slowdowns, arguments.models)


if __name__ == "__main__":
    if "--worker" in sys.argv:
        workers.serve({"lorafleet": ["engine.training.loop.train"]}, measure)
    else:
        main()
