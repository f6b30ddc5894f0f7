"""The model and the optimizer that take a training step. The subfolders set them up, save them and drive them."""
