"""Times whole GRPO steps, with their sampling, beside TRL's and Unsloth's GRPOTrainer and beside a floor.

No trainer has vLLM. All have the same prompts, bf16, adapters of rank 16 on every projection and no KL, and sample a
step's answers as one batch. The peers recompute nothing. Unsloth decodes with CUDA graphs, and gets its rows in an
order that lets it share their prompts. `trl-compiled` decodes with a static cache and torch.compile, which TRL itself
turns off. Its continuous batching is not run: without flash-attn, that attends through one mask over all rows. The
trainers load and compile together as far as the GPU's memory allows, and each is timed while the others are paused.

The floor is that of benchmarks/sampling.py for each token after the first, and these FLOPs at the GPU's measured rate:
2 W for each token of the prefill, 4 W for each of the training pass with shared prompts, and 4 V H for each token of an
answer. W counts the weights of the layers' matrices, and V H those of the LM head.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import grpo_trainers, workers
from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.trainers import print_kernels

# `gib` is the GPU memory that each takes at the default sizes.
TRAINERS = {
    "lorafleet": {"gib": 38, "warm_up_steps": 3, "timed_steps": 5},
    "unsloth": {
        "gib": 50,
        "warm_up_steps": 2,
        "timed_steps": 3,
        "rows_at_once": 64,
        # Otherwise its first step also compiles and runs the pass without shared prompts, to compare the two.
        "environment": {"UNSLOTH_GRPO_PREFIX_GROUPER_VERIFY": "0"},
    },
    "trl": {"gib": 34, "warm_up_steps": 1, "timed_steps": 1, "rows_at_once": 16},
    "trl-compiled": {"gib": 36, "warm_up_steps": 2, "timed_steps": 3, "rows_at_once": 16},
}
_MOST_STEPS = max(job["warm_up_steps"] + job["timed_steps"] for job in TRAINERS.values())


def write_prompts(path, tokenizer, count, length):
    """Random words, so many that each prompt has `length` tokens in the chat template."""
    texts = tokenizer.batch_decode([[number] for number in range(min(len(tokenizer), 4096))])
    words = [text for text in texts if re.fullmatch(" [a-z]+", text) and len(tokenizer.tokenize(text)) == 1]
    generator = random.Random(0)

    def prompt(word_count):
        return [{"role": "user", "content": "Say" + "".join(generator.choices(words, k=word_count))}]

    def tokens_in(messages):
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])

    prompts = [prompt(length - tokens_in(prompt(0))) for _ in range(count)]
    if any(tokens_in(each) != length for each in prompts):
        sys.exit(f"This tokenizer gives no prompts of exactly {length} tokens. Take another, or a longer --prompt.")
    path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))


def floor_of(config, arguments):
    """Seconds of decoding, and of the other matmuls."""
    from benchmarks.sampling import then_free, time_floor
    from engine.hardware.timing import measured_speed

    rows = arguments.prompts * arguments.answers
    sizes = argparse.Namespace(rows=rows, prompt=arguments.prompt, new=arguments.new)
    decoding = (arguments.new - 1) * rows / then_free(time_floor(config, sizes))
    heads = config.num_attention_heads + config.num_key_value_heads
    weights = (
        config.num_hidden_layers * config.hidden_size * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    )
    prompt_tokens = arguments.prompts * arguments.prompt
    answer_tokens = rows * arguments.new
    flops = 2 * weights * prompt_tokens + 4 * weights * (prompt_tokens + answer_tokens)
    flops += 4 * config.vocab_size * config.hidden_size * answer_tokens
    # The planner then finds this figure in the cache, and does not measure while the peers warm up.
    rate = measured_speed(torch.device("cuda", 0), again=True).flops
    matmuls = flops / rate
    parts = f"decoding {decoding:.3f} s + {flops / 1e12:.0f} TFLOP at {rate / 1e12:.0f} TFLOP/s"
    print(f"Floor: {decoding + matmuls:.3f} s = {parts}", flush=True)
    return decoding + matmuls


def plan_jobs(arguments, folder):
    common = {key: getattr(arguments, key) for key in ("prompts", "answers", "new", "timeout", "profile")}
    common |= {"model": str((arguments.models / arguments.shape).resolve()), "data": str(folder / "prompts.jsonl")}
    common |= {"length": arguments.prompt + arguments.new, "quantize": "none", "recompute": "none", "dropout": 0.0}
    jobs = [{"trainer": name} | TRAINERS[name] for name in arguments.trainers]

    def completed(job):
        own = folder / job["trainer"]
        # Unsloth writes the code that it generates there.
        environment = job.get("environment", {}) | {"UNSLOTH_COMPILE_LOCATION": f"{own}-code"}
        if arguments.trl_path and job["trainer"].startswith("trl"):
            environment["PYTHONPATH"] = os.pathsep.join([arguments.trl_path, os.environ.get("PYTHONPATH", "")])
        return common | job | {"folder": str(own), "environment": environment}

    return [completed(job) for job in jobs]


def tokens_per_second(result):
    """Of answers, in the median step."""
    return sum(result["lengths"]) / len(result["steps"]) / statistics.median(result["steps"])


def describe(result):
    if "error" in result:
        return f"failed: {result['error']}"
    step = statistics.median(result["steps"])
    sampling = statistics.median(result["sampling"])
    short = [length for length in result["lengths"] if length != result["new"]]
    notes = [
        "steps of " + ", ".join(f"{seconds:.3f}" for seconds in result["steps"]) + " s",
        f"{len(short)} of {len(result['lengths'])} answers ended early",
        "{peak_gib:.1f} GiB allocated; {trained_parameters:,} trained".format(**result),
        *result["notes"],
    ]
    parts = f"{step:.3f} s = sampling {sampling:.3f} + the rest {step - sampling:.3f}"
    return f"{parts}; {tokens_per_second(result):,.0f} answer tokens/s ({'; '.join(notes)})"


def compare(results, floor):
    """As far as the results go, so that a run that is cut off still has its ratios."""
    if "lorafleet" not in results:
        return
    ours = results["lorafleet"]
    peers = {name: tokens_per_second(result) for name, result in results.items() if result is not ours}
    parts = [
        f"{tokens_per_second(ours) / peers[name]:.2f}x {name}" for name in sorted(peers, key=peers.get, reverse=True)
    ]
    if floor:
        parts.append(f"{floor / statistics.median(ours['steps']):.0%} of the floor's speed")
    if parts:
        print(f"  So far, all without vLLM, lorafleet has: {', '.join(parts)}", flush=True)


def run(arguments, folder):
    start = time.monotonic()
    on_gpu = torch.cuda.is_available()
    with workers.started(grpo_trainers.__name__, plan_jobs(arguments, folder)) as group:
        model = model_from(arguments)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        write_prompts(folder / "prompts.jsonl", tokenizer, _MOST_STEPS * arguments.prompts, arguments.prompt)
        step = "{shape}: {prompts} prompts of {prompt} tokens x {answers} answers of {new}".format(**vars(arguments))
        print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, {step}")
        floor = floor_of(transformers.AutoConfig.from_pretrained(model), arguments) if on_gpu else None
        room_gib = torch.cuda.mem_get_info()[0] / 2**30 if on_gpu else 0
        results = {}
        for worker in workers.run_together(group, room_gib, lambda _: True):
            name = worker.job["trainer"]
            print(f"After {time.monotonic() - start:.0f} s, {name}: {describe(worker.result)}", flush=True)
            log = worker.log.read_text(errors="replace")
            # The peers go on without what they cannot compile or record, and are then not at their best.
            for warning in sorted(set(re.findall("Unsloth: .*compile failed.*|skipping cudagraphs.*", log))):
                print(f"  {warning[:200]}")
            if arguments.logs:
                (arguments.logs / f"{name}.log").write_text(log)
            if "error" not in worker.result:
                print_kernels(worker.result.get("kernels", {}))
                results[name] = worker.result
                compare(results, floor)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_arguments(parser)
    parser.set_defaults(shape="qwen3-1.7b")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--prompts", type=int, default=8, help="of a step")
    parser.add_argument("--answers", type=int, default=8, help="of a prompt")
    parser.add_argument("--prompt", type=int, default=256, help="tokens of each prompt")
    parser.add_argument("--new", type=int, default=256, help="tokens of each answer")
    parser.add_argument("--trl-path", help="a folder with a newer TRL than Unsloth takes, for TRL's own jobs")
    parser.add_argument("--timeout", type=float, default=400, help="seconds after which a job is given up")
    parser.add_argument(
        "--profile", action="store_true", help="also print the kernels of a short call of ours to sample"
    )
    parser.add_argument("--logs", type=Path, help="a folder for each trainer's output")
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
