"""One file for each family that runs on the fused layers. It only composes parts."""
