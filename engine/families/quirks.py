"""What the generic path has to know of single families."""

from torch import nn


def is_plain_linear(module: nn.Module) -> bool:
    """Other subclasses of nn.Linear, such as routers, compute something else."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


def takes_adapter(owner: nn.Module, name: str) -> bool:
    """Mamba's kernels read two weights directly, so an adapter there would do nothing. PEFT refuses it too."""
    return not (name in ("dt_proj", "out_proj") and "Mixer" in type(owner).__name__)
