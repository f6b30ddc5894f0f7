"""Decides how memory is spent."""
