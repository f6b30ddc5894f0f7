"""How a command ends early: the first rank to fail prints the cause, once, and every rank exits."""

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from engine.errors import InputError, Stopped, TrainingError, VitalThread, memory_shortage
from engine.parallel import nccl
from engine.text import printable

# A launcher that watches its ranks knows more about a death than they do, so it gets time to report it first.
_GRACE_SECONDS = 3
_STORE_SECONDS = 5  # to wait for the ranks' key-value store
_POLL_SECONDS = 0.02
_MOST_POLLS = 100
_BROKEN_LINK = re.compile(r"gloo|NCCL|Connection (reset|closed)|Broken pipe")
_MEMORY_REMEDY = "Check that nothing else uses the GPU, then set a lower gpu_memory, or quantize: nf4."


class Ending:
    def __init__(self) -> None:
        # These three are set once this process has joined other ranks.
        self.store: Any = None
        self.rank = 0
        self.size = 1
        self._exiting = threading.Lock()  # several threads may notice a failure

    def exit_for(self, error: BaseException) -> NoReturn:
        if isinstance(error, Stopped):
            self._exit(f"lorafleet: {error.message}", error.STATUS)
        if isinstance(error, InputError | TrainingError):
            self._exit(f"lorafleet: {error}", 2 if isinstance(error, InputError) else 1)
        if isinstance(error, KeyboardInterrupt):
            self._exit("lorafleet: interrupted.", 130)
        if shortage := memory_shortage(error):
            self._exit(f"lorafleet: {shortage}. {_MEMORY_REMEDY}", 1)
        if self.store and _BROKEN_LINK.search(str(error)):
            time.sleep(2 * _GRACE_SECONDS)  # most likely a rank has died, and its neighbour is about to name it
        if nccl.is_nccl_error(error):
            self._exit(f"lorafleet: NCCL failed on rank {self.rank}: {nccl.explain(error)}", 1)
        self._exit("".join(traceback.format_exception(error)).rstrip(), 1)

    def on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.thread, VitalThread) and failure.exc_value:
            self.exit_for(failure.exc_value)
        threading.__excepthook__(failure)

    def on_rank_death(self, rank: int) -> NoReturn:
        is_unreported = False
        with self._exiting, self._exit_if_store_hangs("", 1), suppress(RuntimeError), muted(2):
            is_unreported = not self.store.check(["failure"])
        if is_unreported:
            time.sleep(_GRACE_SECONDS)
        self._exit(f"lorafleet: Rank {rank} is gone. If nobody killed it, check its node's memory and logs.", 1)

    def _exit(self, message: str, status: int) -> NoReturn:
        message = printable(message)  # it may quote the user's data
        with self._exiting:
            if self.store is None:
                print(message, file=sys.stderr, flush=True)
                if threading.current_thread() is threading.main_thread():
                    sys.exit(status)
            else:
                status = self._print_once(message, status)
            sys.stdout.flush()
            os._exit(status)  # a normal exit would wait on collectives that the other ranks will never join

    def _print_once(self, message: str, status: int) -> int:
        """Only the first rank to get here prints its message. Returns that rank's status.

        A launcher kills all ranks when one exits, so the others wait until the message is printed.
        """
        with self._exit_if_store_hangs(message + "\n", status), suppress(RuntimeError):
            with muted(2):
                is_first = self.store.add("failure/claims", 1) == 1
            if is_first:
                print(message, file=sys.stderr, flush=True)
                self.store.set("failure", str(status))
            with muted(2):
                status = int(self.store.get("failure"))
                self.store.add("failure/heard", 1)
                if self.rank == 0 and status == Stopped.STATUS:
                    self._wait_until_all_have_heard()
            return status
        # The store's host is gone. If that was rank 0, its end has been reported already. If it was the launcher,
        # rank 0 is still here, and nobody has printed anything.
        if self.rank == 0:
            print(message, file=sys.stderr, flush=True)
        return status

    def _wait_until_all_have_heard(self) -> None:
        """Rank 0 may host the store. If it left first, the other ranks would take a clean stop for its death."""
        for _ in range(_MOST_POLLS):
            if self.store.add("failure/heard", 0) >= self.size:
                return
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _exit_if_store_hangs(self, text: str, status: int) -> Iterator[None]:
        """If rank 0 hosts the store and hangs, calls to the store never return. Then rank 1 prints `text`."""
        stderr = os.dup(sys.stderr.fileno())  # a copy, because stderr may be muted when the timer fires

        def give_up() -> None:
            if self.rank == 1:
                os.write(stderr, text.encode())
            os._exit(status)

        timer = threading.Timer(_STORE_SECONDS, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


@contextmanager
def muted(descriptor: int) -> Iterator[None]:
    """Discard what C++ code writes to this descriptor, such as a stack trace when the store's host is gone."""
    with open(os.devnull, "w") as nowhere, open(os.dup(descriptor), "w") as original:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(original.fileno(), descriptor)
