"""One file for each model family that runs on the fused layers."""
