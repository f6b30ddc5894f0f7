import functools
import gc
import logging
import os
import tempfile

# Asking for the GPUs this way leaves CUDA unstarted, so that ranks can still be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# The tests' tokens stay out of the user's cache, but Hub downloads are still shared.
os.environ.setdefault("HF_HOME", os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"))
os.environ["XDG_CACHE_HOME"] = os.path.join(tempfile.gettempdir(), f"lorafleet-tests-{os.getuid()}")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.support.quick_interpreter  # noqa: F401

import pytest
from hypothesis import settings

from tests.support import tiny
from tests.support.zoo import FUSED, GENERIC

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Triton's interpreter makes the collector run often, and it need not walk the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def tied_base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    return tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="session")
def short_base(tmp_path_factory):
    """For Triton's interpreter, whose time goes with the layers."""
    return tiny.write_model(tmp_path_factory.mktemp("short"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def short_adapter(short_base, tmp_path_factory):
    return tiny.write_adapter(short_base, tmp_path_factory.mktemp("short-adapter"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """The base and an adapter for a name in tests/support/zoo.py."""

    @functools.cache
    def write(name):
        base = tiny.write_model(tmp_path_factory.mktemp(name), **(FUSED | GENERIC)[name])
        return base, tiny.write_adapter(base, tmp_path_factory.mktemp(f"{name}-adapter"))

    return write


@pytest.fixture
def said(caplog, monkeypatch):
    """The engine's log, which a command that ran earlier in this process may have taken over."""
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", True)
    caplog.set_level(logging.INFO, "engine")
    return caplog


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()
