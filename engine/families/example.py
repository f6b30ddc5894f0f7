"""A model of any size with the proportions of Llama 3, for benchmarks."""

from typing import Any

import transformers

_HEAD_DIM = 128


def example_config(layers: int, hidden: int, vocab: int) -> Any:
    heads = hidden // _HEAD_DIM
    return transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        dtype="bfloat16",
    )
