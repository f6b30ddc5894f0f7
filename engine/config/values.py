"""The types of the settings' values, and the ways in which people write them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PlainSerializer

from engine.config.sources import REVISION, InMemory, as_sources, source_names
from engine.errors import suggest
from engine.text import read_text

PathLike = str | os.PathLike[str]

ALL_LINEAR = "all-linear"
MOST_COUNT = 2**31 - 1
COLUMN_NAMES = (
    "instruction",
    "input",
    "output",
    "system",
    "label",
    "history",
    "messages",
    "tools",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "text",
    "input_ids",
    "labels",
    "attention_mask",
    "assistant_masks",
    "completion_mask",
    "loss_mask",
    "seq_lengths",
    "position_ids",
    "chat_template_kwargs",
)
MESSAGE_NAMES = ("role", "content", "user", "assistant", "tool", "function_call")
TARGET_KEYS = ("lora_target_modules", "lora_target_parameters", "lora_exclude_modules")
_COLUMN_SYNONYMS = {"question": "instruction", "answer": "output", "response": "output", "conversations": "messages"}


def as_list(value: Any) -> Any:
    """Lists arrive from shells as `a,b`, `[a,b]` or `['a','b']`."""
    if isinstance(value, str):
        return [word.strip("'\"") for word in re.split(r"[,\s]+", value.strip().strip("[]")) if word]
    return value


def is_regex(target: str) -> bool:
    """Whether it has a character that no module's name has, and that has a meaning in regular expressions."""
    return any(character in target for character in "\\|()[]{}*+?^$")


def as_target_list(value: Any) -> Any:
    """`as_list`, except that a regular expression stays whole, whatever commas and brackets it has."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    is_bracketed = text.startswith("[") and text.endswith("]")
    return [text] if is_regex(text[1:-1] if is_bracketed else text) else as_list(text)


def _as_targets(value: Any) -> Any:
    names = as_target_list(value)
    if not isinstance(names, list | tuple | set | frozenset):
        return names
    if list(names) == ["none"]:
        return ()
    if any(isinstance(name, list | dict | set) for name in names):
        raise ValueError(f"got {str(value)[:80]!r}. Give a flat list of names")
    return tuple(dict.fromkeys(ALL_LINEAR if name == "all" else name for name in names))


def _as_size(value: Any) -> Any:
    """Sizes are in GiB, and people write the unit."""
    return re.sub(r"(?i)(?<=\d)\s*g(ib|b)?\b", "", value) if isinstance(value, str) else value


def _as_sizes(value: Any) -> Any:
    values = as_list(_as_size(value))
    return [_as_size(each) for each in values] if isinstance(values, list | tuple) else [values]


def _as_weights(value: Any) -> Any:
    return listed(as_list(value))


def _as_layers(value: Any) -> Any:
    return {"true": "all", "false": "none"}.get(str(value).lower(), value)


def _as_resume(value: Any) -> Any:
    words = {"true": "auto", "yes": "auto", "auto": "auto", "false": "false", "no": "false", "off": "false"}
    return words.get(str(value).lower(), value)


def _as_columns(value: Any) -> Any:
    """A mapping, or items such as ours=theirs."""
    if isinstance(value, Mapping):
        value = [f"{ours}={name}" for ours, theirs in value.items() for name in listed(theirs)]
    items = [item for text in listed(value) for item in re.split(r",(?=[^,]*[=:])", str(text).strip("{} "))]
    known = (*COLUMN_NAMES, *MESSAGE_NAMES)
    pairs = []
    for item in items:
        ours, *theirs = (word.strip(" '\"") for word in re.split("[=:]", item, maxsplit=1))
        ours = _COLUMN_SYNONYMS.get(ours.lower(), ours.lower())
        if ours not in known or not any(theirs):
            hint = "" if ours in known else suggest(ours[:40], known)
            raise ValueError(f"got {item[:80]!r}.{hint} Write OURS=YOURS, where OURS is one of {', '.join(known)}")
        pairs.append(f"{ours}={theirs[0]}")
    return tuple(dict.fromkeys(pairs))


def as_variables(value: Any) -> Any:
    """A mapping, its JSON or YAML, or items such as name=value. A config's scalars arrive as text."""
    if isinstance(value, list | tuple):
        return {name: each for item in value for name, each in as_variables(item).items()}
    if isinstance(value, str):
        if not value.lstrip().startswith("{"):
            value = "{" + re.sub(r"(^|,)\s*(\w+)[=:]\s*", r"\1\2: ", value) + "}"
        value = _parse_mapping(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"got {str(value)[:80]!r}. Write NAME=VALUE, such as enable_thinking=false")
    for name, each in value.items():
        is_name = isinstance(name, str) and name.isascii() and name.isidentifier()
        if not is_name or each in (None, "") or name in ("messages", "tools", "add_generation_prompt"):
            raise ValueError(
                f"{str(name)[:40]!r} cannot be set this way. Write NAME=VALUE, such as enable_thinking=false"
            )
    return {name: _typed(each) for name, each in value.items()}


