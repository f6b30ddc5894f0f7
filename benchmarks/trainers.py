"""Times one trainer's whole optimizer steps. The other benchmarks run this module as a worker (see workers.py)."""

import json
import math
import statistics
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import workers

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# Named as parameters, both stacks get the same rank. For `gate_proj` and `up_proj`, PEFT would double it.
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_IMPORTS = {
    "lorafleet": ["engine.training.loop.train"],
    "lorafleet-checkout": ["engine"],  # another version's modules may have other names
    "unsloth": ["unsloth"],
    "liger": ["liger_kernel.transformers", "peft"],
    "peft": ["peft"],
    "fuse": ["peft", "engine.interop.fuse"],
}
_WARM_UP_STEPS = 3


def lorafleet_step(job):
    """Returns a function that makes one step, and facts for the result."""
    import engine

    model = engine.load(
        job["model"],
        lora=engine.Lora(r=16, dropout=job["dropout"], **_expert_targets(job)),
        quantize=job["quantize"],
        dtype="bf16",
        recompute=job["recompute"],
        max_length=job["length"],
        parallel=job.get("parallel", "auto"),
        gpu_memory=job.get("gpu_memory", "auto"),
    )
    optimizer = engine.Optimizer(model, learning_rate=1e-4)
    facts = {"trained_parameters": sum(parameter.numel() for parameter in model.adapter_parameters().values())}
    if job["recompute"] == "auto":
        plan = model.plan.ranks[model.ranks.rank]
        facts["plan"] = f"up to {plan.budget:,} tokens at once, {plan.usual.kept} layers kept"
        facts["plan"] += f", {plan.usual.offloaded} offloaded"

    def step(ids):
        loss = model.forward_backward([engine.Example(row) for row in ids])
        optimizer.step()
        return loss

    return step, facts


def _expert_targets(job):
    return {"target_parameters": EXPERTS} if job.get("adapts_experts") else {}


def peer_step(job, model):
    import torch

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0.0, fused=True)
    facts = {"trained_parameters": trained_parameters(model), "rows_at_once": job["rows"]}

    def accumulate(ids):
        optimizer.zero_grad()
        total = 0
        for part in ids.cuda().split(facts["rows_at_once"]):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=part, labels=part, use_cache=False).loss * (len(part) / len(ids))
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return total

    def step(ids):
        """A peer that cannot hold the whole batch accumulates over the largest part that it can."""
        while True:
            try:
                return accumulate(ids)
            except torch.OutOfMemoryError:
                if facts["rows_at_once"] == 1:
                    raise
                facts["rows_at_once"] //= 2

    return step, facts


def trained_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def peer_model(job):
    return _unsloth_model(job) if job["trainer"].startswith("unsloth") else _peft_model(job)


def _unsloth_model(job):
    import torch
    from unsloth import FastLanguageModel

    checkpointing = {"none": False, "all": True, "offload": "unsloth"}[job["recompute"]]
    model, _ = FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=job["length"],
        dtype=torch.bfloat16,
        load_in_4bit=job["quantize"] == "nf4",
        use_gradient_checkpointing=checkpointing,
        load_in_fp8=job["quantize"] == "fp8",
    )
    return FastLanguageModel.get_peft_model(
        model,
        r=16,
        lora_alpha=16,
        lora_dropout=job["dropout"],
        target_modules=job.get("targets", TARGETS),
        use_gradient_checkpointing=checkpointing,
        **_expert_targets(job),
    )


def _peft_model(job):
    import peft
    import torch
    import transformers

    loader = transformers.AutoModelForCausalLM
    if job["trainer"] == "liger":
        from liger_kernel.transformers import AutoLigerKernelForCausalLM as loader
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = loader.from_pretrained(
        job["model"],
        dtype=torch.bfloat16,
        device_map={"": 0 if torch.cuda.is_available() else "cpu"},
        quantization_config=nf4 if job["quantize"] == "nf4" else None,
    )
    if job["recompute"] != "none":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=16, lora_alpha=16, lora_dropout=job["dropout"], target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    if job["trainer"] == "fuse":
        import engine

        engine.fuse(model)
    return model


def measure(job):
    import torch

    is_ours = job["trainer"].startswith("lorafleet")
    if "data" in job:
        return lorafleet_run(job) if is_ours else unsloth_run(job)
    if is_ours:
        step, facts = lorafleet_step(job)
    else:
        model = peer_model(job).train()
        step, facts = peer_step(job, model)
    generator = torch.Generator().manual_seed(0)
    times = []
    losses = []
    for number in range(_WARM_UP_STEPS + job["steps"]):
        ids = torch.randint(3, 32000, (job["rows"], job["length"]), generator=generator)
        if number == _WARM_UP_STEPS:
            _end_warm_up(job)
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        losses.append(step(ids))
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    result = facts | {
        "tokens_per_second": ids.numel() / statistics.median(times[_WARM_UP_STEPS:]),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "first_loss": losses[0].item(),
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "last_loss": losses[-1].item(),
        "kernels": kernel_times(lambda: step(ids), 4) if job.get("profile") else {},
    }
    if not is_ours and job.get("counts_routing"):
        result["expert_tokens"] = expert_tokens(model, ids)
    return result


