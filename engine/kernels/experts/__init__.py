"""The operations of a mixture of experts: routing, grouped matmuls, the activation and the sum over experts."""
