"""Conversations -> text and tokens, through a chat template. Training, `generate` and the saved template share it."""
