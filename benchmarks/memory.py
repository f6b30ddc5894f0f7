"""Compares planned with measured memory, for whole runs at full size.

The ranks share one GPU, each limited to a smaller GPU's memory and code paths. So this shows what fits, and not how
fast it is. The exit status is 1 if a loss is not finite, or a plan is below the measured peak or over 10% above it.
"""

import argparse
import json
import math
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import tokenizers
import torch
import transformers

import engine
from benchmarks.shapes import SHAPES, SMALL_MODEL, write_weights
from benchmarks.shared_gpu import MARK
from benchmarks.trainers import EXPERTS
from engine.cli import train
from engine.config.read import from_file
from engine.config.schema import RunSettings
from engine.hardware.profile import gpus_from

ADDED_TOKENS = 8000
LARGEST_RATIO = 1.10
RANK_MODULE = "benchmarks.shared_gpu"
_ON_EXPERTS = f"--lora_target_parameters {','.join(EXPERTS)}"
_ONE_ROW = "--quantize nf4 --global_batch_size 1"
_GRPO = "--objective grpo --num_generations 8 --max_new_tokens 1024"
PROMPT_TOKENS = 256
# A prompt's answers must differ in their rewards, or they are not trained on.
_REWARD = """
def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


class Case(NamedTuple):
    shape: str
    gpus: str
    arguments: str
    rows: str = "full"  # "full": all of max_length; "mixed": random lengths up to it; "alpaca"; or "prompts"
    steps: int = 3


CASES = {
    "five-1070": Case("llama-7b", "gtx1070x5", "configs/five-1070.yaml", "alpaca"),
    "five-1070-nf4": Case("llama-7b", "gtx1070x5", "configs/five-1070.yaml --quantize nf4", "alpaca"),
    "v100-and-1070s": Case("llama-7b", "v100-16gb,gtx1070x2", "configs/v100-and-1070s.yaml", "alpaca"),
    "two-v100": Case("mistral-7b", "v100-16gbx2", "configs/two-v100.yaml --global_batch_size 2", steps=2),
    "long-rows": Case("mistral-7b", "a6000", "configs/long-rows.yaml"),
    "long-rows-offload": Case("mistral-7b", "a6000", "configs/long-rows.yaml --recompute offload --host_memory 2"),
    "one-3090": Case("llama-3-8b", "rtx3090", "configs/one-3090.yaml"),
    "64k-row": Case("llama-3-8b", "rtx3090", f"{_ONE_ROW} --max_length 65536", steps=1),
    "8b-h100": Case("llama-3-8b", "h100", "--global_batch_size 4"),
    "8b-nf4": Case("llama-3-8b", "a6000", "--quantize nf4 --global_batch_size 4 --micro_batch_tokens 8192", steps=5),
    "8b-nf4-8k": Case("llama-3-8b", "rtx4090", "--quantize nf4 --max_length 8192 --global_batch_size 2", "mixed", 5),
    "8b-3060": Case("llama-3-8b", "rtx3060", "--quantize nf4 --lora_dropout 0.05 --global_batch_size 8", "mixed"),
    "8b-r64": Case("llama-3-8b", "rtx4090", "--lora_r 64 --max_length 1024", "mixed"),
    "7b-t4": Case("mistral-7b", "t4", "--quantize nf4 --max_length 8192 --global_batch_size 2", "mixed"),
    "7b-torch": Case("llama-7b", "gtx1080ti", "--quantize nf4 --kernels torch --global_batch_size 4", "mixed"),
    "1b-1070": Case("llama-3.2-1b", "gtx1070", "--max_length 8192 --lora_dropout 0.05 --global_batch_size 4", "mixed"),
    "1b-short": Case("llama-3.2-1b", "rtx3060", "--max_length 128 --global_batch_size 256", "mixed"),
    "1b-fsdp": Case("llama-3.2-1b", "rtx3060x2", "--parallel fsdp --global_batch_size 4", "mixed", 2),
    "1b-zero2": Case("llama-3.2-1b", "rtx2080tix2", "--parallel zero2 --global_batch_size 8", "mixed"),
    "1b-zero3": Case("llama-3.2-1b", "rtx3060x2", "--parallel zero3 --global_batch_size 4", "mixed", 2),
    "8b-int8": Case("llama-3-8b", "v100-16gb", "--quantize int8 --global_batch_size 4", "mixed"),
    "8b-fp8": Case("llama-3-8b", "rtx4090", "--quantize fp8 --global_batch_size 4", "mixed"),
    "1b-graphs": Case("llama-3.2-1b", "rtx3060", "--max_length 256 --global_batch_size 2", "mixed", 30),
    "qwen3": Case("qwen3-1.7b", "rtx3060", "--max_length 4096 --global_batch_size 4", "mixed"),
    "gemma2": Case("gemma-2-2b", "rtx3060", "--max_length 8192 --global_batch_size 2", "mixed"),
    "gemma3-t4": Case("gemma-3-1b", "t4", "--max_length 4096 --global_batch_size 8", "mixed"),
    "qwen3.5-t4": Case("qwen3.5-9b", "t4", "--quantize nf4 --global_batch_size 2", steps=2),
    "qwen3.5-two-t4": Case("qwen3.5-9b", "t4x2", "--global_batch_size 4", steps=2),
    "qwen3.5-h100": Case("qwen3.5-4b", "h100", "--global_batch_size 4"),
    "gemma4-two-1070": Case(
        "gemma-4-e4b", "gtx1070x2", "--quantize nf4 --max_length 512 --global_batch_size 4", steps=2
    ),
    "gemma4-h100": Case("gemma-4-e4b", "h100", "--global_batch_size 4"),
    "qwen3-moe-3090": Case("qwen3-30b-a3b", "rtx3090", "--quantize nf4 --global_batch_size 2"),
    "qwen3-moe-four-1070": Case(
        "qwen3-30b-a3b", "gtx1070x4", "--quantize nf4 --parallel pipeline --max_length 512 --global_batch_size 8"
    ),
    "qwen3-moe-two-3090": Case(
        "qwen3-30b-a3b", "rtx3090x2", f"--quantize nf4 --parallel pipeline {_ON_EXPERTS} --global_batch_size 4"
    ),
    "qwen3-moe-fsdp": Case(
        "qwen3-30b-a3b", "rtx3090x2", f"--quantize nf4 --parallel fsdp {_ON_EXPERTS} --global_batch_size 4", steps=2
    ),
    "gpt-oss-two-t4": Case("gpt-oss-20b-mxfp4", "t4x2", "--parallel pipeline --global_batch_size 4"),
    "70b-3090": Case("llama-3-70b-nf4", "rtx3090", "--global_batch_size 8", steps=1),
    "32b-1070": Case("qwen3-32b-nf4", "gtx1070", "--max_length 512", steps=2),
    "qwen3-moe-3060": Case("qwen3-30b-a3b", "rtx3060", "--quantize nf4", steps=2),
    "qwen3-moe-experts-3060": Case("qwen3-30b-a3b", "rtx3060", f"--quantize nf4 {_ON_EXPERTS}", steps=2),
    "128k-row": Case("llama-3-8b", "rtx3090", f"{_ONE_ROW} --max_length 131072", steps=1),
    "row-on-one-3090": Case("llama-3-8b", "rtx3090", f"{_ONE_ROW} --host_memory 0 --max_length 43008", steps=1),
    "row-on-two-3090": Case(
        "llama-3-8b", "rtx3090x2", f"{_ONE_ROW} --host_memory 0 --context_parallel 2 --max_length 73216", steps=1
    ),
    "1b-fsdp-groups": Case("llama-3.2-1b", "rtx3060x2", "--parallel fsdp --micro_batch_tokens 2048", "mixed", 2),
    "grpo-t4": Case("qwen3.5-4b", "t4", f"{_GRPO} --quantize nf4 --global_batch_size 4", "prompts", 1),
    "grpo-five-1070": Case("llama-7b", "gtx1070x5", f"{_GRPO} --global_batch_size 2", "prompts", 1),
    "generic": Case("pythia-1.4b", "rtx3060", "--global_batch_size 8", "mixed"),
}


def checkpoint(shape, folder):
    """A checkpoint of this shape, with a made-up tokenizer that is as large as its vocabulary.

    Its weights are links to those that the other benchmarks use.
    """
    model = folder / f"{shape}-words"
    if (model / "config.json").exists():
        return model
    config = write_weights(SHAPES[shape], folder / shape)
    shutil.rmtree(model, ignore_errors=True)
    model.mkdir()
    for path in (folder / shape).glob("*model*"):
        (model / path.name).symlink_to(path.resolve())
    words = {f"w{number}": number for number in range(SHAPES[shape]["vocab_size"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(model)
    config.save_pretrained(model)
    return model


def write_rows(case, settings, options, path):
    vocab = SHAPES[case.shape]["vocab_size"]
    length = PROMPT_TOKENS if case.rows == "prompts" else settings.max_length
    generator = random.Random(0)
    if case.rows == "alpaca" and options.alpaca:
        # Real lengths and labels. The ids are folded into this shape's vocabulary.
        examples = engine.read_examples(
            options.alpaca, transformers.AutoTokenizer.from_pretrained(options.tokenizer), length
        )
        rows = [
            {
                "input_ids": (row.input_ids % vocab).tolist(),
                "labels": [n % vocab if n > 0 else n for n in row.labels.tolist()],
            }
            for row in examples
        ]
    else:
        count = settings.global_batch_size * case.steps
        if case.rows in ("full", "prompts"):
            lengths = [length] * count
        else:
            lengths = [length, *(generator.randint(8, length) for _ in range(count - 1))]
        # Each row starts with BOS, as real ones do.
        rows = [{"input_ids": [1, *generator.choices(range(vocab), k=each - 1)]} for each in lengths]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def command_for(name, options, flags, folder):
    case = CASES[name]
    arguments = [*case.arguments.split(), f"--model={checkpoint(case.shape, options.models)}", *flags]
    if case.rows == "prompts":
        (folder / "reward.py").write_text(_REWARD)
        arguments.append(f"--reward={folder}/reward.py:even_tokens")
    parsed = train.parser().parse(arguments)
    write_rows(case, from_file(RunSettings, parsed.config, parsed.keys), options, folder / "rows.jsonl")
    arguments += [f"--data={folder}/rows.jsonl", f"--output_dir={folder}/run", f"--max_steps={case.steps}", *flags]
    ranks = len(gpus_from(case.gpus))
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    if name == "two-v100":
        (folder / "tokens.txt").write_text("".join(f"<new{number}>\n" for number in range(ADDED_TOKENS)))
        launcher = ["-m", "accelerate.commands.launch", "--config_file=launch/accelerate/fsdp.yaml"]
        arguments.append(f"--add_tokens={folder}/tokens.txt")
    return [sys.executable, *launcher, "-m", RANK_MODULE, case.gpus, *arguments]


def host_memory(process):
    """GiB that a process and its children use, with shared pages counted once: in all, and without mapped files."""
    sizes = dict.fromkeys(("Pss", "Pss_File"), 0)
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(OSError):
                rollup = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
                for key, kib in re.findall(r"(Pss|Pss_File): +(\d+)", rollup):
                    sizes[key] += int(kib) / 2**20
    return sizes["Pss"], sizes["Pss"] - sizes["Pss_File"]


def kill_with_children(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def measure(name, options, flags):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        start = time.monotonic()
        samples = [(0, 0)]
        process = psutil.Popen(command_for(name, options, flags, Path(folder)), stdout=log, stderr=log)
        while process.poll() is None:
            samples.append(host_memory(process))
            if time.monotonic() - start > options.timeout:
                kill_with_children(process)
            time.sleep(0.5)
        output, _, result = Path(folder, "log").read_text().partition(MARK)
    host, host_own = map(max, zip(*samples, strict=True))
    print(f"\n== {name}: {time.monotonic() - start:.0f} s\n{output}{result}", end="", file=sys.stderr, flush=True)
    print(f"host memory: {host:.1f} GiB, {host_own:.1f} without mapped files", file=sys.stderr, flush=True)
    return json.loads(result.splitlines()[0]) if result and not process.returncode else None


def room_for(name):
    return sum(gpu.memory + gpu.context for gpu in gpus_from(CASES[name].gpus))


def measure_all(names, options, flags):
    """Run as many cases at once as the GPU holds, and yield each one's name and result when it ends."""
    total = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    running = []
    changed = threading.Condition()

    def when_there_is_room(name):
        size = room_for(name)
        with changed:
            changed.wait_for(lambda: not running or sum(running) + size <= total)
            running.append(size)
        try:
            return measure(name, options, flags)
        finally:
            with changed:
                running.remove(size)
                changed.notify_all()

    # In turn, because building a model's skeleton changes torch's modules for all threads.
    for name in names:
        checkpoint(CASES[name].shape, options.models)
    torch.cuda.empty_cache()
    with ThreadPoolExecutor(len(names)) as pool:
        name_of = {pool.submit(when_there_is_room, name): name for name in names}
        for future in as_completed(name_of):
            yield name_of[future], future.result()


