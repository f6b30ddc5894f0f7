"""Times configs/dpo.yaml on preference pairs, beside TRL's and Unsloth's DPOTrainer on the same token ids.

lorafleet trains on the whole file, held to 12 GiB. The peers have the whole GPU, and try several settings. Speeds are
over the same few steps after the first, count no padding, and include the reference model's pass. They count a pair's
prompt twice for every trainer, although lorafleet computes it once.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workers import run_jobs, serve

CONFIG = Path("configs/dpo.yaml")
BATCH = 8
# Pairs in a micro-batch, and whether activations are recomputed.
PEER_SETTINGS = [(1, True), (4, True), (2, False)]
_IMPORTS = {
    "lorafleet": ["engine.training.loop.train"],
    "trl": ["trl.trainer.dpo_trainer"],
    "unsloth": ["unsloth", "trl"],
}


def lorafleet(job):
    import torch

    from engine.config.read import read_config
    from engine.training.loop.dataset import Dataset
    from engine.training.loop.train import run

    flags = {"model": job["model"], "data": job["data"], "output_dir": job["folder"], "shuffle": False}
    config = read_config(CONFIG, [f"--{key}={value}" for key, value in flags.items()])
    metrics, model = run(config)
    timed = metrics[1 : job["steps"]]
    pairs = Dataset.read(config, model.definition).train
    start = time.perf_counter()
    for step in range(1, job["steps"]):
        model.logprobs(pairs[step * BATCH : (step + 1) * BATCH])
    seconds = time.perf_counter() - start + sum(line["tokens"] / line["tokens_per_second"] for line in timed)
    plan = model.recovery.current
    setting = f"all {len(metrics)} steps; planned {plan.memory.peak / 2**30:.1f} GiB, {plan.largest.kept} layers kept"
    return [(setting, seconds, torch.cuda.max_memory_reserved(), metrics[0]["loss"])]


def peer(job):
    return [_peer_run(job, *setting) for setting in PEER_SETTINGS]


def measure(job):
    """Each run is its setting in words, its seconds, its reserved bytes and its first loss."""
    runs = lorafleet(job) if job["trainer"] == "lorafleet" else peer(job)
    return {"runs": runs}


def _peer_run(job, pairs, recompute):
    import datasets
    import torch
    import transformers
    import trl

    from benchmarks.trainers import peer_model

    step_ends = []
    on_gpu = torch.cuda.is_available()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if on_gpu:
                torch.cuda.synchronize()
            step_ends.append(time.perf_counter())

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

        def _get_train_sampler(self, *_, **__):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    gc.collect()
    torch.cuda.empty_cache()
    if not recompute:
        kind = "none"
    elif job["trainer"] == "unsloth":
        kind = "offload"
    else:
        kind = "all"
    model = peer_model(job | {"quantize": "nf4", "recompute": kind, "dropout": 0.0, "length": 1024})
    model.warnings_issued = {}  # older versions of TRL expect it
    settings = trl.DPOConfig(
        output_dir=job["folder"],
        per_device_train_batch_size=pairs,
        gradient_accumulation_steps=BATCH // pairs,
        max_steps=job["steps"],
        learning_rate=5e-6,
        bf16=on_gpu,
        gradient_checkpointing=recompute,
        max_length=1024,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(json.loads(Path(job["ids"]).read_text()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    trainer = Trainer(model=model, args=settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()])
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    trainer.train()
    setting = f"{pairs} x {BATCH // pairs} pairs, {'checkpointed' if recompute else 'nothing recomputed'}"
    return (
        setting,
        step_ends[-1] - step_ends[0],
        torch.cuda.max_memory_reserved(),
        float(trainer.state.log_history[0]["loss"]),
    )


def as_trl_row(pair):
    """A pair's token ids, under the column names of both older and newer versions of TRL."""
    start = min(int((row.labels != -100).argmax()) for row in pair)
    chosen, rejected = (row.input_ids.tolist() for row in pair)
    parts = {"prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}
    return {f"{name}{suffix}": ids for name, ids in parts.items() for suffix in ("_ids", "_input_ids")}


def main():
    import torch
    import transformers

    import engine
    from benchmarks.shapes import add_model_arguments, model_from
    from engine.config.read import read_config

    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("data", help="preference pairs, such as LLaMA-Factory's dpo_en_demo.json")
    parser.add_argument("--trainers", nargs="+", choices=_IMPORTS, default=list(_IMPORTS))
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--unsloth-python", default=sys.executable, help="a Python with Unsloth and the TRL that it pins"
    )
    arguments = parser.parse_args()
    model = model_from(arguments).resolve()
    torch.cuda.empty_cache()
    length = read_config(CONFIG, ["--data", arguments.data]).max_length
    pairs = engine.read_examples(arguments.data, transformers.AutoTokenizer.from_pretrained(model), length)
    tokens = sum(len(row) for pair in pairs[BATCH : BATCH * arguments.steps] for row in pair)
    print(f"{len(pairs)} pairs; {tokens:,} tokens are timed")
    print("| Trainer | Setting | Tokens/s | Reserved GiB | First loss |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ids.json").write_text(json.dumps(list(map(as_trl_row, pairs))))
        common = {"model": str(model), "data": arguments.data, "ids": f"{folder}/ids.json", "steps": arguments.steps}
        jobs = [common | {"trainer": name, "folder": f"{folder}/{name}"} for name in arguments.trainers]
        jobs = [job | {"python": arguments.unsloth_python} if job["trainer"] == "unsloth" else job for job in jobs]
        for result in run_jobs("benchmarks.dpo", jobs):
            if "error" in result:
                print(f"| {result['trainer']} | failed: {result['error']} |", flush=True)
            for setting, seconds, reserved, loss in result.get("runs", ()):
                cells = f"{tokens / seconds:,.0f} | {reserved / 2**30:.1f} | {loss:.4f}"
                print(f"| {result['trainer']} | {setting} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        serve(_IMPORTS, measure)
    else:
        main()
