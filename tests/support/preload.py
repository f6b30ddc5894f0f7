"""What every test rank imports. Nothing here may start CUDA, as bitsandbytes, DeepSpeed and some peft versions do."""

import gc

import torch
import torch.distributed.fsdp

import engine.parallel.modes.pipeline_schedule
import engine.training.load

if not torch.cuda.is_available():
    import bitsandbytes  # noqa: F401

    import engine.cli.main
    import engine.training.loop.train  # noqa: F401
    import tests.support.layouts
    import tests.support.quick_deepspeed
    import tests.support.quick_interpreter  # noqa: F401

# Otherwise each rank's garbage collector walks all these modules, which copies their pages.
gc.freeze()
