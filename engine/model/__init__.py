"""A model's definition, and the decoder that runs one rank's layers on the fused or the generic path."""
