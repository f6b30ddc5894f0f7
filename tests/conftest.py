import gc
import os

# Asking for the cards this way leaves CUDA unstarted, so that ranks can still be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.support.quick_interpreter  # noqa: F401

import pytest
from hypothesis import settings

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Triton's interpreter makes the collector run often, and it need not walk the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def tied_base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    return tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()
