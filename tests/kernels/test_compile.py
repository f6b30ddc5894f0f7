import json
import os
import re
import subprocess
import sys

from engine.hardware.profile import GpuProfile
from engine.kernels.launch import HAS_TENSOR_DESCRIPTORS
from tests.support.ranks import ROOT

GPUS = {"gtx1070": (6, 1), "v100-16gb": (7, 0), "t4": (7, 5), "a100-40gb": (8, 0), "h100": (9, 0)}
# The operations whose kernels are not all in the file of their name.
FILES = {
    "lora": ["lora/matmuls", "lora/dropout_matmuls", "splits"],
    "grouped_matmul": ["experts/matmul", "experts/row_tiles"],
    "expert_activation": ["experts/activation"],
    **{name: [f"experts/{name}"] for name in ("routing", "outer_products", "combine")},
    "cached_attention": ["attention/cached"],
    "recurrent_delta_rule": ["deltanet/recurrent"],
    "fp8": [f"fp8/{name}" for name in ("rounding", "terms", "matmul")],
    "repeats": ["attention/repeats"],
    "staging": ["lora/staging"],
    "attention_gate": ["attention/gate"],
    "attention_sinks": ["attention/sinks"],
    "window_attention": ["attention/window"],
    "wide_attention": ["attention/wide"],
    **{name: [f"deltanet/{name}"] for name in ("convolution", "delta_rule", "gated_norm")},
}
if HAS_TENSOR_DESCRIPTORS:
    FILES["fp8"].append("fp8/hopper")


def test_every_kernel_in_use_compiles_for_each_generation_within_its_shared_memory():
    command = [sys.executable, "-m", "tests.support.compile_kernels", *GPUS]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    for name, shared_memory in json.loads(done.stdout).items():
        gpu = GpuProfile.named(name)
        files = [file for operation in gpu.triton_kernels for file in FILES.get(operation, [operation])]
        sources = [(ROOT / f"engine/kernels/{file}.py").read_text() for file in files]
        assert gpu.capability == GPUS[name]
        assert set(shared_memory) == {kernel for text in sources for kernel in re.findall(r"(?m)^ +(_\w+)\[", text)}
        assert max(shared_memory.values()) <= gpu.shared_memory
