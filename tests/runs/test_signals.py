import os
import subprocess
import sys

from tests.support.ranks import ROOT

PROGRAM = """
import os, queue, signal, time
import triton
from triton.backends.compiler import GPUTarget
from engine.signals import listening

@triton.jit
def nothing():
    pass

received = queue.Queue()
with listening(received.put):
    triton.compile(triton.compiler.ASTSource(nothing, {}), target=GPUTarget("cuda", 80, 32))
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGUSR1)
    print(received.get(timeout=5).name)
"""


def test_a_signal_is_still_heard_after_triton_has_compiled(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, env=env, timeout=100)
    assert done.stdout == "SIGUSR1\n", done.stderr
