"""Gated DeltaNet's operations, in the order in which they run: the convolution, the delta rule, the gated norm."""
