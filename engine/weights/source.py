"""Finding a model: a folder, or a Hub name that is downloaded into the cache. No code from it is ever run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto

from engine.errors import InputError, first_line
from engine.text import read_json_object
from engine.weights.files import WEIGHT_FILES, stored_keys, weight_files
from engine.weights.multimodal import is_language_model, is_multimodal
from engine.weights.prequantized.keys import keys_with_scales
from engine.weights.renaming import Renaming
from engine.weights.skeleton import build_skeleton, module_name

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# The Tekken format fixes these, but transformers does not set them when it converts a tekken.json.
_TEKKEN_OPTIONS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class ModelSource:
    name: str  # the Hub name, or the folder's absolute path
    folder: Path
    on_hub: bool
    revision: str | None = None  # as the user gave it; `folder` holds the commit that it resolved to

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelSource":
        """Fetches everything but the weights, so that bad input is refused before the long download."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()), folder, on_hub=False)
        return cls(name, _download(name, _SMALL_FILES, revision), on_hub=True, revision=revision)

    def fetch_weights(self) -> None:
        """Downloads only one format, as many repositories hold the same weights two or three times."""
        if not self.on_hub:
            return
        for single in WEIGHT_FILES:
            files = weight_files(self.folder, single)
            # An index may have been left behind without its shards.
            for wanted in (files, [single]):
                if not all((self.folder / file).exists() for file in wanted):
                    _download(self.name, wanted, revision=self.folder.name)
                if all((self.folder / file).exists() for file in wanted):
                    return

    def read_config(self) -> Any:
        if not (self.folder / "config.json").exists():
            is_adapter = (self.folder / "adapter_config.json").exists()
            remedy = "It is an adapter: give it as init_adapter" if is_adapter else "Give a Hugging Face model"
            raise InputError(f"model {self.name} has no config.json. {remedy}.")
        fields = read_json_object(self.folder / "config.json")
        model_type = fields.get("model_type")
        if not isinstance(model_type, str) or not is_language_model(model_type):
            raise InputError(
                f"model {self.name}: its type {model_type!r} is not a causal language model that transformers knows, "
                "and a model's own code is never run. Use another model, or upgrade transformers."
            )
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            text_config = config.get_text_config()
        except Exception as error:  # transformers' validators raise classes of their own
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"model {self.name}: config.json is not valid ({reason}). Fix that file.") from None
        if is_multimodal(config) and (config.is_encoder_decoder or text_config.is_encoder_decoder):
            raise InputError(
                f"model {self.name} is not causal: its text model is part of an encoder-decoder. "
                "Use a decoder-only model."
            )
        if _is_bidirectional(config):
            raise InputError(
                f"model {self.name} is not causal: its tokens see those after them. Use a decoder-only model."
            )
        config.name_or_path = self.name
        if getattr(config, "tie_word_embeddings", False) and not getattr(text_config, "tie_word_embeddings", True):
            config.tie_word_embeddings = self._is_head_tied(config, is_stated="tie_word_embeddings" in fields)
        return config

    def quantized_parameters(self, config: Any) -> frozenset[str] | None:
        """The names of those that the checkpoint holds quantized. None if neither its weights nor an index is here."""
        keys = stored_keys(self.folder)
        if keys is None:
            return None
        renaming = Renaming(build_skeleton(config), keys_with_scales(dict.fromkeys(keys)))
        return frozenset({*renaming.keys, *renaming.converted})

    def _is_head_tied(self, config: Any, is_stated: bool) -> bool:
        """For a multimodal wrapper that ties its LM head, often just by default, although its text config does not.

        transformers then goes by the checkpoint: it ties the head unless one is stored.
        """
        keys = stored_keys(self.folder)
        if keys is None:
            return is_stated
        skeleton = build_skeleton(config)
        head = module_name(skeleton, skeleton.get_output_embeddings())
        embedding = module_name(skeleton, skeleton.get_input_embeddings())
        stored = Renaming(skeleton, keys)
        return not (f"{head}.weight" in stored and f"{embedding}.weight" in stored)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def read_tokenizer(folder: Path) -> Any:
    remedy = "Copy the model's tokenizer files into that folder."
    if not has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer. {remedy}")
    found = [file for file in (*_TOKENIZER_FILES, "tokenizer_config.json") if (folder / file).exists()]
    options = _TEKKEN_OPTIONS if found == ["tekken.json"] else {}
    try:
        # Where mistral-common is installed, a tekken.json would give a class that takes no template and no new token.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **options)
    except Exception as error:  # the Rust side raises plain Exception
        raise InputError(f"{folder}: the tokenizer does not load ({first_line(error)}). {remedy}") from None
    # Multimodal models may keep their template only in this file, which is their processor's.
    if not tokenizer.chat_template and (folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json_object(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _is_bidirectional(config: Any) -> bool:
    text = config.get_text_config()
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return bool(
        config.is_encoder_decoder
        or (is_encoder and not is_decoder)
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
    )


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"]))
    except GatedRepoError:
        problem = f"it is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}"
    except HFValidationError:
        problem = "no such folder, and it is not a Hub name. Check the path"
    except RevisionNotFoundError:
        problem = f"it has no branch, tag or commit {revision}. Pass one that it has as --revision"
    except RepositoryNotFoundError:
        problem = f"no such folder, and no such model on the Hub. Check the name; for a private model, {_LOG_IN}"
    except LocalEntryNotFoundError as error:
        reason = first_line(error.__cause__ or error)
        problem = (
            f"no such folder, and it is neither cached nor served by the Hub ({reason}). Check the name and the network"
        )
    except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
        problem = f"no such folder, and the download failed ({first_line(error)}). Check the name and the network"
    raise InputError(f"model {name}: {problem}.")
