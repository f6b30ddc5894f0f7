"""Finds the files and data sets that `data` names, and reads their rows as dicts."""
