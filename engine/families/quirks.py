"""What the generic path has to know of single families."""

from torch import nn


def is_plain_linear(module: nn.Module) -> bool:
    """Other subclasses of nn.Linear, such as routers, compute something else."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


def is_plain_head(module: nn.Module) -> bool:
    """Ergo's only returns its logits in fp32."""
    return is_plain_linear(module) or type(module).__name__ == "ErgoLinearWithFP32Output"


def takes_adapter(owner: nn.Module, name: str) -> bool:
    """Some modules read a child's weight directly, so an adapter there would do nothing.

    Mamba's kernels do so with two, which PEFT refuses too, and LongCat's router with its only one.
    """
    if type(owner).__name__ == "LongcatFlashTopkRouter":
        return False
    return not (name in ("dt_proj", "out_proj") and "Mixer" in type(owner).__name__)
