"""The `lorafleet` command."""

import sys
from collections.abc import Sequence

from engine.cli import data, doctor, evaluate, export, generate, merge, plan, publish, train
from engine.cli.rank import run_as_rank
from engine.errors import InputError, suggest

_COMMANDS = {
    "train": train,
    "plan": plan,
    "data": data,
    "doctor": doctor,
    "eval": evaluate,
    "generate": generate,
    "merge": merge,
    "export": export,
    "publish": publish,
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] in ("-h", "--help"):
        commands = "\n".join(f"  {name:10}{module.SUMMARY}" for name, module in _COMMANDS.items())
        print(f"usage: lorafleet COMMAND [--help]\n\n{commands}")
    else:
        run_as_rank(lambda: _dispatch(arguments[0], arguments[1:]), resumable=arguments[0] == "train")


def _dispatch(name: str, arguments: Sequence[str]) -> None:
    if name not in _COMMANDS:
        raise InputError(
            f"{name}: unknown command.{suggest(name, _COMMANDS)} The commands are: {', '.join(_COMMANDS)}."
        )
    if "-h" in arguments or "--help" in arguments:
        _COMMANDS[name].parser().print_help()
    else:
        _COMMANDS[name].run(arguments)
