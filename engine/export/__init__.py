"""The commands that take a trained adapter: eval, generate, merge, export and publish."""