def as_grid(value: Any) -> Any:
    """A mapping of keys to their values, or items such as lora_r=8,32."""
    if isinstance(value, Mapping):
        pairs = [(str(key), values) for key, values in value.items()]
    else:
        pairs = []
        for item in listed(value):
            key, equals, text = str(item).partition("=")
            if not isinstance(item, str) or not equals:
                raise ValueError(f"got {str(item)[:80]!r}. Write KEY=VALUE,VALUE, such as lora_r=8,32")
            pairs.append((key.strip().replace("-", "_"), text))
    grid = {}
    for key, values in pairs:
        if key in grid:
            raise ValueError(f"{key[:100]} is given twice. List its values once")
        if isinstance(values, str):
            values = _target_lists(key, values) if key in TARGET_KEYS else as_list(values)
        elif hasattr(values, "tolist"):  # such as numpy.logspace's result
            values = values.tolist()
        grid[key] = tuple(values if isinstance(values, range) else listed(values))
    return grid


def _target_lists(key: str, text: str) -> list[str]:
    """Split a sweep's lists of targets. They need brackets, since commas alone could mean one run or several."""
    bracketed = r"\s*\[[^\[\]]*\]\s*"
    if re.fullmatch(f"{bracketed}(,{bracketed})+", text):
        return re.findall(bracketed, text)
    if "," in text or is_regex(text):
        raise ValueError(
            f"got {text[:80]!r} for {key}, whose values are lists themselves. Put each run's names in brackets, as in "
            f"'{key}=[q_proj,v_proj],[all-linear]', or list the values in a config file"
        )
    return [text]


def _parse_mapping(text: str) -> Any:
    """Returns the text itself if it cannot be parsed."""
    try:
        # A * may be a YAML alias, and nested aliases can expand to billions of values.
        return json.loads(text) if "*" in text else yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError):
        return text


def _typed(value: Any) -> Any:
    """Turn text that spells a boolean or a number into one, also inside lists and mappings."""
    if isinstance(value, Mapping):
        return {str(key): _typed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    if isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9]\d{0,17})(\.\d+)?", value.lower()):
        return json.loads(value.lower())
    return value if isinstance(value, int | float | None) else str(value)


def tokens_to_add(setting: Sequence[str] | str) -> list[str]:
    """The key add_tokens: a list, tokens with commas between them, or a file."""
    if not isinstance(setting, str):
        return [token for token in setting if token]
    path = Path(setting).expanduser()
    is_file = os.path.isfile(path)
    if not is_file and setting.startswith("[") and setting.endswith("]") and "," in setting:
        setting = setting[1:-1]
    if is_file or ("," not in setting and not setting.startswith(("<", "["))):
        return [line.strip() for line in read_text(path).split("\n") if line.strip()]
    return [token.strip().strip("'\"") for token in setting.split(",") if token.strip()]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            f"{name[:40]!r} is not a text encoding. Give one such as cp1252, cp1251 or shift_jis"
        ) from None
    return name


def _valid_revision(name: str) -> str:
    if not REVISION.fullmatch(name):
        raise ValueError(f"got {name[:80]!r}. Give the name of a branch or a tag, or a commit's hash")
    return name


def _as_trackers(value: Any) -> Any:
    return tuple(dict.fromkeys(name for name in map(str, listed(as_list(value))) if name.lower() != "none"))


def listed(value: Any) -> list[Any]:
    """A list of the values in a key that may hold none, one or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _refuse_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character. Remove that")
    return text


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"got {str(value).lower()}. Give a number")
    return value


Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v),
    AfterValidator(_refuse_nul),
]
_Source = Location | InstanceOf[InMemory]
Sources = Annotated[
    _Source | tuple[_Source, ...],
    BeforeValidator(as_sources),
    PlainSerializer(lambda value: list(map(str, value)) if isinstance(value, tuple) else str(value)),
]
ColumnMap = Annotated[tuple[str, ...], BeforeValidator(_as_columns)]
Trackers = Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(_as_trackers)]
Rewards = Annotated[tuple[Location, ...], BeforeValidator(lambda value: source_names(list(map(str, listed(value)))))]
Resume = Annotated[Location, BeforeValidator(_as_resume)]
Encoding = Annotated[Location, AfterValidator(_known_encoding)]
Revision = Annotated[str, AfterValidator(_valid_revision)]
Variables = Annotated[dict[str, Any], BeforeValidator(as_variables)]
Grid = Annotated[dict[str, tuple], BeforeValidator(as_grid)]
Count = Annotated[int, Field(ge=1, le=MOST_COUNT), BeforeValidator(_refuse_bool)]
Amount = Annotated[float, Field(ge=0, le=1e30), BeforeValidator(_refuse_bool)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[Amount, Field(lt=1)]
Size = Annotated[Amount, Field(gt=0, le=1e6)]
HostSize = Annotated[Amount, Field(le=1e6), BeforeValidator(_as_size)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_as_sizes)]
Weights = Annotated[tuple[Annotated[float, BeforeValidator(_refuse_bool)], ...], BeforeValidator(_as_weights)]
Targets = Annotated[tuple[str, ...], BeforeValidator(_as_targets)]
Recompute = Annotated[
    Literal["auto", "none", "all", "offload"] | Annotated[int, Field(ge=0)], BeforeValidator(_as_layers)
]
OffloadedLayers = Annotated[Literal["auto", "none", "all"] | Annotated[int, Field(ge=0)], BeforeValidator(_as_layers)]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
