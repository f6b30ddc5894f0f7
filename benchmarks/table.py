"""The headline table: lorafleet beside Unsloth at its best settings, in one run. Every job is a new process.

Where compiling takes minutes, the jobs first run on a few layers of the same widths, which fills the compilers' caches.
They then load and warm up together as far as the GPU's memory allows, and each is timed while the others are paused.
"""

import argparse
import copy
import json
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import engine
from benchmarks import trainers, workers
from benchmarks.shapes import SHAPES, add_model_arguments, is_mixture, write_model
from engine.config.schema import ModelSettings
from engine.hardware.timing import measured_speed
from engine.model.definition import ModelDefinition

USUAL = {"shape": "llama-3-8b", "rows": 4, "length": 2048, "quantize": "none", "recompute": "none", "dropout": 0.0}
NF4 = {"quantize": "nf4"}
DROPOUT = {"dropout": 0.05}
OFFLOAD = {"recompute": "offload"}
LONG_ROW = NF4 | {"recompute": "auto", "rows": 1, "length": 16384, "steps": 3}
ALPACA = NF4 | {"rows": 8, "data": None}
BOTH_CHECKPOINTINGS = ({"recompute": "all"}, OFFLOAD)
BOTH_PADDINGS = ({"padding_free": True}, {"padding_free": False})
# Unsloth is fastest without checkpointing. We may recompute, to stay within the memory that it then takes.
KEEPING = ({"recompute": "none"},)
QWEN_MOE = {"shape": "qwen3-30b-a3b", "recompute": "auto"}
EXPERTS = {"adapts_experts": True}
# Its own grouped matmul adds an adapter's product on the way. On Hopper that is faster than its default, and leaner.
_FOLDS_LORA = {"UNSLOTH_MOE_GROUPED_TRITON": "1"}
KEEPING_AND_FOLDING = ({"recompute": "none", "environment": _FOLDS_LORA},)
# Otherwise its checkpointing may keep experts' outputs in up to 4% of the GPU's memory.
_KEEPS_NO_OUTPUTS = {"UNSLOTH_MOE_GC_KEEP_BASE": "0"}
LEANEST = (OFFLOAD | {"environment": _KEEPS_NO_OUTPUTS},)
LEANEST_AND_FOLDING = (OFFLOAD | {"environment": _KEEPS_NO_OUTPUTS | _FOLDS_LORA},)
# With less, Unsloth computes its loss in smaller chunks.
_FREE_FOR_UNSLOTH_GIB = 8
# Importing Unsloth starts a CUDA context.
_WAITING_UNSLOTH_GIB = 0.5
_UNSLOTH_PRECOMPILE_GIB = 10
_OUR_PRECOMPILE_GIB = 9
# Of a mixture's `gib`, about this much is for the embeddings, the head and the loss.
_OUTSIDE_LAYERS_GIB = 6
# gpu_memory includes CUDA's context, and torch's figures do not.
_CONTEXT_GIB = 1
# The planner leaves at least this much unallocated, for the allocator's fragmentation.
_GAPS_GIB = 0.25
# For the profile: each part of a step, with a pattern for its kernels' names. The first that matches counts.
_PARTS = {
    "delta rule": "^_delta_|^chunk_|wy_repr|recompute_w_u",
    "convolution and gated norm": "^_convolve|^_gated_norm|conv1d|l2norm",
    "experts' matmuls": "^_grouped|^_add_outer_products|GroupProblemShape",
    "routing, experts' activation and sum": "^_choose|^_list_row_tiles|^_assign_slots|^_weighted_glu|^_combine",
    "attention": "cudnn|flex_attention|pytorch_flash|fmha|^_gate$|^_add_sinks|^_window_|^_capped_softmax",
    "attention with wide heads": "^_head_dots|^_softmax_statistics|^_sum_over_|^_weights|^_lh_",
    "matmuls": "nvjet|gemm|cutlass|splitK|^_matmul",
    "GLU with its LoRA": "_glu",
    "other LoRA": "_project|_prepare_dropout|_dropout_matmuls|_output_grads|_a_grad|_add_dropped|_sum_splits|_stage",
    "norms, RoPE and loss": "_normalize|_rotate|_log_softmax",
    "decoding and FP8's passes": "_decode|_round_rows|_rescale|^_transpose",
    "transfers beside the kernels": "Pinned",
    "the rest": "",
}


class Setting(NamedTuple):
    job: dict
    gib: float  # the most GPU memory that one of its jobs takes
    peers: tuple[dict, ...] = ({},)  # Unsloth's ways to run it; the fastest counts
    is_capped: bool = False  # whether lorafleet gets only as much memory as the leanest of those used
    unused_gib: float = 0.0  # of our plan's slack, which equal micro-batches never take; it is added to the cap


