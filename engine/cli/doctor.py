"""`lorafleet doctor`."""

import functools
import logging
from collections.abc import Sequence

from engine.cli.arguments import take_nproc, take_option
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.errors import InputError, TrainingError

SUMMARY = "Check the GPUs, the torch build, the kernels and the links"

_BENCHMARK_SECONDS = 60


def usage() -> str:
    return (
        "usage: lorafleet doctor [--nproc N] [--benchmark [--seconds N]]\n\n"
        "Checks every visible GPU, or a launcher's ranks, and says how to fix each failure.\n"
        "The status is 1 if a check fails.\n\n"
        "  --benchmark  Then train a random model in each mode, and print measured against planned speed and memory\n"
        f"  --seconds    How long to train, over all modes (default {_BENCHMARK_SECONDS})"
    )


def run(arguments: Sequence[str]) -> None:
    nproc, rest = take_nproc([word for word in arguments if word != "--benchmark"])
    seconds, rest = take_option(rest, "--seconds")
    if rest:
        raise InputError(f"{rest[0]}: unexpected argument. `lorafleet doctor --help` lists the flags.")
    if seconds is not None and not ("--benchmark" in arguments and seconds.isdecimal() and len(seconds) < 6):
        raise InputError(f"--seconds: got {seconds!r}. Give a whole number, together with --benchmark.")
    benchmark_seconds = int(seconds or _BENCHMARK_SECONDS) if "--benchmark" in arguments else None
    run_on_ranks(functools.partial(examine_ranks, benchmark_seconds), nproc)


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
    if failures := sum(not finding.fine for finding in findings):
        raise TrainingError(f"{failures} of {len(findings)} checks failed. Each FAIL line has its remedy.")
    if benchmark_seconds is not None:
        import_quickly("engine.diagnostics.benchmark")
        from engine.diagnostics.benchmark import benchmark

        logging.getLogger("engine.training.model").setLevel(
            logging.ERROR
        )  # a plan for each mode would drown the result
        show(f"\nTraining in each mode, for {benchmark_seconds} s in all beside the loading.\n")
        # In one piece, so that no library's output lands inside the table.
        show("\n".join(benchmark(ranks, benchmark_seconds)))