def ratios_of(result):
    return [rank["planned"] / max(rank["reserved"], 1e-3) for rank in result["ranks"]]


def losses_of(result):
    return [line["loss"] for line in result["metrics"] if "loss" in line]


def holds(name, result):
    if result is None or any(rank["retried"] for rank in result["ranks"]):
        return False
    if not all(loss is not None and math.isfinite(loss) for loss in losses_of(result)):
        return False
    # GRPO's loss is about 0 whether or not anything was trained on.
    if CASES[name].rows == "prompts" and not any(line.get("grad_norm") for line in result["metrics"]):
        return False
    # The memory of transformers' own layers is only estimated, on the high side.
    largest_ratio = math.inf if name == "generic" else LARGEST_RATIO
    return all(1 <= ratio <= largest_ratio for ratio in ratios_of(result))


def table_row(name, result):
    if result is None:
        return f"| {name} | failed |"
    plan = result["plan"]
    losses = losses_of(result)
    cells = [
        name,
        plan["parallel"],
        f"{plan['micro_batch_tokens']:,}",
        ", ".join(f"{rank['planned']:.2f}" for rank in result["ranks"]),
        ", ".join(f"{rank['reserved']:.2f}" for rank in result["ranks"]),
        ", ".join(f"{ratio:.3f}" for ratio in ratios_of(result)),
        f"{losses[0]:.3f} to {losses[-1]:.3f}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `lorafleet train`.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoints are kept")
    parser.add_argument("--alpaca", type=Path, help="a file of Alpaca rows; without it, their lengths are random")
    parser.add_argument("--tokenizer", default=SMALL_MODEL, help="for the Alpaca rows")
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds after which a case is given up")
    options, flags = parser.parse_known_args()
    all_hold = True
    print("| Case | Mode | Tokens | Planned GiB | Reserved GiB | Ratio | Loss |\n|---|---|---|---|---|---|---|")
    for name, result in measure_all(options.cases, options, flags):
        print(table_row(name, result), flush=True)
        if not holds(name, result):
            all_hold = False
    sys.exit(0 if all_hold else 1)


if __name__ == "__main__":
    main()
