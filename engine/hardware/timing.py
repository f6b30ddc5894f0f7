"""A GPU's speed as measured here, by a matmul and two copies. It is cached, as the self-test's results are."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from engine.hardware.copy_stream import CopyStream
from engine.hardware.data_sheets import Speed
from engine.hardware.host import cache_folder

_SECONDS = 0.2  # for the matmul, and again for each copy
_WIDTH = 4096
_COPIED_BYTES = 192 << 20  # more than any GPU's cache
_HOST_BYTES = 16 << 20  # torch keeps pinned memory once it has had it


def measured_speed(device: torch.device, again: bool = False) -> Speed | None:
    """None if the GPU has no room for the test. `again` replaces the cached figures."""
    facts = f"{torch.cuda.get_device_properties(device).uuid} {torch.__version__}"
    path = cache_folder() / f"speed-{hashlib.sha256(facts.encode()).hexdigest()[:16]}.json"
    if not again:
        with suppress(OSError, ValueError, TypeError):
            flops, bandwidth, host_link = map(float, json.loads(path.read_bytes()))
            return Speed(flops, bandwidth, host_link=host_link, measured=True)
    try:
        speed = Speed(_matmul_flops(device), _copy_bandwidth(device), host_link=host_link_speed(device), measured=True)
    except torch.OutOfMemoryError:
        return None
    finally:
        torch.cuda.empty_cache()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([speed.flops, speed.bandwidth, speed.host_link]))
    return speed


def _matmul_flops(device: torch.device) -> float:
    dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    # Random, because zeros draw less power and so run faster.
    generator = torch.Generator(device).manual_seed(0)
    x, weight, out = torch.randn(3, _WIDTH, _WIDTH, dtype=dtype, device=device, generator=generator)
    return 2 * _WIDTH**3 / _seconds(lambda: torch.mm(x, weight.T, out=out), device)


def _copy_bandwidth(device: torch.device) -> float:
    source, target = torch.ones(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * _COPIED_BYTES / _seconds(lambda: target.copy_(source), device)


def host_link_speed(device: torch.device) -> float:
    source = torch.ones(_HOST_BYTES, dtype=torch.uint8, device="cpu")
    with suppress(RuntimeError):  # where pinning fails, offloading uses pageable memory too
        source = source.pin_memory()
    target = torch.empty_like(source, device=device)
    return _HOST_BYTES / _seconds(lambda: CopyStream.copy(target, source), device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time of one call, in the best of several rounds: the GPU has to warm up, and others may be using it."""

    def timed(count: int) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    timed(1)
    rounds = 4
    count = max(int(_SECONDS / rounds / timed(1)), 1)
    return min(timed(count) for _ in range(rounds))
