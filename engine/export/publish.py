"""`lorafleet publish`: an adapter, its tokenizer and its model card go to the Hub in one commit, with no local path."""

import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from engine.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from engine.config.result_settings import ResultSettings
from engine.config.shipping_settings import PublishSettings
from engine.config.sources import HUB_NAME
from engine.errors import InputError, first_line
from engine.export.result import TrainedAdapter
from engine.reporting.model_card import published_card
from engine.runs.adapter import ADAPTER_FILES
from engine.runs.folder import MODEL_CARD_FILE, OWN_MARK
from engine.text import read_json_object, read_text, write_json
from engine.weights.files import save_tensors

log = logging.getLogger(__name__)

# What lorafleet's commands read from the weights' metadata. Other programs may have put anything there.
_KEPT_METADATA = ("quantize", "fp8_min_size", "dtype", "weights")
# The keys in which transformers records where a tokenizer came from.
_PATH_KEY = re.compile(r"(_file|_path|_dir|_folder)$")
# The first two parts of an absolute path, where it is no part of a URL or of a relative path.
_PATH_START = re.compile(r"(?<![\w/.<>-])(?:file://)?(~?/[\w.-]+/[\w.-]+)")
_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write"


def publish(folder: Path, repository: str, settings: PublishSettings) -> None:
    if not HUB_NAME.fullmatch(repository):
        raise InputError(f"{repository} is not a name on the Hub. Write OWNER/NAME, with your user name as OWNER.")
    if not get_token():
        raise InputError(f"You are not logged in to the Hub. {_LOG_IN}.")
    result = _open_with_hub_base(folder, settings)
    if repository.lower() == result.definition.source.name.lower():
        raise InputError(f"{repository} is the adapter's base model. Choose another name.")
    with tempfile.TemporaryDirectory(prefix="lorafleet-publish-") as temporary:
        staging = Path(temporary)
        _write_adapter(staging, result)
        _write_tokenizer(staging, result)
        (staging / MODEL_CARD_FILE).write_text(_model_card(folder, result, repository), encoding="utf-8")
        files = {path.relative_to(staging).as_posix(): path for path in sorted(staging.rglob("*")) if path.is_file()}
        try:
            url = _upload(files, repository, settings.public)
        except InputError:
            raise
        except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
            raise _upload_error(repository, error) from None
    log.info("Uploaded %s.", ", ".join(files))
    log.info("The repository is %s: %s", "public" if settings.public else "private", url)


def _open_with_hub_base(folder: Path, settings: PublishSettings) -> TrainedAdapter:
    """This reads only the base's config and tokenizer, which shows that the name exists and that the adapter fits."""
    if settings.model and _is_folder(settings.model):
        raise _local_base(settings.model)
    if not settings.model and (folder / CONFIG_FILE).is_file():
        # Asked first, since that folder may no longer exist.
        base = _recorded_base(folder)
        if _is_folder(base):
            raise _local_base(base)
    result = TrainedAdapter.open(folder, ResultSettings.model_validate(settings.model_dump(exclude={"public"})))
    if not result.definition.source.on_hub:
        raise _local_base(result.definition.source.name)
    return result


def _local_base(folder: str) -> InputError:
    return InputError(
        f"The base model is the folder {folder}, which others cannot load. Give its name on the Hub as "
        "--model OWNER/NAME. If it is not there, upload it first."
    )


def _recorded_base(folder: Path) -> str:
    return str(read_json_object(folder / CONFIG_FILE).get("base_model_name_or_path") or "")


def _is_folder(name: str) -> bool:
    return name.startswith(("/", "~", ".")) or os.path.isdir(name)


def _write_adapter(staging: Path, result: TrainedAdapter) -> None:
    file = result.adapter.file
    # Copies, since tensors of a torch file may share their memory, which safetensors refuses.
    tensors = {name: tensor.clone().contiguous() for name, tensor in file.tensors()}
    metadata = {key: file.metadata[key] for key in _KEPT_METADATA if key in file.metadata}
    save_tensors(tensors, staging / WEIGHTS_FILE, **metadata)
    source = result.definition.source
    config = result.adapter.config | {"base_model_name_or_path": source.name}
    if source.revision or "revision" in config:
        config["revision"] = source.revision
    write_json(staging / CONFIG_FILE, config)


def _write_tokenizer(staging: Path, result: TrainedAdapter) -> None:
    result.tokenizer.save_pretrained(staging)
    path = staging / "tokenizer_config.json"
    write_json(path, {key: value for key, value in read_json_object(path).items() if not _is_path(key, value)})


def _is_path(key: str, value: Any) -> bool:
    """transformers saves whatever arguments the tokenizer was loaded with. A token may well start with a slash."""
    is_absolute = isinstance(value, str) and value.startswith(("/", "~/"))
    return bool(_PATH_KEY.search(key)) or (is_absolute and not key.endswith("_token"))


def _model_card(folder: Path, result: TrainedAdapter, repository: str) -> str:
    """The user's own, if the folder has one. A README.md without a card's metadata may be about anything else."""
    path = folder / MODEL_CARD_FILE
    text = read_text(path) if path.is_file() else ""
    if OWN_MARK in text or not text.startswith("---\n"):
        return published_card(result.folder, result.definition, repository)
    # PEFT's cards name the base as it was given.
    old_base = _recorded_base(result.folder)
    if _is_folder(old_base) and "/" in old_base:
        text = text.replace(old_base, result.definition.source.name)
    text = text.replace("PATH_OF_THIS_FOLDER", repository)
    for found in _PATH_START.finditer(text):
        if os.path.exists(os.path.expanduser(found[1])):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{path}, line {line}: it contains a local path ({found[1]}). Remove that.")
    return text


def _upload(files: dict[str, Path], repository: str, public: bool) -> str:
    """Returns the repository's address."""
    api = HfApi()
    url = api.create_repo(repository, private=not public, exist_ok=True)
    # A repository that was there already keeps its visibility.
    info = api.model_info(repository)
    if not public and not info.private:
        raise InputError(f"{repository} exists, and is public. Pass --public if anyone may see the adapter.")
    if public and info.private:
        raise InputError(
            f"{repository} exists, and is private. Leave out --public, or make it public in its settings on the Hub."
        )
    existing = [file.rfilename for file in info.siblings or ()]
    if "config.json" in existing:
        raise InputError(f"{repository} holds a model, whose tokenizer the adapter's would replace. Choose another.")
    # An earlier adapter's files would be loaded with the new one. The repository's history keeps them.
    stale = [name for name in existing if name.partition("/")[0] in ADAPTER_FILES and name not in files]
    operations: list[CommitOperation] = [CommitOperationAdd(name, path) for name, path in files.items()]
    operations += [CommitOperationDelete(name) for name in stale]
    api.create_commit(repository, operations, commit_message="Upload the adapter with lorafleet")
    return str(url)


def _upload_error(repository: str, error: Exception) -> InputError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    reason = getattr(error, "server_message", None) or first_line(error)
    remedy = f"{_LOG_IN} to {repository.partition('/')[0]}" if status in (401, 403) else "Check that, and try again"
    return InputError(f"{repository}: the upload failed ({reason.rstrip('.')}). {remedy}.")
