"""Rewards for naming the larger of two numbers. They get the answers, and each column of the rows, as lists."""

import re


def is_right(completions, answer, **others):
    """Whether the first number that the model names is the larger one."""
    numbers = [re.search(r"\d+", text) for text in completions]
    return [float(bool(number) and number[0] == right) for number, right in zip(numbers, answer, strict=True)]


def is_brief(completions, **others):
    """1 for a bare number, and less for longer answers."""
    return [min(2 / len(text), 1.0) if re.search(r"\d", text) else 0.0 for text in completions]