SETTINGS = {
    "16-bit": Setting({}, 48),
    "nf4": Setting(NF4, 39),
    "16-bit-dropout": Setting(DROPOUT, 56),
    "nf4-dropout": Setting(NF4 | DROPOUT, 47),
    "nf4-lean": Setting(NF4 | {"recompute": "auto"}, 15, BOTH_CHECKPOINTINGS, is_capped=True),
    "nf4-16k": Setting(LONG_ROW, 15, (OFFLOAD,), is_capped=True),
    "512": Setting({"rows": 1, "length": 512, "steps": 15}, 23),
    "1b": Setting({"shape": "llama-3.2-1b", "steps": 15}, 23),
    "alpaca": Setting(ALPACA, 33, BOTH_PADDINGS),
    "fp8": Setting({"quantize": "fp8"}, 48, ({"quantize": "none"},)),
    "fp8-both": Setting({"quantize": "fp8"}, 48),  # Unsloth's needs torchao
    "gemma-4-e4b": Setting({"shape": "gemma-4-e4b"}, 72),
    "qwen3.5-4b": Setting({"shape": "qwen3.5-4b"}, 46),
    "qwen3.5-9b": Setting({"shape": "qwen3.5-9b"}, 66),
    "qwen3.5-16k": Setting(LONG_ROW | {"shape": "qwen3.5-9b"}, 19, BOTH_CHECKPOINTINGS, is_capped=True),
    # Unsloth compiles again for some row lengths, so both trainers are timed on a second pass over the same rows.
    "qwen3.5-alpaca": Setting(ALPACA | {"shape": "qwen3.5-4b", "warm_up_steps": 30}, 30, BOTH_PADDINGS),
    "qwen3-moe": Setting(QWEN_MOE, 88, KEEPING, is_capped=True, unused_gib=2),
    "qwen3-moe-experts": Setting(QWEN_MOE | EXPERTS, 118, KEEPING_AND_FOLDING, is_capped=True),
    "qwen3-moe-nf4": Setting(QWEN_MOE | NF4, 21, LEANEST, is_capped=True),
    "qwen3-moe-nf4-experts": Setting(QWEN_MOE | NF4 | EXPERTS, 33, LEANEST_AND_FOLDING, is_capped=True),
    "gpt-oss": Setting({"shape": "gpt-oss-20b", "recompute": "auto"}, 65, KEEPING, is_capped=True),
    "gpt-oss-mxfp4": Setting({"shape": "gpt-oss-20b-mxfp4", "recompute": "auto"}, 40, KEEPING, is_capped=True),
}


def write_ids(data, tokenizer, count, path, passes=1):
    rows = engine.read_examples(data, tokenizer, USUAL["length"])[:count]
    path.write_text("".join(json.dumps({"input_ids": row.input_ids.tolist()}) + "\n" for row in rows) * passes)
    return str(path)


def plan_jobs(arguments, tokenizer, folder):
    """For each setting, Unsloth's jobs and then ours."""
    planned = {}
    for name in arguments.settings:
        setting = SETTINGS[name]
        job = USUAL | {"steps": arguments.steps, "timeout": arguments.timeout} | setting.job
        job["profile"] = name in arguments.profile
        job["model"] = str((arguments.models / job["shape"]).resolve())
        gib = setting.gib
        if is_mixture(job["shape"]):
            all_layers = SHAPES[job["shape"]]["num_hidden_layers"]
            job["layers"] = min(arguments.layers or all_layers, all_layers)
            job["counts_routing"] = True
            if job["layers"] < all_layers:
                job["model"] += f"-{job['layers']}-layers"
                gib = _OUTSIDE_LAYERS_GIB + (gib - _OUTSIDE_LAYERS_GIB) * job["layers"] / all_layers
        if "data" in job:
            count = job["rows"] * job.get("warm_up_steps", arguments.data_steps)
            passes = 2 if "warm_up_steps" in job else 1
            job["data"] = write_ids(arguments.data, tokenizer, count, folder / f"{name}.jsonl", passes)
        for_peers = {"trainer": "unsloth", "targets": unsloth_targets(job["shape"], folder), "gib": gib}
        peers = [job | peer | for_peers for peer in setting.peers if not arguments.alone]
        ours = job | {"trainer": "lorafleet"}
        # `engine.train` cannot wait for the others to pause, so it gets no `gib`, and runs alone.
        if "data" not in job:
            ours["gib"] = gib
        planned[name] = [*peers, ours]
    return planned


