"""The cache of tokenized data. A file's name is a hash of everything that affects its tokens, so none goes stale."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from engine import chat, text
from engine.data.reading.sources import DataSource
from engine.data.token_file import TokenFile, write_token_file
from engine.data.tokenizing.prepare import Preparation, Recipe
from engine.data.tokenizing.prompt_rows import PromptPreparation
from engine.errors import InputError, first_line
from engine.hardware.host import cache_folder
from engine.locks import file_lock

log = logging.getLogger(__name__)

_KEPT_SECONDS = 30 * 24 * 3600  # after the last use
_PARTIAL_KEPT_SECONDS = 3600  # a partial file that has stopped growing is from a process that was killed
_PREFIX = "tokens-"


def cached_token_file(
    source_lists: Sequence[Sequence[DataSource]], tokenizer: Any, recipe: Recipe, cache_dir: str | None
) -> TokenFile:
    """The tokens of these sources: from the cache if they are there, and in a temporary file if it is unusable."""
    names = [source.name for sources in source_lists for source in sources]
    preparation = PromptPreparation if recipe.reads_prompts else Preparation
    key = _key(source_lists, tokenizer, recipe)
    try:
        folder = Path(os.path.expanduser(cache_dir)) if cache_dir else cache_folder()
        path = folder / f"{_PREFIX}{key}.bin"
        return _open(path, names) or _build(path, names, preparation(source_lists, tokenizer, recipe))
    except OSError as error:
        log.warning(
            "The tokens cannot be cached (%s), so every run tokenizes the data again. Set cache_dir.", first_line(error)
        )
    try:
        with tempfile.TemporaryFile() as file:
            write_token_file(file, preparation(source_lists, tokenizer, recipe))
            return TokenFile(file, Path(tempfile.gettempdir()), names)
    except OSError as error:
        raise InputError(
            f"cache_dir: the tokens cannot be written ({error.strerror}). Give a folder with free space."
        ) from None


def _open(path: Path, names: Sequence[str]) -> TokenFile | None:
    """None if the file is missing or damaged. Its time is updated, which keeps it from being removed as unused."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        with suppress(OSError):
            os.utime(path)
        return TokenFile(file, path, names)
    return None


def _build(path: Path, names: Sequence[str], preparation: Preparation) -> TokenFile:
    """Of several processes, one does the work and the others wait for it."""
    with file_lock(path.with_suffix(".lock")):
        if token_file := _open(path, names):
            return token_file
        _remove_unused(path.parent)
        handle, partial = tempfile.mkstemp(".partial", f"{path.stem}-", path.parent)
        try:
            with open(handle, "w+b") as file:
                write_token_file(file, preparation)
                os.fsync(handle)
                os.replace(partial, path)
                return TokenFile(file, path, names)
        finally:
            Path(partial).unlink(missing_ok=True)


def _remove_unused(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}{'[0-9a-f]' * 32}*"):
        kept_seconds = _PARTIAL_KEPT_SECONDS if path.suffix == ".partial" else _KEPT_SECONDS
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > kept_seconds:
                path.unlink()


def _key(source_lists: Sequence[Sequence[DataSource]], tokenizer: Any, recipe: Recipe) -> str:
    tokenizer("")  # clears the truncation and padding that an earlier call left in its state, which is hashed
    backend = getattr(tokenizer, "backend_tokenizer", None)
    code = [*Path(__file__).parent.rglob("*.py"), *Path(chat.__file__).parent.glob("*.py"), Path(text.__file__)]
    facts = [
        [[source.digest for source in sources] for sources in source_lists],
        recipe,
        backend.to_str() if backend else (sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs),
        [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template],
        [version(library) for library in ("transformers", "tokenizers", "jinja2")],
        [path.read_bytes() for path in sorted(code)],
    ]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
