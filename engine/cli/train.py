"""`lorafleet train`."""

import functools
from collections.abc import Sequence

import engine
from engine.cli.arguments import add_config_file, add_option, read_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.schema import Config

SUMMARY = "Fine-tune a model with LoRA"


def parser() -> FlagParser:
    parser = FlagParser(
        "lorafleet train [CONFIG.yaml] [--nproc N] [--key value ...]",
        "Each key is both a flag and a line of the config, and the flag wins. --model and --data are enough.\n"
        "The configs and flags of Axolotl, LLaMA-Factory, TRL and alpaca-lora are translated.",
        Config,
    )
    add_config_file(parser)
    add_option(parser, "--nproc", "N", "How many ranks to start; by default one for each visible GPU")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    nproc = read_nproc(options)
    config = from_file(Config, options.config, options.keys)
    run_on_ranks(functools.partial(_train, config), nproc, resumable=True)


def _train(config: Config) -> None:
    """Pickling engine.train itself would import the whole engine into the process that only starts the ranks."""
    import_quickly("engine.training.loop.train")
    engine.train(config)
