"""A random checkpoint in bitsandbytes' NF4, for models whose 16-bit weights would fill a disk.

Only the first few layers have weights of their own, which the later ones repeat in turn. torch's file format stores a
repeated tensor once. A trainer that loads the file still makes a copy for each layer, as for any checkpoint.
"""

import re

import torch

from engine.weights.bnb import import_bitsandbytes

NF4_CONFIG = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
# A prime, so that layers which take turns in a buffer still differ.
_DISTINCT_LAYERS = 5


def random_nf4(sizes, random_tensor):
    """The tensors to store, by name. `random_tensor` takes a name and a size."""
    made = {}
    tensors = {}
    for name, size in sizes.items():
        original = re.sub(r"\.(\d+)\.", lambda number: f".{int(number[1]) % _DISTINCT_LAYERS}.", name)
        if original not in made:
            values = random_tensor(name, size)
            made[original] = _quantized(values) if name.endswith("proj.weight") else {"": values.cpu()}
        tensors |= {name + suffix: values for suffix, values in made[original].items()}
    return tensors


def _quantized(matrix):
    """By the suffixes of their keys."""
    packed, state = import_bitsandbytes().functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
    parts = {f".{name}": values for name, values in state.as_dict(packed=True).items()}
    return {suffix: torch.clone(values).cpu() for suffix, values in (parts | {"": packed}).items()}
