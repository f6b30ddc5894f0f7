"""Ranks, and the modes in which they share the work. Nothing outside this folder asks which mode is on."""
