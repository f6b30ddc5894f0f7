"""The parts of a decoder, each with a hand-written forward and backward, and its cost."""
