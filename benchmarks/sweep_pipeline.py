"""How much of the time a pipeline's stages idle, with one adapter and with a sweep of several.

It runs the real training loop and schedule on CPU ranks, with the optimizer's steps and their collectives. The stages
are stand-ins: a tiny model whose every forward and backward sleeps until it has taken a fixed time. So it shows the
schedule, and not a GPU's speed. All else counts as idle. The first two steps and the last are left out, since a long
run has its imports and its last checkpoint only once. Other work on the CPU slows the collectives, and adds idle time.
With the defaults it takes about 13 minutes.
"""

import argparse
import functools
import io
import json
import logging
import os
import random
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import engine
from engine.cli.spawn import run_on_ranks
from engine.diagnostics.random_model import write_random_model
from engine.parallel.modes import pipeline
from engine.parallel.modes.pipeline_schedule import StagePass
from engine.parallel.ranks import join
from engine.training.model import Model

VOCAB = 64
ROW_TOKENS = 8
WARM_UP_STEPS = 2


def timed_stages(forward_seconds, backward_seconds):
    """Returns the list that gets each pass's start, end and direction."""
    passes = []

    @contextmanager
    def lasting(seconds, is_forward):
        start = time.monotonic()
        yield
        time.sleep(max(start + seconds - time.monotonic(), 0))
        passes.append((start, start + seconds, is_forward))

    class TimedPass(StagePass):
        def forward(self):
            with lasting(forward_seconds, True):
                return super().forward()

        def backward(self):
            with lasting(backward_seconds, False):
                return super().backward()

    pipeline.StagePass = TimedPass
    return passes


def idle_share(config, adapters, forward_seconds, backward_seconds):
    passes = timed_stages(forward_seconds, backward_seconds)
    with redirect_stdout(io.StringIO()):  # the sweep prints its table
        engine.train(config | {"sweep": {"seed": list(range(adapters))}})
    by_stage = join().gather(passes)
    entries = [start for start, _, is_forward in by_stage[0] if is_forward]
    in_a_step = adapters * config["global_batch_size"]
    assert len(entries) == config["max_steps"] * in_a_step
    first = entries[WARM_UP_STEPS * in_a_step]
    last = entries[-in_a_step]
    busy = sum(max(min(end, last) - max(start, first), 0) for own in by_stage for start, end, _ in own)
    return 1 - busy / len(by_stage) / (last - first)


def measure(arguments, folder):
    logging.getLogger("engine").setLevel(logging.ERROR)
    Model.check_memory = lambda _: None  # whose passes are not the schedule's
    config = {
        "model": folder / "model",
        "data": folder / "rows.jsonl",
        "cache_dir": folder / "cache",
        "parallel": "pipeline",
        "micro_batch_tokens": ROW_TOKENS,
        "global_batch_size": arguments.micro_batches,
        "max_steps": WARM_UP_STEPS + arguments.steps + 1,
    }
    lines = [f"| Backward / forward | {' | '.join(f'{count} at once' for count in arguments.adapters)} |"]
    for ratio in arguments.ratios:
        shares = []
        for count in arguments.adapters:
            own = config | {"output_dir": folder / f"{ratio}-{count}"}
            shares.append(idle_share(own, count, arguments.forward, ratio * arguments.forward))
        lines.append(f"| {ratio:g} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    if join().rank == 0:
        print(f"Idle time of {arguments.stages} stand-in stages, {arguments.micro_batches} micro-batches a step")
        print(*lines, sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, default=8, help="in each adapter's step")
    parser.add_argument("--adapters", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=3, help="that are measured")
    parser.add_argument("--forward", type=float, default=0.4, help="seconds")
    parser.add_argument(
        "--ratios", type=float, nargs="+", default=[1, 2], help="of backward to forward: 1, or 2 with recomputation"
    )
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").mkdir()
        write_random_model(folder / "model", hidden=128, vocab=VOCAB)
        rows = [generator.choices(range(VOCAB), k=ROW_TOKENS) for _ in range(arguments.micro_batches)]
        (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        run_on_ranks(functools.partial(measure, arguments, folder), arguments.stages)


if __name__ == "__main__":
    main()
