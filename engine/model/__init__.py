"""The decoder: its description, its weights, its adapters and its hand-written passes."""
