"""The types of the settings' values, and the ways in which people write them."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from engine.errors import suggest

PathLike = str | os.PathLike[str]

ALL_LINEAR = "all-linear"
COLUMN_NAMES = (
    "instruction", "input", "output", "system", "history", "messages", "tools", "prompt", "completion", "chosen",
    "rejected", "text", "input_ids", "labels", "attention_mask",
)  # fmt: skip
MESSAGE_NAMES = ("role", "content", "user", "assistant", "tool", "function_call")
_COLUMN_SYNONYMS = {"question": "instruction", "answer": "output", "response": "output", "conversations": "messages"}


def as_list(value: Any) -> Any:
    """Lists arrive from shells as `a,b`, `[a,b]` or `['a','b']`."""
    if isinstance(value, str):
        return [word.strip("'\"") for word in re.split(r"[,\s]+", value.strip().strip("[]")) if word]
    return value


def _as_targets(value: Any) -> Any:
    names = as_list(value)
    if not isinstance(names, list | tuple | set | frozenset):
        return names
    if not names:
        raise ValueError("the list is empty. Name at least one module, or all-linear")
    return tuple(dict.fromkeys(ALL_LINEAR if name == "all" else name for name in names))


def _as_size(value: Any) -> Any:
    """Sizes are in GiB, and people write the unit."""
    return re.sub(r"(?i)(?<=\d)\s*g(ib|b)?\b", "", value) if isinstance(value, str) else value


def _as_sizes(value: Any) -> Any:
    values = as_list(_as_size(value))
    return [_as_size(each) for each in values] if isinstance(values, list | tuple) else [values]


def _as_recompute(value: Any) -> Any:
    return {"true": "all", "false": "none"}.get(str(value).lower(), value)


def _as_resume(value: Any) -> Any:
    words = {"true": "auto", "yes": "auto", "auto": "auto", "false": "false", "no": "false", "off": "false"}
    return words.get(str(value).lower(), value)


def _as_sources(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) < 2:
        return value[0] if value else ""
    return value


def _as_columns(value: Any) -> Any:
    """A mapping, or items such as ours=theirs."""
    if isinstance(value, Mapping):
        value = [f"{ours}={name}" for ours, theirs in value.items() for name in listed(theirs)]
    items = [item for text in listed(value) for item in re.split(r",(?=[^,]*[=:])", str(text).strip("{} "))]
    pairs = []
    for item in items:
        ours, *theirs = (word.strip(" '\"") for word in re.split("[=:]", item, maxsplit=1))
        ours, known = _COLUMN_SYNONYMS.get(ours.lower(), ours.lower()), (*COLUMN_NAMES, *MESSAGE_NAMES)
        if ours not in known or not any(theirs):
            hint = suggest(ours[:40], known) * (ours not in known)
            raise ValueError(f"got {item[:80]!r}.{hint} Write OURS=YOURS, where OURS is one of {', '.join(known)}")
        pairs.append(f"{ours}={theirs[0]}")
    return tuple(dict.fromkeys(pairs))


def _as_trackers(value: Any) -> Any:
    return tuple(dict.fromkeys(name for name in map(str, listed(as_list(value))) if name.lower() != "none"))


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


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
Sources = Annotated[Location | tuple[Location, ...], BeforeValidator(_as_sources)]
ColumnMap = Annotated[tuple[str, ...], BeforeValidator(_as_columns)]
Trackers = Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(_as_trackers)]
Resume = Annotated[Location, BeforeValidator(_as_resume)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_refuse_bool)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[Amount, Field(lt=1)]
Size = Annotated[Amount, Field(gt=0, le=1e6)]
HostSize = Annotated[Amount, Field(le=1e6), BeforeValidator(_as_size)]
Sizes = Annotated[tuple[Size, ...], BeforeValidator(_as_sizes)]
Targets = Annotated[tuple[str, ...], BeforeValidator(_as_targets)]
Recompute = Annotated[
    Literal["auto", "none", "all", "offload"] | Annotated[int, Field(ge=0)], BeforeValidator(_as_recompute)
]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"
]
