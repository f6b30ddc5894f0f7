"""Matmuls with a frozen weight in FP8 (e4m3). The activations are rounded to FP8 too, with a scale for each token."""
