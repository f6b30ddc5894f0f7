"""`lorafleet train`."""

import logging
import os
import socket
import sys
import typing
from collections.abc import Sequence
from pathlib import Path

import engine
from engine.cli.rank import run_as_rank
from engine.config.read import read_config
from engine.config.schema import Config
from engine.errors import InputError, TrainingError
from engine.parallel.launchers import find_launch

SUMMARY = "Fine-tune a model with LoRA"


def usage() -> str:
    lines = [
        "usage: lorafleet train [CONFIG.yaml] [--nproc N] [--key value ...]\n",
        "Each flag is also a key of the config, and wins over it. --model and --data are enough.\n",
        f"  --{'nproc':25}How many ranks to start; by default one for each visible GPU",
    ]
    for key, field in sorted(Config.model_fields.items(), key=lambda item: not item[1].is_required()):
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        notes = [", ".join(choices), "" if field.is_required() or default in (None, "") else f"default {default}"]
        note = "; ".join(filter(None, notes))
        lines.append(f"  --{key:25}{field.description}" + (f" ({note})" if note else ""))
    return "\n".join(lines)


def run(arguments: Sequence[str]) -> None:
    nproc, rest = _take_nproc(arguments)
    has_file = bool(rest) and not rest[0].startswith("--")
    config = read_config(Path(rest[0]) if has_file else None, rest[has_file:])
    launch = find_launch()
    if launch and nproc not in (None, launch.size):
        raise InputError(f"--nproc {nproc}, but the launcher has started {launch.size} ranks. Leave --nproc out.")
    count = 1 if launch else _rank_count(nproc)
    if count == 1:
        engine.train(config)
    else:
        _start_ranks(config, count)


def _take_nproc(arguments: Sequence[str]) -> tuple[int | None, list[str]]:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--nproc=") else [word])]
    if "--nproc" not in words:
        return None, words
    at = words.index("--nproc")
    value = "".join(words[at + 1 : at + 2])
    if not value.isdecimal() or int(value) < 1:
        raise InputError(f"--nproc: got {value!r}. Give the number of ranks, 1 or more.")
    return int(value), words[:at] + words[at + 2 :]


def _rank_count(nproc: int | None) -> int:
    import torch

    gpus = torch.cuda.device_count()
    if nproc and 0 < gpus < nproc:
        raise InputError(f"--nproc {nproc}, but only {gpus} GPUs are visible. Lower it.")
    return nproc or max(gpus, 1)


def _start_ranks(config: Config, count: int) -> None:
    from torch import multiprocessing

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # It would announce each rank that it stops after another has failed.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    try:
        multiprocessing.start_processes(_run_rank, (config, count, port), count)
    except multiprocessing.ProcessExitedException as ended:
        if ended.signal_name:
            raise TrainingError(
                f"Rank {ended.error_index} was killed by {ended.signal_name}. If nobody sent that, check host memory."
            ) from None
        sys.exit(ended.exit_code)


def _run_rank(rank: int, config: Config, count: int, port: int) -> None:
    import torch

    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    run_as_rank(lambda: engine.train(config))
