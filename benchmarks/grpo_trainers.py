"""Times one trainer's whole GRPO steps. benchmarks/grpo.py runs this module as a worker (see workers.py)."""

import itertools
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from benchmarks import trainers, workers

LEARNING_RATE = 1e-5
PROFILED_TOKENS = 16  # the profiler is slow to go through many kernels
_IMPORTS = {
    "lorafleet": ["engine.training.loop.train"],
    "trl": ["trl.trainer.grpo_trainer", "peft"],
    "trl-compiled": ["trl.trainer.grpo_trainer", "peft"],
    "unsloth": ["unsloth", "trl"],
}


class Clock:
    """Keeps the times and the answers' lengths of the steps after the warm-up."""

    def __init__(self, job):
        self.step_ends = []
        self.sampling_ends = []
        self.lengths = []
        self._steps_to_warm_up = job["warm_up_steps"]
        self._start = time.perf_counter()

    def reward(self, completion_ids, **_):
        """It differs within each group, so that no trainer can skip one."""
        if self.step_ends:
            self.sampling_ends.append(time.perf_counter())
            self.lengths += map(len, completion_ids)
        return [sum(ids) % 9973 / 9973 for ids in completion_ids]

    def end_step(self):
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print(f"A step has ended after {time.perf_counter() - self._start:.1f} s")  # shown if the job runs out of time
        self._steps_to_warm_up -= 1
        if self._steps_to_warm_up == 0:
            workers.wait_for_quiet()
        if self._steps_to_warm_up <= 0:
            self.step_ends.append(time.perf_counter())

    def result(self):
        import torch

        return {
            "steps": [end - start for start, end in itertools.pairwise(self.step_ends)],
            "sampling": [end - start for start, end in zip(self.step_ends, self.sampling_ends, strict=False)],
            "lengths": self.lengths,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        }


def lorafleet(job, clock):
    """The whole of `train`. A step is timed from one call of the reward function to the next."""
    from engine.config.schema import Config
    from engine.training.loop.train import run

    def reward(completion_ids):
        rewards = clock.reward(completion_ids)
        clock.end_step()
        return rewards

    # `train` takes reward functions only from files.
    sys.modules["benchmark_reward"] = SimpleNamespace(reward=reward)
    reward_file = Path(job["data"]).with_name("reward.py")
    reward_file.write_text("from benchmark_reward import reward\n")
    config = Config(
        model=job["model"],
        data=job["data"],
        output_dir=job["folder"],
        objective="grpo",
        reward=f"{reward_file}:reward",
        global_batch_size=job["prompts"],
        num_generations=job["answers"],
        max_new_tokens=job["new"],
        max_length=job["length"],
        max_steps=job["warm_up_steps"] + job["timed_steps"],
        learning_rate=LEARNING_RATE,
        lora_r=16,
        lora_alpha=16,
        dtype="bf16",
        quantize="none",
        gpu_memory=job["gib"],
    )
    metrics, model = run(config)
    result = clock.result()

    prompts = [row["prompt"] for row in _rows(job)[: job["prompts"]]]

    def sample(new):
        model.generate(prompts, max_new_tokens=new, temperature=1.0, n=job["answers"])

    start = time.perf_counter()
    sample(job["new"])
    result["sampling"] = [time.perf_counter() - start]
    if job["profile"]:
        result["kernels"] = trainers.kernel_times(lambda: sample(min(job["new"], PROFILED_TOKENS)), 1)
    plan = model.recovery.current
    return result | {
        "trained_parameters": sum(parameter.numel() for parameter in model.adapter_parameters().values()),
        "notes": [
            f"the last step's rows have {metrics[-1]['tokens']:,} tokens",
            f"up to {plan.budget:,} at once, {plan.largest.kept} layers kept",
        ],
    }


def grpo_trainer(job, clock):
    """TRL's GRPOTrainer, which Unsloth has rewritten if it is imported."""
    import datasets
    import torch
    import transformers
    import trl

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.end_step()

    class InGroups(trl.GRPOTrainer):
        """Unsloth shares a prompt only among neighbours, and TRL has shuffled the rows. This favours Unsloth."""

        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            order = inputs["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort()
            by_row = [key for key, value in inputs.items() if torch.is_tensor(value) and value.shape[:1] == order.shape]
            # Some of them are on the host.
            return inputs | {key: inputs[key][order.to(inputs[key].device)] for key in by_row}

    is_unsloth = job["trainer"] == "unsloth"
    model = trainers.peer_model(job)
    model.warnings_issued = {}  # older versions of TRL expect it
    rows = job["prompts"] * job["answers"]
    rows_at_once = min(job["rows_at_once"], rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    # Prompts have the stop token in them, so Unsloth would not let it be the padding too.
    tokenizer.pad_token = tokenizer.unk_token or tokenizer.pad_token
    # Stop and padding tokens would shorten an answer, and a new shape might be compiled within a timed step.
    settings = {"generation_kwargs": {"suppress_tokens": sorted(tokenizer.get_added_vocab().values())}}
    if is_unsloth:
        # Its own estimate of the memory cuts the batch into so many parts that it no longer shares the prompts.
        settings |= {"unsloth_grpo_mini_batch": 1, "max_prompt_length": None}
        passes = _watch_training_passes(model)
    else:
        # Then the adapters need no casts, which is PEFT's faster way.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    if job["trainer"] == "trl":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile its attention for each new length
    if job["trainer"] == "trl-compiled":
        settings["cache_implementation"] = "static"
    config = trl.GRPOConfig(
        output_dir=job["folder"],
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=rows // rows_at_once,
        num_generations=job["answers"],
        max_completion_length=job["new"],
        max_steps=job["warm_up_steps"] + job["timed_steps"],
        temperature=1.0,
        top_k=0,
        beta=0.0,
        loss_type="dapo",
        mask_truncated_completions=False,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        torch_empty_cache_steps=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = (InGroups if is_unsloth else trl.GRPOTrainer)(
        model=model,
        reward_funcs=[clock.reward],
        args=config,
        train_dataset=datasets.Dataset.from_list(_rows(job)),
        processing_class=tokenizer,
        callbacks=[Callback()],
    )
    if job["trainer"] == "trl-compiled":
        trainer.generation_config.disable_compile = False  # TRL has no setting for it
    trainer.train()
    last = [line for line in trainer.state.log_history if "grad_norm" in line][-1]
    notes = [f"TRL {trl.__version__}", f"{rows_at_once} rows at once", f"gradient norm {float(last['grad_norm']):.2g}"]
    if is_unsloth:
        notes += [f"its last training pass had {passes[-1] if passes else 0:,} tokens", *_unsloth_graphs(model)]
    return clock.result() | {"trained_parameters": trainers.trained_parameters(model), "notes": notes}


def _watch_training_passes(model):
    """A list that gets each pass's count of tokens, which shows whether prompts were shared."""
    import torch

    counts = []

    def count(_, arguments):
        if torch.is_grad_enabled():
            counts.append(arguments[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(count)
    return counts


def _unsloth_graphs(model):
    """Unsloth goes on in silence if it cannot record its decoding, and is then not at its best."""
    states = [vars(module).get("_unsloth_decode_graphs") for module in model.modules()]
    notes = [state.disabled or f"{state.replays:,} decoding steps in CUDA graphs" for state in states if state]
    return notes or ["no CUDA graphs"]


def _rows(job):
    return [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]


def measure(job):
    run = lorafleet if job["trainer"] == "lorafleet" else grpo_trainer
    return run(job, Clock(job))


if __name__ == "__main__":
    workers.serve(_IMPORTS, measure)
