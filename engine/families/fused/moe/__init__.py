"""The families that are mixtures of experts."""
