"""`lorafleet plan`."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from engine.cli.arguments import add_config_file, add_option, read_nproc
from engine.cli.rank import import_quickly, on_first_rank
from engine.cli.spawn import run_on_ranks
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.schema import RunSettings
from engine.errors import InputError
from engine.hardware.data_sheets import GPUS

log = logging.getLogger(__name__)

SUMMARY = "Show the layout and each rank's memory, without loading weights"


def parser() -> FlagParser:
    parser = FlagParser(
        "lorafleet plan [CONFIG.yaml] [--gpus LIST | --nproc N] [--json] [--key value ...]",
        "It takes the keys of `lorafleet train`. Only --model is needed, and of the model only config.json.\n"
        "Without data, every row is taken to have max_length tokens. If nothing fits, the status is 2.",
        RunSettings,
    )
    add_config_file(parser)
    add_option(
        parser,
        "--gpus",
        "LIST",
        "GPUs to plan for from their data sheets, in rank order, such as v100-16gb,gtx1070x2. By default, this "
        f"cluster's GPUs are measured. The names: {', '.join(GPUS)}",
    )
    add_option(parser, "--nproc", "N", "How many of this cluster's GPUs to use")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table")
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    gpu_names = ",".join(options.gpus) if options.gpus else None
    nproc = read_nproc(options)
    if gpu_names is not None and nproc:
        raise InputError("--gpus and --nproc are both given. --gpus sets the rank count, as in gtx1070x5.")
    settings = from_file(RunSettings, options.config, options.keys)
    work = functools.partial(_print_plan, settings, gpu_names, options.json)
    if gpu_names is None:
        run_on_ranks(work, nproc)
    else:
        on_first_rank(work)


def _print_plan(settings: RunSettings, gpu_names: str | None, as_json: bool) -> None:
    """Without `gpu_names`, the ranks measure their own GPUs and plan exactly as a run would."""
    import_quickly("engine.training.loop.train")
    from engine.config.sweep import combinations
    from engine.hardware.profile import gpus_from
    from engine.model.definition import ModelDefinition
    from engine.objectives.registry import choose_objective
    from engine.parallel.launch.accelerate import follow_accelerate
    from engine.parallel.ranks import join
    from engine.planner import description
    from engine.planner.job import Job
    from engine.planner.remedies import check_hardware_keys, make_plan
    from engine.planner.sampling import SamplingLoad
    from engine.planner.workload import Workload
    from engine.runs.adapter import with_newest
    from engine.training.loop.dataset import Dataset, batch_size_on
    from engine.training.setup.cluster import Cluster

    runs = list(combinations(settings).values()) or [settings]
    settings = runs[0]
    cluster = Cluster.detect(join()) if gpu_names is None else None
    gpus = cluster.gpus if cluster else gpus_from(gpu_names or "")
    hardware = follow_accelerate(settings)

    def describe_runs() -> tuple[list[ModelDefinition], Workload, SamplingLoad | None]:
        definition = ModelDefinition.from_settings(with_newest(settings), needs_tokenizer=settings.data is not None)
        check_hardware_keys(hardware, definition.spec, gpus)
        for note in definition.notes(settings):
            log.warning("%s", note)
        definitions = [definition, *map(definition.with_adapters, runs[1:])]
        if not settings.data:
            objective = choose_objective(settings, has_pairs=False)
            work = objective.assumed_work(definition.max_length, batch_size_on(len(gpus), settings), definition.spec)
            return list(map(objective.adapt_definition, definitions)), *work
        data = Dataset.read(settings, definition)
        objective = choose_objective(data.resolve_deferred(settings, definition, len(gpus)), data.has_pairs)
        return (
            list(map(objective.adapt_definition, definitions)),
            objective.workload(data.train, data.held_out, definition.spec),
            objective.sampling_load(data.train, data.held_out),
        )

    if cluster:
        definitions, workload, sampling = cluster.ranks.per_node_first(describe_runs)
        job = cluster.job(hardware, definitions[0], workload, settings.optimizer)
    else:
        definitions, workload, sampling = describe_runs()
        job = Job(hardware, definitions[0], workload, tuple(gpus), len(gpus), settings.optimizer)
    job = replace(job, sampling=sampling)
    if len(runs) > 1:
        job = job.for_sweep(definitions, [each.optimizer for each in runs])
    plan = cluster.plan(job) if cluster else make_plan(job)
    if not cluster or cluster.ranks.rank == 0:
        print(json.dumps(description.as_json(plan)) if as_json else description.describe(plan), flush=True)
