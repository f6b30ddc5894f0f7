"""Turns rows into token ids and labels, on all cores, and counts the rows that are dropped or truncated."""
