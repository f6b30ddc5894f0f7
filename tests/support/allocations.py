"""Tracing the tensors that a call allocates."""

from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traced(NamedTuple):
    peak: int  # bytes that the call has held at once
    left: int  # and that its result, or anything else, still holds when it returns


class _NewStorages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        # On torch 2.7, the garbage collector clears Python's weak references to storages that are still in use.
        self.storages = set()
        self.peak = 0

    def live_bytes(self):
        """Asked anew each time, as FSDP resizes storages in place."""
        self.storages = {each for each in self.storages if not each.expired()}
        return sum(torch.UntypedStorage._new_with_weak_ptr(each.cdata).nbytes() for each in self.storages)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.storages |= _storages_in(result) - _storages_in((arguments, options))
        self.peak = max(self.peak, self.live_bytes())
        return result


def _storages_in(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter)]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if not tensor.is_meta}


def trace(call):
    """Tensors from before the call are not counted, and nor are temporaries inside one of torch's operators."""
    with _NewStorages() as tracer:
        result = call()
    left = tracer.live_bytes()
    del result
    return Traced(tracer.peak, left)
