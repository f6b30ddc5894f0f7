"""The stacked experts of a random checkpoint, which would otherwise fill a disk.

Every stack is a view into the same random values, from another offset. torch's file format keeps views, so the file
holds about one stack. A trainer that loads it still makes a copy of each, as for any checkpoint.
"""

import math

import torch

# In values. It is no multiple of a row's length, so no two stacks share a row.
_OFFSET = 1088
_MXFP4_BLOCK = 32
# Scales of 2^-8 and 2^-7 make the values about as large as the 16-bit ones.
_MXFP4_EXPONENTS = range(119, 121)


def is_stack(name):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def random_stacks(sizes, is_mxfp4, generator):
    """The tensors to store, by name. `sizes` has each stack's size in transformers' module."""
    if not is_mxfp4:
        return _views(sizes, torch.bfloat16, generator.device, lambda x: x.normal_(0, 0.02, generator=generator))
    blocks = {}
    scales = {}
    for name, (experts, inputs, outputs) in sizes.items():
        scales[f"{name}_scales"] = (experts, outputs, inputs // _MXFP4_BLOCK)
        blocks[f"{name}_blocks"] = (experts, outputs, inputs // _MXFP4_BLOCK, _MXFP4_BLOCK // 2)
    return _random_bytes(blocks, range(256), generator) | _random_bytes(scales, _MXFP4_EXPONENTS, generator)


def _random_bytes(sizes, choices, generator):
    def fill(values):
        return values.random_(choices.start, choices.stop, generator=generator)

    return _views(sizes, torch.uint8, generator.device, fill)


def _views(sizes, dtype, device, fill):
    length = max(map(math.prod, sizes.values())) + _OFFSET * len(sizes)
    values = fill(torch.empty(length, dtype=dtype, device=device)).cpu()
    views = {}
    for number, (name, size) in enumerate(sizes.items()):
        views[name] = values.narrow(0, number * _OFFSET, math.prod(size)).view(size)
    return views
