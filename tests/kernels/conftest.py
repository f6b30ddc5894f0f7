import pytest
import torch
import triton

from tests.support.repeatable import run_repeatably


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _launches_are_repeatable(monkeypatch):
    """A race may stay within a test's tolerance. It cannot give the same bits each time."""
    if torch.cuda.is_available():
        monkeypatch.setattr(triton.JITFunction, "run", run_repeatably)