def unsloth_targets(shape, folder):
    """The modules that we adapt. Unsloth drops some names from a list, but takes a regular expression as it is."""
    if is_mixture(shape):
        return trainers.ATTENTION
    transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[shape])).save_pretrained(folder / shape)
    definition = ModelDefinition.from_settings(ModelSettings(model=str(folder / shape)), needs_tokenizer=False)
    names = sorted({module.rpartition(".")[2] for module in definition.modules})
    if names == sorted(trainers.TARGETS):
        return trainers.TARGETS
    return rf".*\.({'|'.join(names)})"


def plan_precompiling(jobs, trainer, folder):
    """One trainer's jobs on a few layers, for the shapes that have such a variant."""
    small_jobs = []
    for job in jobs:
        shape = f"{job['shape']}-few-layers"
        if job["trainer"] != trainer or shape not in SHAPES:
            continue
        # Unsloth's two kinds of checkpointing compile the same code. With per-layer inputs, its code depends on the
        # number of layers.
        if trainer == "unsloth" and (job["recompute"] == "all" or "hidden_size_per_layer_input" in SHAPES[shape]):
            continue
        small_job = job | {"shape": shape, "model": str(folder / shape), "steps": 1, "is_timed": False}
        small_job |= {"profile": False, "counts_routing": False, "layers": None}
        if trainer == "unsloth":
            small_job["gib"] = _UNSLOTH_PRECOMPILE_GIB
        else:
            # Our kernels are the same for any number of tokens.
            small_job |= {"gib": _OUR_PRECOMPILE_GIB, "gpu_memory": _OUR_PRECOMPILE_GIB, "length": 256}
        small_jobs.append(small_job)
    return small_jobs


def write_models(jobs, tokenizer):
    for job in jobs:
        write_model(job["shape"], Path(job["model"]), tokenizer, job.get("layers"))
    torch.cuda.empty_cache()


def run_jobs(group, rows, room_gib, preparing, default_cap):
    """Yields each worker when it has its result. `rows` has each setting's workers, with ours last."""

    def can_start(worker):
        job = worker.job
        if not job.get("is_timed", True) and job["trainer"] == "unsloth":
            return True
        if not preparing.done():
            return False
        preparing.result()
        unfinished = [(other.job["trainer"], other.job["shape"]) for other in group if other.result is None]
        if (job["trainer"], f"{job['shape']}-few-layers") in unfinished:
            return False
        for name, (*peers, ours) in rows.items():
            if ours is worker and SETTINGS[name].is_capped:
                if any(peer.result is None for peer in peers):
                    return False
                job["gpu_memory"] = memory_cap(SETTINGS[name], successes(peers), default_cap)
        return True

    yield from workers.run_together([worker for worker in group if "gib" in worker.job], room_gib, can_start)
    preparing.result()
    for worker in group:
        if worker.result is None:
            worker.run_alone()
            yield worker


def successes(group):
    return [worker.result for worker in group if "error" not in worker.result]


def memory_cap(setting, theirs, default_cap):
    caps = [min(result["reserved_gib"], result["peak_gib"] + _GAPS_GIB) for result in theirs]
    return min(caps, default=default_cap) + _CONTEXT_GIB + setting.unused_gib


def print_progress(worker, seconds):
    job = "{trainer} {shape} {quantize}".format(**worker.job)
    print(f"After {seconds:.0f} s: {job}: {worker.result.get('error', 'done')}", file=sys.stderr)
    # Unsloth goes on without what it cannot compile, and is then not at its best.
    for warning in re.findall("Unsloth: .*compile failed.*", worker.log.read_text(errors="replace")):
        print(f"  {warning}", file=sys.stderr)


def describe(result):
    if "error" in result:
        return f"failed: {result['error']}"
    notes = [
        "{peak_gib:.1f} GiB allocated, {reserved_gib:.1f} reserved".format(**result),
        "loss {first_loss:.3f} to {last_loss:.3f}".format(**result),
        "{trained_parameters:,} trained".format(**result),
    ]
    if result.get("layers"):
        notes.append(f"{result['layers']} of {SHAPES[result['shape']]['num_hidden_layers']} layers")
    if result["recompute"] in ("all", "offload"):
        notes.append(f"recompute {result['recompute']}")
    if "plan" in result:
        notes.append(result["plan"])
    notes += [f"{key}={value}" for key, value in result.get("environment", {}).items()]
    if "padding_free" in result:
        notes.append("no padding" if result["padding_free"] else "padded")
    if result.get("rows_at_once", result["rows"]) < result["rows"]:
        notes.append(f"out of memory, so {result['rows_at_once']} rows at a time")
    return f"{result['tokens_per_second']:,.0f} ({'; '.join(notes)})"


def print_profile(result):
    if not result.get("kernels"):
        return
    parts = Counter()
    for kernel, milliseconds in result["kernels"].items():
        parts[next(part for part, pattern in _PARTS.items() if re.search(pattern, kernel))] += milliseconds
    step = 1000 * result["rows"] * result["length"] / result["tokens_per_second"]
    print(f"  a step of {step:.1f} ms:", ", ".join(f"{part} {total:.1f}" for part, total in parts.most_common()))


