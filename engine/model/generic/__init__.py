"""The generic path: transformers' own layers, for any model outside the fused families."""
