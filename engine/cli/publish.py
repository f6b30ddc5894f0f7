"""`lorafleet publish`."""

from collections.abc import Sequence

from engine.cli.arguments import add_folder
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.shipping_settings import PublishSettings
from engine.signals import interrupting

SUMMARY = "Upload an adapter, its tokenizer and its model card to the Hugging Face Hub"


def parser() -> FlagParser:
    parser = FlagParser("lorafleet publish RUN_DIR OWNER/NAME [--key value ...]", SUMMARY, PublishSettings)
    add_folder(parser, "run_dir", "A run's output_dir, a checkpoint, or any PEFT adapter")
    parser.add_argument("repository", metavar="OWNER/NAME", help="The repository. It is created if it does not exist")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(PublishSettings, None, options.keys)
    import_quickly("engine.export.publish")
    from engine.export.publish import publish

    with interrupting():
        on_first_rank(lambda: publish(options.run_dir, options.repository, settings))
