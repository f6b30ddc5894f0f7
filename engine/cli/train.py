"""`lorafleet train`."""

import functools
from collections.abc import Sequence

import engine
from engine.cli.arguments import settings_from, take_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.config.manual import flag_lines
from engine.config.schema import Config

SUMMARY = "Fine-tune a model with LoRA"


def usage() -> str:
    lines = [
        "usage: lorafleet train [CONFIG.yaml] [--nproc N] [--key value ...]\n",
        "Each flag is also a key of the config, and wins over it. --model and --data are enough.",
        "The configs and flags of Axolotl, LLaMA-Factory, TRL and alpaca-lora are translated.\n",
        f"  --{'nproc':25}How many ranks to start; by default one for each visible GPU",
        flag_lines(Config),
    ]
    return "\n".join(lines)


def run(arguments: Sequence[str]) -> None:
    nproc, rest = take_nproc(arguments)
    run_on_ranks(functools.partial(_train, settings_from(Config, rest)), nproc, resumable=True)


def _train(config: Config) -> None:
    """Pickling engine.train itself would import the whole engine into the process that only starts the ranks."""
    import_quickly("engine.training.loop.train")
    engine.train(config)
