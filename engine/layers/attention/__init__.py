"""Causal self-attention with grouped heads. Families need only its spec."""

from engine.layers.attention.spec import AttentionSpec, QkNorms, QueryScaling

__all__ = ["AttentionSpec", "QkNorms", "QueryScaling"]
