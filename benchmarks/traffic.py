"""The bytes that a step sends in each mode, counted on the loopback interface, beside docs/parallel.md's formulas.

Run it on an otherwise idle machine: torchrun --standalone --nproc-per-node 2 -m benchmarks.traffic
"""

import argparse
import gc
import re

import psutil
import torch

import engine
from benchmarks.modes import MODES
from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.shared_gpu import connect_by_loopback
from engine.data.packing import NO_SHARING
from engine.parallel.ranks import join
from engine.planner.memory import mode_cost


def formula(model, batch):
    """Bytes sent by all ranks together."""
    ranks = model.ranks.size
    decoder = model.decoder
    mode = model.mode
    if mode.name == "pipeline":
        return 2 * (ranks - 1) * sum(map(len, batch)) * decoder.spec.hidden * model.dtype.itemsize
    plan = model.recovery.current
    cost = mode_cost(model.plan.job, plan.placement, model.plan.job.workload.usual_shape(plan.budget))
    sent = cost.adapter_transfers * (ranks - 1) * model.adapters.flat.nbytes
    if mode.layout.shards > 1:
        layers = sum(layer.layout.bytes for layer in decoder.layers)
        embedding = decoder.spec.vocab * decoder.spec.hidden * model.dtype.itemsize
        fetch_groups = mode.split(batch, plan.placement.group * plan.budget, NO_SHARING)[mode.replica]
        sent += len(fetch_groups) * (ranks - 1) * 2 * (layers + embedding)
    return sent


def counted(model, step):
    def sent_so_far():
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        model.ranks.wait()
        count = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        model.ranks.wait()
        return count

    before = sent_so_far()
    step()
    return sent_so_far() - before


def gathers_issued_ahead(step, layers):
    """How many layers had their weights' gather issued before the previous layer ran, and how many could have."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    order = [*range(layers), *reversed(range(layers))]
    gathers = {layer: [] for layer in order}
    passes = []
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if found := re.fullmatch(r"FSDP::all_gather \(layers\.(\d+)\)", event.name):
            gathers[int(found[1])].append(event.time_range.start)
        elif event.name in ("_LayerFunction", "_LayerFunctionBackward"):
            passes.append(event.time_range.start)
    issued = [gathers[layer].pop(0) for layer in order]
    followers = [index for index in range(len(order)) if index % layers]
    return sum(issued[index] < passes[index - 1] for index in followers), len(followers)


def measure(folder, mode, batch, **keys):
    model = engine.load(folder, parallel=mode, max_length=len(batch[0]), **keys)
    optimizer = engine.Optimizer(model)

    def step():
        model.forward_backward(batch)
        optimizer.step()

    step()
    sent = counted(model, step)
    expected = formula(model, batch)
    line = f"{mode:10}{sent / 1e6:12,.1f}{expected / 1e6:12,.1f}{sent / expected:8.3f}"
    if mode == "fsdp":
        line += "   gathers issued a layer ahead: {} of {}".format(
            *gathers_issued_ahead(step, len(model.decoder.layers))
        )
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.set_defaults(shape="llama-3.2-1b")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--micro_batch_tokens", default="auto")
    parser.add_argument("--dtype", default="bf16")
    arguments = parser.parse_args()
    connect_by_loopback()
    ranks = join()
    folder = ranks.per_node_first(lambda: model_from(arguments))
    ids = torch.randint(32000, (arguments.rows, arguments.length), generator=torch.Generator().manual_seed(0))
    if ranks.rank == 0:
        print(f"{'mode':10}{'counted MB':>12}{'formula MB':>12}{'ratio':>8}")
    keys = {"micro_batch_tokens": arguments.micro_batch_tokens, "dtype": arguments.dtype}
    for mode in arguments.modes:
        line = measure(folder, mode, [engine.Example(row) for row in ids], **keys)
        gc.collect()
        if ranks.rank == 0:
            print(line, flush=True)


if __name__ == "__main__":
    main()
