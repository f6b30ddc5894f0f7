"""Running a command as one rank of many: rank 0 logs, and a failure is told once, by whoever meets it first."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from engine.errors import InputError, TrainingError
from engine.parallel.launchers import find_launch

_MEMORY_REMEDY = "\nlorafleet: out of memory. Lower micro_batch_tokens, or set recompute: all or quantize: nf4."


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, because the progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def run_as_rank(command: Callable[[], object]) -> None:
    store = None
    try:
        launch = find_launch()
        logger = logging.getLogger("engine")
        logger.handlers, logger.propagate = [_CurrentStderr()], False
        logger.setLevel(logging.ERROR if launch and launch.rank else logging.INFO)
        if launch:
            from engine.parallel.ranks import join

            store = join().store
        command()
    except (InputError, TrainingError) as error:
        _fail(f"lorafleet: {error}", 2 if isinstance(error, InputError) else 1, store)
    except KeyboardInterrupt:
        _fail("lorafleet: interrupted.", 130, store)
    except Exception as error:
        # By name, since torch may not be imported.
        out_of_memory = type(error).__name__ == "OutOfMemoryError"
        _fail(traceback.format_exc().rstrip() + _MEMORY_REMEDY * out_of_memory, 1, store)


def _fail(message: str, status: int, store: Any) -> NoReturn:
    if store is None:
        print(message, file=sys.stderr)
        sys.exit(status)
    import torch.distributed as dist

    # A launcher kills all ranks when one exits, so none leaves before the message is out. If the store is gone,
    # its host has failed first, and has been heard of.
    key = f"lorafleet/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    with suppress(dist.DistError):
        if store.add(f"{key}/claims", 1) == 1:
            print(message, file=sys.stderr, flush=True)
            store.set(key, str(status))
        status = int(store.get(key))
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait on collectives that the other ranks will never join
