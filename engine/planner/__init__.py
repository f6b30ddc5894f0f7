"""Chooses a layout from sizes alone, before any weight is read. Every rank derives the same plan."""
