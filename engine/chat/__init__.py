"""Turns conversations into text and tokens through a chat template, alike for training, `generate` and servers.

An *answer* is a message of the assistant. The *generation prompt* is the text that a template renders before an answer.
A *probe* is a small made-up conversation that shows how a template behaves. Start reading at encoder.py.
"""
