"""Times the training pass on real conversations, with and without skipping the tokens that nothing reads.

Only the answers are trained on. It also prints the kernels of a pass that skips.
"""

import argparse
import statistics
from unittest.mock import patch

import engine
from benchmarks.sampling import seconds_of
from benchmarks.shapes import add_model_arguments, model_from
from benchmarks.trainers import kernel_times, print_kernels
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model

ROUNDS = 4  # the first compiles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of conversations")
    add_model_arguments(parser)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--gpu-memory", default="auto")
    arguments = parser.parse_args()
    settings = model_settings(model_from(arguments), train_embeddings="none", gpu_memory=arguments.gpu_memory)
    setup = check_setup(settings)
    rows = list(engine.read_examples(arguments.data, setup.definition.tokenizer)[: arguments.rows])
    model = load_model(setup, plan_model(setup, Workload.of([*map(len, rows)], len(rows))), fetch_weights(setup))

    def training_pass():
        model.forward_backward(rows)
        model.trainable.clear_gradient()

    skipping = []
    not_skipping = []
    for _ in range(ROUNDS):
        skipping.append(seconds_of(training_pass)[0])
        with patch("engine.model.micro_batch.MOST_NEEDED_SHARE", 0):
            not_skipping.append(seconds_of(training_pass)[0])
    tokens = sum(map(len, rows))
    share = sum(row.target_count for row in rows) / tokens
    ours = statistics.median(skipping[1:])
    plain = statistics.median(not_skipping[1:])
    print(f"{arguments.shape}: {tokens:,} tokens, {share:.0%} trained on; {model.decoder.graph_replays} graph replays")
    print(f"{ours:.3f} s against {plain:.3f} s without skipping: {plain / ours:.3f}x as fast")
    print_kernels(kernel_times(training_pass, 1))


if __name__ == "__main__":
    main()
