"""`lorafleet doctor`."""

from collections.abc import Sequence

from engine.cli.arguments import take_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.errors import InputError, TrainingError

SUMMARY = "Check the cards, the torch build, the kernels and the links"


def usage() -> str:
    return (
        "usage: lorafleet doctor [--nproc N]\n\n"
        "Checks every visible GPU, or a launcher's ranks, and says how to fix each failure.\n"
        "The status is 1 if a check fails."
    )


def run(arguments: Sequence[str]) -> None:
    nproc, rest = take_nproc(arguments)
    if rest:
        raise InputError(f"{rest[0]}: unexpected argument. `lorafleet doctor` takes only --nproc.")
    run_on_ranks(examine_ranks, nproc)


def examine_ranks() -> None:
    import_quickly("engine.training.checkup")
    from engine.parallel.ranks import join
    from engine.training.checkup import examine

    ranks = join()
    findings = examine(ranks)
    if ranks.rank == 0:
        print("\n".join(f"{'ok' if finding.fine else 'FAIL':5}{finding.text}" for finding in findings), flush=True)
    ranks.wait()
    if failures := sum(not finding.fine for finding in findings):
        raise TrainingError(f"{failures} of {len(findings)} checks failed. Each FAIL line has its remedy.")
