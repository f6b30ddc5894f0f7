"""Files within a data set on the Hub, named as huggingface_hub names them: hf://datasets/OWNER/NAME[@REVISION]/PATH."""

import glob
import re
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import snapshot_download

from engine.config.sources import HUB_FILES_PREFIX, HUB_NAME, REVISION
from engine.errors import InputError, first_line

# A revision with slashes is URL-encoded, except for the Hub's own two kinds.
_ADDRESS = re.compile(
    rf"{HUB_FILES_PREFIX}datasets/({HUB_NAME.pattern})(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)


def download_files(name: str) -> tuple[Path, str]:
    """Fetch what PATH means: a file, a folder or a glob. Returns the data set's folder in the cache, and PATH."""
    address = _ADDRESS.fullmatch(name)
    repository, revision, path = address.groups("") if address else ("", "", "")
    revision = unquote(revision)
    path = path.strip("/")
    if not address or ".." in path.split("/") or (revision and not REVISION.fullmatch(revision)):
        raise InputError(f"{name} names no files on the Hub. Write hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    # In the Hub's patterns a * crosses folders, so they match at least the files that the glob does.
    patterns = [path.replace("**/", "*"), glob.escape(path), f"{glob.escape(path)}/*"] if path else None
    try:
        folder = snapshot_download(repository, repo_type="dataset", revision=revision or None, allow_patterns=patterns)
    except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
        raise InputError(
            f"{name}: it cannot be downloaded ({first_line(error)}). Check the name, any revision and the network. "
            "For a private data set, run `hf auth login`."
        ) from None
    return Path(folder), path
