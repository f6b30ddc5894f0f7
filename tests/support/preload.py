"""What every test rank imports. Nothing here may start CUDA, as bitsandbytes, DeepSpeed and some peft versions do."""

import torch

import engine.parallel.fsdp
import engine.parallel.pipeline
import engine.training.loop  # noqa: F401

if not torch.cuda.is_available():
    import bitsandbytes  # noqa: F401

    import tests.support.layouts
    import tests.support.quick_deepspeed  # noqa: F401