def print_routing(result):
    if not result.get("expert_tokens"):
        return
    counts = torch.tensor(result["expert_tokens"], dtype=torch.float32)
    busiest = counts.amax(dim=1) / counts.mean(dim=1)
    idle = (counts == 0).sum(dim=1)
    print(
        f"  a layer's busiest expert gets {busiest.min():.1f} to {busiest.max():.1f} times the mean;",
        f"at most {idle.max()} of {counts.shape[1]} experts get no token",
    )


def print_setting(name, row):
    *peers, our_worker = row
    for peer in peers:
        print(f"{name:21} unsloth    {describe(peer.result)}")
        print_profile(peer.result)
        print_routing(peer.result)
    theirs = successes(peers)
    ours = our_worker.result
    ratio = ""
    if theirs and "error" not in ours:
        best = max(result["tokens_per_second"] for result in theirs)
        ratio = f"  ratio {ours['tokens_per_second'] / best:.3f}"
        if any(result["trained_parameters"] != ours["trained_parameters"] for result in theirs):
            ratio += ", but they train different numbers of parameters"
        if SETTINGS[name].is_capped and any(ours["peak_gib"] > result["peak_gib"] for result in theirs):
            ratio += ", but in more memory"
    print(f"{name:21} lorafleet  {describe(ours)}{ratio}", flush=True)
    print_profile(ours)


def write_json(rows, path):
    table = {
        name: {"gpu": torch.cuda.get_device_name(), "lorafleet": ours.result, "unsloth": successes(peers)}
        for name, (*peers, ours) in rows.items()
    }
    path.write_text(json.dumps(table, indent=1))


def run(arguments, folder):
    start = time.monotonic()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Tokens/s, peak memory, first and last loss.")
    # The planner then finds this figure in the cache, and does not measure while other jobs warm up.
    measured_speed(torch.device("cuda", 0), again=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    planned = plan_jobs(arguments, tokenizer, folder)
    # A job that two settings share runs once.
    jobs = {json.dumps(job): job for its_jobs in planned.values() for job in its_jobs}
    their_precompiling = plan_precompiling(jobs.values(), "unsloth", folder)
    our_precompiling = plan_precompiling(jobs.values(), "lorafleet", folder)
    room_gib = torch.cuda.mem_get_info()[0] / 2**30 - _FREE_FOR_UNSLOTH_GIB
    room_gib -= _WAITING_UNSLOTH_GIB * sum(job["trainer"] == "unsloth" for job in jobs.values())
    with ExitStack() as stack:
        theirs = stack.enter_context(workers.started(trainers.__name__, their_precompiling))
        write_models([*their_precompiling, *our_precompiling], tokenizer)
        workers.wait_for_imports(theirs)
        # While Unsloth compiles, the other workers import and the full checkpoints are written.
        ours = stack.enter_context(workers.started(trainers.__name__, our_precompiling))
        timed = stack.enter_context(workers.started(trainers.__name__, jobs.values()))
        worker_of = dict(zip(jobs, timed, strict=True))
        rows = {name: [worker_of[json.dumps(job)] for job in its_jobs] for name, its_jobs in planned.items()}

        def prepare():
            write_models(jobs.values(), tokenizer)
            workers.wait_for_imports([*ours, *timed])

        preparing = stack.enter_context(ThreadPoolExecutor(1)).submit(prepare)
        for worker in run_jobs([*theirs, *ours, *timed], rows, room_gib, preparing, arguments.cap):
            print_progress(worker, time.monotonic() - start)
            finished = {name: row for name, row in rows.items() if all(each.result for each in row)}
            for name, row in finished.items():
                if worker in row:
                    print_setting(name, row)
            if arguments.json:
                write_json(finished, arguments.json)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Alpaca rows, for the trainers' own loops")
    add_model_arguments(parser, with_shape=False)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after three to warm up")
    parser.add_argument("--layers", type=int, help="of the mixtures of experts, at most; by default all")
    parser.add_argument("--data-steps", type=int, default=43, help="of the setting `alpaca`")
    parser.add_argument("--profile", nargs="*", choices=SETTINGS, default=["16-bit"], help="where a step's time goes")
    parser.add_argument("--alone", action="store_true", help="without Unsloth")
    parser.add_argument("--cap", type=float, default=10, help="GiB for the lean settings, if Unsloth gives no figure")
    parser.add_argument("--timeout", type=float, default=400, help="seconds after which a job is given up")
    parser.add_argument("--json", type=Path, help="write the results there too, for benchmarks.plot")
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
