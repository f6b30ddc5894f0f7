"""The self-test: before a run, each Triton kernel is compared with its PyTorch reference on the GPU at hand."""
