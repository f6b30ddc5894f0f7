"""`lorafleet doctor`."""

import functools
import logging
from collections.abc import Sequence

from engine.cli.arguments import add_option, read_count, read_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.config.flags import FlagParser
from engine.errors import InputError, TrainingError

SUMMARY = "Check the GPUs, the torch build, the kernels and the links"

_BENCHMARK_SECONDS = 60


def parser() -> FlagParser:
    parser = FlagParser(
        "lorafleet doctor [--nproc N] [--benchmark [--seconds N]]",
        "Checks every visible GPU, or a launcher's ranks, and says how to fix each failure.\n"
        "The status is 1 if a check fails.",
    )
    add_option(parser, "--nproc", "N", "How many ranks to start; by default one for each visible GPU")
    parser.add_argument(
        "--benchmark",
        action="store_true",
        help="Then train a random model in each mode, and print measured against planned speed and memory",
    )
    add_option(parser, "--seconds", "N", f"How long to train, over all modes (default {_BENCHMARK_SECONDS})")
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    nproc = read_nproc(options)
    remedy = "Give a whole number, together with --benchmark"
    seconds = read_count(options.seconds, "--seconds", range(10**5), remedy)
    if seconds is not None and not options.benchmark:
        raise InputError(f"--seconds: got '{seconds}'. {remedy}.")
    if seconds is None and options.benchmark:
        seconds = _BENCHMARK_SECONDS
    run_on_ranks(functools.partial(examine_ranks, seconds), nproc)


def examine_ranks(benchmark_seconds: int | None = None) -> None:
    import_quickly("engine.diagnostics.checkup")
    from engine.diagnostics.checkup import examine
    from engine.parallel.ranks import join

    ranks = join()

    def show(text: str) -> None:
        if ranks.rank == 0:
            print(text, flush=True)

    findings = examine(ranks)
    show("\n".join(f"{'ok' if finding.fine else 'FAIL':5}{finding.text}" for finding in findings))
    ranks.wait()
    failures = [finding for finding in findings if not finding.fine]
    if failures:
        raise TrainingError(f"{len(failures)} of {len(findings)} checks failed. Each FAIL line has its remedy.")
    if benchmark_seconds is not None:
        import_quickly("engine.diagnostics.benchmark")
        from engine.diagnostics.benchmark import benchmark

        # Logging the plan of each mode would bury the result.
        logging.getLogger("engine.training.load").setLevel(logging.ERROR)
        show(f"\nTraining in each mode, for {benchmark_seconds} s in all, not counting the loading.\n")
        # In one piece, so that no library's output lands inside the table.
        show("\n".join(benchmark(ranks, benchmark_seconds)))
