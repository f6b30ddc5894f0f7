"""`lorafleet plan`."""

import json
import logging
from collections.abc import Sequence

from engine.cli.arguments import settings_from, take_nproc, take_option
from engine.cli.rank import import_quickly
from engine.cli.spawn import rank_count
from engine.config.schema import RunSettings
from engine.errors import InputError
from engine.parallel.launchers import find_launch

log = logging.getLogger(__name__)

SUMMARY = "Show the layout and each rank's memory, without loading weights"


def usage() -> str:
    from engine.hardware.cards import CARDS

    return (
        "usage: lorafleet plan [CONFIG.yaml] [--gpus LIST | --nproc N] [--json] [--key value ...]\n\n"
        "It takes the keys of `lorafleet train`. Only --model is needed, and of the model only config.json.\n"
        "Without data, every row is taken to have max_length tokens. If nothing fits, the status is 2.\n\n"
        "  --gpus   Cards that are elsewhere, in rank order, such as v100-16gb,gtx1070x2. By default, those here.\n"
        f"           {', '.join(CARDS)}\n"
        "  --nproc  How many of the cards here to use\n"
        "  --json   Print JSON in place of the table"
    )


def run(arguments: Sequence[str]) -> None:
    gpus, rest = take_option([word for word in arguments if word != "--json"], "--gpus", is_list=True)
    nproc, rest = take_nproc(rest)
    if gpus is not None and nproc:
        raise InputError("--gpus and --nproc are both given. --gpus sets the rank count, as in gtx1070x5.")
    settings, launch = settings_from(RunSettings, rest), find_launch()

    import_quickly("engine.training.loop")
    import torch

    from engine.hardware.profile import CardProfile, cards_from
    from engine.model.blueprint import Blueprint
    from engine.parallel.accelerate import follow_accelerate
    from engine.parallel.ranks import join
    from engine.planner.job import Job
    from engine.planner.remedies import check_hardware_keys, make_plan
    from engine.planner.report import as_json, describe
    from engine.planner.workload import Workload
    from engine.runs.adapter import with_newest
    from engine.training.dataset import Dataset, batch_size_on
    from engine.training.preflight import spare_host_memory

    if gpus is not None:
        cards = cards_from(gpus)
    elif launch:
        cards = join().gather(CardProfile.detect(join().device, join().node_size))
    else:
        count, kind = rank_count(nproc), "cuda" if torch.cuda.is_available() else "cpu"
        cards = [CardProfile.detect(torch.device(kind, index), count) for index in range(count)]
    node_size = join().node_size if launch and gpus is None else len(cards)
    blueprint = Blueprint.draw(with_newest(settings), needs_tokenizer=settings.data is not None)
    hardware = follow_accelerate(settings)
    check_hardware_keys(hardware, blueprint.spec, cards)
    for note in blueprint.notes(settings):
        log.warning("%s", note)
    if settings.data:
        data = Dataset.read(settings, blueprint)
        workload = data.workload(data.settle(settings, blueprint, len(cards)), blueprint)
    else:
        sides = 2 if settings.objective == "dpo" else 1
        workload = Workload.assumed(blueprint.max_length, batch_size_on(len(cards), settings), sides)
    spare = None if gpus else spare_host_memory(node_size)
    plan = make_plan(Job(hardware, blueprint, workload, tuple(cards), node_size, settings.optimizer, spare))
    if not launch or launch.rank == 0:
        print(json.dumps(as_json(plan)) if "--json" in arguments else describe(plan))
