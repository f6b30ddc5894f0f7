"""The real chat templates that TRL ships, each with a tokenizer that has its tags as tokens."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path

from tests.support import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_TAG = re.compile(
    r"<[|｜][\w▁/\"]+[|｜]?>|<[\w\"]+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<(?:sop|\w+_of_\w+|SPECIAL_\d+)>"  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def training_copy(name):
    """The template with generation tags around what TRL trains on, if there is one."""
    if (FOLDER / f"{name}_training.jinja").exists():
        return source(f"{name}_training")
    return source(name) if re.search(r"{%-?\s*generation", source(name)) else None


def real_tokenizer(name):
    tokenizer = tiny.make_tokenizer(source(name))
    tokenizer.add_tokens(_tags(name), special_tokens=True)
    return tokenizer


@functools.cache
def _tags(name):
    roles = [f"<|{role}|>" for role in ("user", "assistant", "system")]
    return sorted({*_TAG.findall(source(name) + (training_copy(name) or "")), *roles})
