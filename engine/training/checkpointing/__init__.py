"""Saving and restoring a model and its optimizer. engine.runs knows the files that this is stored in."""