def expert_tokens(model, ids):
    """For each layer of a peer's model, how many of these tokens each expert gets."""
    import torch

    counts = {}

    def count(experts, arguments, keywords):
        tensors = [each for each in (*arguments, *keywords.values()) if torch.is_tensor(each)]
        choices = next(tensor for tensor in tensors if not tensor.is_floating_point())
        counts[experts] = choices.flatten().bincount(minlength=experts.num_experts).tolist()

    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.register_forward_pre_hook(count, with_kwargs=True)
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.autocast("cuda", torch.bfloat16):
            model(input_ids=ids.to(model.device), labels=ids.to(model.device), use_cache=False)
    except Exception:  # the timing is worth keeping without the counts
        traceback.print_exc()
    return list(counts.values())


def _end_warm_up(job):
    if job.get("is_timed", True):
        workers.wait_for_quiet()


def kernel_times(work, repeats):
    """Mean milliseconds on the GPU, by the kernel's name."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if event.device_time_total]
    return {event.key: event.device_time_total / 1000 / repeats for event in events}


def print_kernels(milliseconds):
    """The longest of those that `kernel_times` gives."""
    for name, own in Counter(milliseconds).most_common(16):
        print(f"  {own:8.2f} ms  {name[:100]}")
    if milliseconds:
        print(f"  {sum(milliseconds.values()):8.2f} ms  in all", flush=True)


def lorafleet_run(job):
    """`engine.train` on a file of token ids. The clock watches metrics.jsonl, so it counts all that the loop does."""
    import safetensors

    import engine

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        metrics = Path(folder, "metrics.jsonl")
        has_ended = threading.Event()

        def end_of_warm_up():
            while not has_ended.wait(0.005):
                if metrics.exists() and metrics.read_text().count("\n") >= _warm_up_steps(job):
                    return metrics.stat().st_mtime

        start = pool.submit(end_of_warm_up)
        config = {key: job[key] for key in ("model", "data", "quantize", "gpu_memory") if key in job}
        try:
            history = engine.train(config | {"output_dir": folder, "global_batch_size": job["rows"], "shuffle": False})
        finally:
            has_ended.set()
        with safetensors.safe_open(Path(folder, "adapter_model.safetensors"), "pt") as adapter:
            sizes = [math.prod(adapter.get_slice(name).get_shape()) for name in adapter.offset_keys()]
        result = _run_result(job, metrics.stat().st_mtime - start.result(), [line["loss"] for line in history])
    return result | {"trained_parameters": sum(sizes)}


def unsloth_run(job):
    """TRL's SFTTrainer as Unsloth sets it up, on the same rows in the same order."""
    import datasets
    import torch
    import transformers
    import trl

    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            if len(step_ends) + 1 == _warm_up_steps(job):
                _end_warm_up(job)
            step_ends.append(time.perf_counter())
            if "step_1_file" in job:
                Path(job["step_1_file"]).write_text("step 1\n")

    class InOrder(trl.SFTTrainer):
        def _get_train_sampler(self, *_, **__):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            per_device_train_batch_size=job["rows"],
            gradient_accumulation_steps=1,
            num_train_epochs=1,
            learning_rate=2e-4,
            optim="adamw_torch_fused",
            bf16=True,
            max_length=job["length"],
            logging_steps=1,
            gradient_checkpointing=False,
            padding_free=job.get("padding_free"),
            report_to="none",
            save_strategy="no",
            dataset_num_proc=1,
            warmup_steps=0,
        )
        rows = datasets.Dataset.from_list([json.loads(line) for line in Path(job["data"]).read_text().splitlines()])
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
        model = _unsloth_model(job)
        facts = {"trained_parameters": trained_parameters(model)}
        trainer = InOrder(
            model=model,
            args=settings,
            train_dataset=rows,
            processing_class=tokenizer,
            callbacks=[Clock()],
        )
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    # Unsloth pads after all if the model cannot do without.
    facts["padding_free"] = bool(trainer.args.padding_free)
    return facts | _run_result(job, step_ends[-1] - step_ends[_warm_up_steps(job) - 1], losses)


def _warm_up_steps(job):
    return job.get("warm_up_steps", _WARM_UP_STEPS)


def _run_result(job, seconds, losses):
    import torch

    timed = Path(job["data"]).read_text().splitlines()[_warm_up_steps(job) * job["rows"] :]
    return {
        "tokens_per_second": sum(len(json.loads(line)["input_ids"]) for line in timed) / seconds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "first_loss": losses[0],
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "last_loss": losses[-1],
    }


def add_step_arguments(parser):
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after three to warm up")


def run_jobs(jobs, arguments, model):
    common = {key: getattr(arguments, key) for key in ("rows", "length", "dropout", "steps")}
    common["model"] = str(model.resolve())
    return workers.run_jobs(__name__, [common | job for job in jobs])


if __name__ == "__main__":
    workers.serve(_IMPORTS, measure)
