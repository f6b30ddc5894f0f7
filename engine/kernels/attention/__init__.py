"""Causal attention over packed rows."""
