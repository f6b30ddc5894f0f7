"""What every test rank imports. Nothing here may start CUDA."""

import torch

import engine.parallel.fsdp
import engine.parallel.pipeline
import engine.training.loop  # noqa: F401
import tests.support.reference

if not torch.cuda.is_available():
    import bitsandbytes  # noqa: F401

    import tests.support.quick_deepspeed  # noqa: F401
