"""The kernels that only LoRA needs: its low-rank matmuls, and the copy of A and B to where the matmuls read them."""
