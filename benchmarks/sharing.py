"""Times the training pass with shared prompts and without, on the same rows, and holds both gradients to fp32's.

Only rows that stand next to each other share. So the side without sharing has the rows in another order, in which
neighbours have different prompts. Each side has the plan that `train` would make for such rows. DPO's reference is the
model itself, and then its gradient does not depend on which answers are paired.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import engine
from benchmarks.memory import checkpoint
from benchmarks.sampling import seconds_of, then_free
from benchmarks.shapes import SHAPES
from benchmarks.trainers import kernel_times, print_kernels
from engine.data.example import IGNORED
from engine.data.packing import rows_of
from engine.planner.data_workloads import of_answers
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model

WARM_UP_PASSES = 3  # CUDA graphs are recorded only for shapes that come again
REPEATS = 3


class Side(NamedTuple):
    batch: list
    workload: Workload


class Case(NamedTuple):
    title: str
    shared: Side
    repeated: Side
    loss: Callable  # of the log-probabilities, the batch's item, and each row's log-probabilities before training


class Result(NamedTuple):
    seconds: float
    scoring_seconds: float
    gradient: torch.Tensor


def random_answers(prompts, prompt, answers, new, vocab):
    """For each prompt, its rows."""
    generator = np.random.default_rng(0)

    def row(start):
        answer = generator.integers(3, vocab, new)
        return engine.Example(np.concatenate([start, answer]), np.concatenate([np.full(prompt, IGNORED), answer]))

    return [[row(start) for _ in range(answers)] for start in generator.integers(3, vocab, (prompts, prompt))]


def grpo_case(options, spec):
    by_prompt = random_answers(options.prompts, options.prompt, options.answers, options.new, spec.vocab)
    rows = [row for answers in by_prompt for row in answers]
    interleaved = [row for each_prompts in zip(*by_prompt, strict=True) for row in each_prompts]
    advantages = dict(zip(rows, np.random.default_rng(0).normal(size=len(rows)).tolist(), strict=True))

    def loss(logprobs, row, _):
        ratio = (logprobs - logprobs.detach()).exp()
        return -torch.minimum(ratio * advantages[row], ratio.clamp(0.8, 1.2) * advantages[row]).sum()

    workload = of_answers([options.prompt] * options.prompts, options.prompts, options.answers, options.new, spec)
    title = "GRPO, {prompts} prompts of {prompt} tokens x {answers} answers of {new}".format(**vars(options))
    return Case(title, Side(rows, workload), Side(interleaved, Workload.of([*map(len, rows)], len(rows))), loss)


def dpo_case(options, spec):
    pairs = [*map(tuple, random_answers(options.pairs, options.pair_prompt, 2, options.new, spec.vocab))]
    crossed = [(chosen, pairs[number - 1][1]) for number, (chosen, _) in enumerate(pairs)]

    def loss(logprobs, pair, before):
        chosen, rejected = (each.sum() - before[row] for each, row in zip(logprobs, pair, strict=True))
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))

    workload = Workload.of([sum(map(len, pair)) for pair in pairs], len(pairs), group=2)
    title = "DPO, {pairs} pairs with prompts of {pair_prompt} tokens and answers of {new}".format(**vars(options))
    return Case(title, Side(pairs, workload.sharing(options.pair_prompt)), Side(crossed, workload), loss)


def prepare(setup, side, loss):
    """The model with a random adapter, and what runs its training pass."""
    model = load_model(setup, plan_model(setup, side.workload), fetch_weights(setup))
    torch.manual_seed(0)
    for name, parameter in model.adapter_parameters().items():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    before = {}
    for group, logprobs in zip(side.batch, model.logprobs(side.batch), strict=True):
        values = logprobs if isinstance(group, tuple) else (logprobs,)
        before |= {row: each.sum().item() for row, each in zip(rows_of(group), values, strict=True)}

    def training_pass():
        model.forward_backward(side.batch, lambda logprobs, group: loss(logprobs, group, before))

    return model, training_pass


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.adapter_parameters().values()]).cpu()


def fp32_gradient(setup, case):
    in_fp32 = check_setup(setup.settings.model_copy(update={"dtype": "fp32"}))
    model, training_pass = prepare(in_fp32, case.repeated, case.loss)
    training_pass()
    return gradient_of(model)


def measure(setup, side, loss, is_profiled):
    model, training_pass = prepare(setup, side, loss)
    optimizer = engine.Optimizer(model, learning_rate=0.0)
    for _ in range(WARM_UP_PASSES):
        training_pass()
        optimizer.step()
    sizes = []
    replays = model.decoder.graph_replays
    with model.decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0].ids))):
        seconds = statistics.median(seconds_of(training_pass)[0] for _ in range(REPEATS))
    replays = model.decoder.graph_replays - replays
    gradient = gradient_of(model) / REPEATS
    scoring_seconds, _ = seconds_of(lambda: model.logprobs(side.batch))
    print(
        f"  {sum(sizes) // REPEATS:,} tokens: training pass {seconds:.3f} s, logprobs {scoring_seconds:.3f} s",
        f"({len(sizes) // REPEATS} micro-batches of up to {max(sizes):,}, {replays // REPEATS} in CUDA graphs;",
        f"{model.recovery.current.largest.kept} layers kept)",
        flush=True,
    )
    if is_profiled:
        print_kernels(kernel_times(training_pass, 1))
    return Result(seconds, scoring_seconds, gradient)


def compare(setup, case, is_profiled):
    print(case.title)
    repeated = then_free(measure(setup, case.repeated, case.loss, is_profiled=False))
    shared = then_free(measure(setup, case.shared, case.loss, is_profiled))
    print(
        f"  Sharing makes the training pass {repeated.seconds / shared.seconds:.2f}x as fast, and logprobs",
        f"{repeated.scoring_seconds / shared.scoring_seconds:.2f}x.",
        flush=True,
    )
    exact = then_free(fp32_gradient(setup, case))
    errors = [((side.gradient - exact).norm() / exact.norm()).item() for side in (shared, repeated)]
    print("  Against fp32 without sharing, the gradient errs by {:.1e} with it, and {:.1e} without.".format(*errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, metavar="SHAPE", default="qwen3-1.7b")
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoint is kept")
    parser.add_argument("--prompts", type=int, default=4, help="GRPO's, 2 or more")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens of each of those")
    parser.add_argument("--answers", type=int, default=8, help="of each of those")
    parser.add_argument("--pairs", type=int, default=16, help="DPO's, 3 or more")
    parser.add_argument("--pair-prompt", type=int, default=1024, help="tokens of each pair's prompt")
    parser.add_argument("--new", type=int, default=256, help="tokens of each answer")
    parser.add_argument("--profile", action="store_true", help="also print the kernels of the passes that share")
    options = parser.parse_args()
    length = max(options.prompt, options.pair_prompt) + options.new
    setup = check_setup(model_settings(checkpoint(options.shape, options.models), max_length=length))
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{name}, torch {torch.__version__}, {options.shape}")
    for make_case in (grpo_case, dpo_case):
        compare(setup, make_case(options, setup.definition.spec), options.profile)


if __name__ == "__main__":
    main()
