"""Finds a folder's files that belong to one split. Every file that is left out is logged, with the reason."""

import logging
import os
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from engine.data.reading.files import ROW_SUFFIXES, TEXT_SUFFIXES, suffix_of
from engine.errors import InputError, suggest
from engine.text import open_bytes

log = logging.getLogger(__name__)

# The names of the splits to take when the user names none, the preferred one first.
TRAINING = ("train", "training")
EVALUATION = ("validation", "valid", "val", "eval", "dev", "test")

# For each kind of split, the words that stand for it in a file's name.
_SPLIT_WORDS = {
    "train": re.compile(r"train(ing)?(set|data|split)?"),
    "validation": re.compile(r"(val|valid|validate|validation|eval|evaluation|dev|holdout|heldout)(s|set|data|split)?"),
    "test": re.compile(r"test(ing)?(s|set|data|split)?"),
}
# Words in a file's name that say nothing about its content.
_FILLERS = {"set", "data", "split", "of", "gz", *(suffix[1:] for suffix in ROW_SUFFIXES | TEXT_SUFFIXES)}
_NOT_DATA = re.compile(r"(readme|license|dataset_infos?|dataset_dict)(\.\w+)?|state\.json", re.IGNORECASE)
_MOST_NAMED = 20


def files_of(folder: Path, split: str | None, splits: Sequence[str]) -> list[Path]:
    """The files of `split` or, if that is None, of the first of `splits` that the folder has."""
    left_out: dict[Path, str] = {}
    names = _walk(folder, left_out)
    suffixes = ROW_SUFFIXES if any(suffix_of(name) in ROW_SUFFIXES for name in names) else TEXT_SUFFIXES
    left_out |= {name: "not a supported data file" for name in names if suffix_of(name) not in suffixes}
    names = [name for name in names if name not in left_out]
    if not names:
        raise InputError(f"{folder} holds no JSON, CSV, TSV, Parquet, Arrow or text file. Give a folder that does.")
    by_split: dict[str | None, list[Path]] = {}
    for name in names:
        by_split.setdefault(_split_of(folder, name, split), []).append(name)
    if split or by_split.keys() - {None, "train"}:
        if None in by_split and not split:
            raise InputError(
                f"{folder}: only some of its files are named for a split, and {by_split[None][0]} is not. "
                "List those to use, or give a glob."
            )
        chosen = choose_split(str(folder), [name for name in by_split if name], split, splits)
        for other in by_split.keys() - {chosen}:
            left_out |= dict.fromkeys(by_split[other], f"in the split {other}" if other else "in no split")
    _log_left_out(str(folder), left_out)
    return without_duplicates(str(folder), [folder / name for name in names if name not in left_out])


def without_duplicates(title: str, paths: list[Path]) -> list[Path]:
    """Leave out links to files that are listed too, and compressed copies of listed files."""
    left_out = {}
    seen: set[Path] = set()
    listed = set(paths)
    # Real files come first, so that it is the link that is left out.
    for path in sorted(paths, key=lambda path: any(part.is_symlink() for part in (path, *path.parents))):
        if path.resolve() in seen:
            left_out[path] = "a link to a file that is read"
        elif path.suffix == ".gz" and path.with_suffix("") in listed:
            if not _have_same_content(path, path.with_suffix("")):
                raise InputError(f"{path} differs from {path.stem} beside it. Remove one, or list the files to use.")
            left_out[path] = "a compressed copy of a file that is read"
        seen.add(path.resolve())
    _log_left_out(title, left_out)
    return [path for path in paths if path not in left_out]


def choose_split(name: str, present: Sequence[str], asked: str | None, preferred: Sequence[str]) -> str:
    wanted = [asked] if asked else list(preferred)
    # If there is only one split, take it, unless that would mean training on validation or test data.
    if not asked and len(present) == 1 and (preferred != TRAINING or _split_kind(present[0]) in (None, "train")):
        wanted.append(present[0])
    if chosen := next((split for split in wanted if split in present), None):
        return chosen
    raise InputError(
        f"{name} has no split {wanted[0]}.{suggest(wanted[0], present)} Its splits are: "
        f"{', '.join(present) or 'none'}. Write {name}:SPLIT."
    )


def listing(names: Sequence[object]) -> str:
    """The names joined by commas for a message, with only a count for the rest of a long list."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more


def _walk(folder: Path, left_out: dict[Path, str]) -> list[Path]:
    """The folder's files at any depth, relative to it. Those that cannot be data are added to `left_out`."""
    found = []
    for root, folders, files in os.walk(folder, followlinks=True):
        inside = Path(root).relative_to(folder)
        for name in [*folders, *files]:
            path = folder / inside / name
            if name.startswith(".") or (name in files and _NOT_DATA.fullmatch(name)):
                left_out[inside / name] = "hidden, or a description"
            elif path.is_symlink() and path.is_dir() and Path(root).resolve().is_relative_to(path.resolve()):
                left_out[inside / name] = "a link to one of its parent folders"
            elif name in files and not path.is_file():
                raise InputError(f"{path} is a broken link, a pipe or a device. Remove it, or put the file there.")
            elif name in files:
                found.append(inside / name)
        folders[:] = [name for name in folders if inside / name not in left_out]
    return sorted(found, key=str)


def _split_of(folder: Path, name: Path, asked: str | None) -> str | None:
    """The split that a file's path names, if any.

    A name that says nothing but the split, such as test.jsonl, decides. Otherwise the folders above the file count too,
    and must not contradict it.
    """
    kinds: set[str] = set()
    for part in reversed(name.parts):
        text = re.sub("(?<=[a-z])(?=[A-Z])", " ", part).lower()
        words = re.findall("[a-z]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", text))
        if asked and not kinds and re.search(rf"(?<![a-z]){re.escape(asked.lower())}(?![a-z])", part.lower()):
            return asked
        kinds |= set(filter(None, map(_split_kind, words)))
        if len(kinds) > 1 and "train" in kinds:
            raise InputError(
                f"{folder / name} is named for both {' and '.join(sorted(kinds))}. "
                "List the files to use, or give a glob."
            )
        if kinds and all(_split_kind(word) or word in _FILLERS for word in words):
            break
    kind = min(kinds, default=None)
    return asked if asked and kind and _split_kind(asked) == kind else kind


def _split_kind(word: str) -> str | None:
    return next((kind for kind, pattern in _SPLIT_WORDS.items() if pattern.fullmatch(word)), None)


def _log_left_out(title: str, left_out: dict[Path, str]) -> None:
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name, its_reason in left_out.items() if its_reason == reason]
        log.warning("%s: left out, as %s: %s.", title, reason, listing(names))


def _have_same_content(first: Path, second: Path) -> bool:
    with open_bytes(first) as one, open_bytes(second) as other:
        chunks = zip_longest(iter(lambda: one.read(1 << 20), b""), iter(lambda: other.read(1 << 20), b""))
        return all(ours == theirs for ours, theirs in chunks)
