"""Only the first import of bitsandbytes matters, so each case is a new process."""

import subprocess
import sys

import pytest

from engine.weights.bnb import import_bitsandbytes
from tests.support.ranks import ROOT

PROGRAM = """
import sys
import engine, kernels
from engine.cli.main import main

kernels.get_kernel = lambda *_, **__: print("asked the Hub for code")
base, adapter = sys.argv[1:]
{}
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
print("done")
"""


@pytest.mark.parametrize(
    "use",
    [
        "engine.load(base, quantize='nf4')",
        pytest.param("engine.Optimizer(engine.load(base), optimizer='adamw_8bit')", marks=pytest.mark.slow),
        pytest.param("main(['generate', adapter, '--quantize', 'nf4', '--prompt', 'one'])", marks=pytest.mark.slow),
    ],
)
def test_no_kernel_is_fetched_from_the_hub(base, adapter, use):
    pytest.importorskip("kernels")
    if not import_bitsandbytes().functional.has_avx512bf16():
        pytest.skip("bitsandbytes fetches a kernel only on CPUs with AVX-512 BF16")
    command = [sys.executable, "-c", PROGRAM.format(use), base, adapter]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=200)
    assert done.stdout.endswith("done\n"), done.stderr
    assert "asked the Hub" not in done.stdout
    assert "kernels-community" not in done.stderr
