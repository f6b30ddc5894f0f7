"""Triton's interpreter spends a fifth of its time on overflow checks whose results only its debug mode reads."""

from dataclasses import replace

from triton.runtime.interpreter import interpreter_builder

interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
