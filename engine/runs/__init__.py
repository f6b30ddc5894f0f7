"""A run's folder and its checkpoints, as files. Only rank 0 comes here."""
