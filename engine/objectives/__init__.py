"""What a run optimizes and measures. Each objective is one file, and has one line in registry.py."""
