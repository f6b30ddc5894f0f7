"""Launches a Triton kernel several times from the same memory, and requires the same bits each time."""

import torch
import triton

_run = triton.JITFunction.run
LAUNCHES = 6
MOST_BYTES = 1 << 30
# It discards its partial sums from the cache, which leaves them undefined.
_LEAVES_GARBAGE = {"_sum_splits"}


def run_repeatably(kernel, *arguments, **options):
    memory = _memory_of([*arguments, *options.values()])
    is_skipped = options.get("warmup") or kernel.__name__ in _LEAVES_GARBAGE or sum(map(len, memory)) > MOST_BYTES
    if is_skipped or torch.cuda.is_current_stream_capturing():
        return _run(kernel, *arguments, **options)
    before = [each.clone() for each in memory]
    compiled = _run(kernel, *arguments, **options)
    first = [each.clone() for each in memory]
    for _ in range(LAUNCHES - 1):
        for each, earlier in zip(memory, before, strict=True):
            each.copy_(earlier)
        _run(kernel, *arguments, **options)
        assert all(map(torch.equal, memory, first)), f"{kernel.__name__} gives other bits each time"
    return compiled


def _memory_of(arguments):
    """The bytes of each storage, also of those behind tensor descriptors."""
    tensors = [each if torch.is_tensor(each) else getattr(each, "base", None) for each in arguments]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors if torch.is_tensor(each)}
    return [torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage) for storage in storages.values()]
