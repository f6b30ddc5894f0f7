"""What the RMSNorm kernel costs, wherever it is called."""

from engine.layers.context import LayerContext


def rstd_bytes(tokens: int) -> int:
    """A norm keeps each token's 1 / RMS in fp32 for its backward."""
    return 4 * tokens


def norm_scratch_bytes(context: LayerContext, tokens: int, width: int) -> int:
    """The PyTorch fallback's backward holds five fp32 copies."""
    return 0 if "norm" in context.in_triton else 20 * tokens * width
