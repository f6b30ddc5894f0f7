"""bitsandbytes is slow to import and most runs never need it, so it is imported on demand, through here."""

import importlib
import logging
import sys
from typing import Any


def import_bitsandbytes() -> Any:
    """Import it while the `kernels` package is hidden.

    On some CPUs, bitsandbytes would otherwise use that package to download a kernel from the Hub, and run it.
    """
    if "bitsandbytes" in sys.modules:
        return sys.modules["bitsandbytes"]
    modules: dict[str, Any] = sys.modules
    kernels_package = modules.get("kernels")
    cpu_backend_log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"] = None  # importing it now raises ImportError
    cpu_backend_log.disabled = True  # it would tell the user to install the package
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels_package:
            modules["kernels"] = kernels_package
        cpu_backend_log.disabled = False
