"""Checkpoints that are quantized already: by bitsandbytes, or to FP8 or MXFP4."""
