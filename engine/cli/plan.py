"""`lorafleet plan`."""

import functools
import json
import logging
import textwrap
from collections.abc import Sequence

from engine.cli.arguments import settings_from, take_nproc, take_option
from engine.cli.rank import import_quickly, on_first_rank
from engine.cli.spawn import run_on_ranks
from engine.config.schema import RunSettings
from engine.errors import InputError

log = logging.getLogger(__name__)

SUMMARY = "Show the layout and each rank's memory, without loading weights"


def usage() -> str:
    from engine.hardware.data_sheets import GPUS

    return (
        "usage: lorafleet plan [CONFIG.yaml] [--gpus LIST | --nproc N] [--json] [--key value ...]\n\n"
        "It takes the keys of `lorafleet train`. Only --model is needed, and of the model only config.json.\n"
        "Without data, every row is taken to have max_length tokens. If nothing fits, the status is 2.\n\n"
        "  --gpus   GPUs that are elsewhere, in rank order, such as v100-16gb,gtx1070x2. By default, those here,\n"
        "           which are measured. The others are planned from their data sheets:\n"
        f"{textwrap.fill(', '.join(GPUS), 110, initial_indent=' ' * 11, subsequent_indent=' ' * 11)}\n"
        "  --nproc  How many of the GPUs here to use\n"
        "  --json   Print JSON in place of the table"
    )


def run(arguments: Sequence[str]) -> None:
    gpu_names, rest = take_option([word for word in arguments if word != "--json"], "--gpus", is_list=True)
    nproc, rest = take_nproc(rest)
    if gpu_names is not None and nproc:
        raise InputError("--gpus and --nproc are both given. --gpus sets the rank count, as in gtx1070x5.")
    work = functools.partial(_print_plan, settings_from(RunSettings, rest), gpu_names, "--json" in arguments)
    if gpu_names is None:
        run_on_ranks(work, nproc)
    else:
        on_first_rank(work)


def _print_plan(settings: RunSettings, gpu_names: str | None, as_json: bool) -> None:
    """For the GPUs here, the ranks measure and plan as those of a run do."""
    import_quickly("engine.training.loop.train")
    from engine.hardware.profile import gpus_from
    from engine.model.definition import ModelDefinition
    from engine.parallel.launch.accelerate import follow_accelerate
    from engine.parallel.ranks import join
    from engine.planner import report
    from engine.planner.job import Job
    from engine.planner.remedies import check_hardware_keys, make_plan
    from engine.planner.workload import Workload
    from engine.runs.adapter import with_newest
    from engine.training.loop.dataset import Dataset, batch_size_on
    from engine.training.setup.cluster import Machine

    machine = Machine(join()) if gpu_names is None else None
    gpus = machine.gpus if machine else gpus_from(gpu_names or "")
    hardware = follow_accelerate(settings)

    def describe_run() -> tuple[ModelDefinition, Workload]:
        definition = ModelDefinition.from_settings(with_newest(settings), needs_tokenizer=settings.data is not None)
        check_hardware_keys(hardware, definition.spec, gpus)
        for note in definition.notes(settings):
            log.warning("%s", note)
        if settings.data:
            data = Dataset.read(settings, definition)
            return definition, data.workload(data.settle(settings, definition, len(gpus)), definition)
        sides = 2 if settings.objective == "dpo" else 1
        return definition, Workload.assumed(definition.max_length, batch_size_on(len(gpus), settings), sides)

    if machine:
        plan = machine.plan(machine.job(hardware, *machine.ranks.per_node_first(describe_run), settings.optimizer))
    else:
        plan = make_plan(Job(hardware, *describe_run(), tuple(gpus), len(gpus), settings.optimizer))
    if not machine or machine.ranks.rank == 0:
        print(json.dumps(report.as_json(plan)) if as_json else report.describe(plan), flush=True)
