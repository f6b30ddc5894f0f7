"""Checks that all ranks have the same settings and files. Otherwise they would train on a mix, or hang."""

from engine.config.schema import ModelSettings
from engine.model.definition import ModelDefinition
from engine.parallel.ranks import Ranks
from engine.runs import identity
from engine.runs.checkpoints import digest

SAME_FILES_REMEDY = "Give every node the same files and the same command."

# Paths may differ, because the files that they lead to are compared. The other keys affect only their own rank.
_KEYS_THAT_MAY_DIFFER = {
    "model",
    "init_adapter",
    "add_tokens",
    "data",
    "eval_data",
    "chat_template",
    "cache_dir",
    "output_dir",
    "resume",
    "kernels",
    "report_to",
}


def check_same_model(ranks: Ranks, settings: ModelSettings, definition: ModelDefinition) -> None:
    """Compares everything but the base's weights, which may not be downloaded yet."""
    if ranks.size == 1:
        return
    facts = {f"the key {key}": value for key, value in settings.model_dump(exclude=_KEYS_THAT_MAY_DIFFER).items()}
    facts["the model's config.json"] = identity.of_adapter(definition)["model_config"]
    facts["the tokenizer"] = digest(definition.tokenizer.get_vocab())
    if definition.stored:
        facts["init_adapter"] = [definition.lora, identity.of_weights([definition.stored.file])]
    ranks.require_same(lambda: facts, SAME_FILES_REMEDY)


def check_same_weights(ranks: Ranks, definition: ModelDefinition) -> str:
    """Returns the fingerprint of the base's weights."""
    fingerprint = ranks.on_each(lambda: identity.of_weights(identity.weight_files(definition)))
    ranks.require_same(lambda: {"the model's weights": fingerprint}, SAME_FILES_REMEDY)
    return fingerprint
