"""bitsandbytes is slow to import and most runs never need it, so it is imported on demand, through here."""

import importlib
import logging
import sys
from typing import Any


def import_bitsandbytes() -> Any:
    """On some CPUs its import would download a kernel from the Hub and run it, unless `kernels` cannot be imported."""
    if "bitsandbytes" not in sys.modules:
        modules: dict[str, Any] = sys.modules
        hub_loader, complaints = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
        modules["kernels"], complaints.disabled = None, True
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del modules["kernels"]
            if hub_loader:
                modules["kernels"] = hub_loader
            complaints.disabled = False
    return sys.modules["bitsandbytes"]
