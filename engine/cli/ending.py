"""How a command ends early: the cause is told once, by the rank that meets it first, and every rank exits."""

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

# A launcher that watches its ranks knows more about a death than they do, so it gets to speak first.
_GRACE_SECONDS = 3
_STORE_SECONDS = 5
_BROKEN_LINK = re.compile(r"gloo|NCCL|Connection (reset|closed)|Broken pipe")
_MEMORY_REMEDY = "Check that nothing else uses the GPU, then set a lower gpu_memory, or quantize: nf4."


class Ending:
    def __init__(self) -> None:
        self.store: Any = None  # once there are other ranks
        self.rank, self.size = 0, 1
        self._speaking = threading.Lock()  # several threads may notice

    def because(self, error: BaseException) -> NoReturn:
        if isinstance(error, Stopped):
            self._end(f"lorafleet: {error.message}", error.STATUS)
        if isinstance(error, InputError | TrainingError):
            self._end(f"lorafleet: {error}", 2 if isinstance(error, InputError) else 1)
        if isinstance(error, KeyboardInterrupt):
            self._end("lorafleet: interrupted.", 130)
        if shortage := memory_shortage(error):
            self._end(f"lorafleet: {shortage}. {_MEMORY_REMEDY}", 1)
        if self.store and _BROKEN_LINK.search(str(error)):
            time.sleep(2 * _GRACE_SECONDS)  # most likely a rank has died, and its neighbour is about to name it
        if nccl.is_nccl_error(error):
            self._end(f"lorafleet: NCCL failed on rank {self.rank}: {nccl.explain(error)}", 1)
        self._end("".join(traceback.format_exception(error)).rstrip(), 1)

    def after_thread(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.thread, VitalThread) and failure.exc_value:
            self.because(failure.exc_value)
        threading.__excepthook__(failure)

    def mourn(self, rank: int) -> NoReturn:
        unexplained = False
        with self._speaking, self._patience("", 1), suppress(RuntimeError), muted(2):
            unexplained = not self.store.check(["failure"])
        time.sleep(_GRACE_SECONDS * unexplained)
        self._end(f"lorafleet: Rank {rank} is gone. If nobody killed it, check its node's memory and logs.", 1)

    def _end(self, message: str, status: int) -> NoReturn:
        message = printable(message)  # it may quote the user's data
        with self._speaking:
            if self.store is None:
                print(message, file=sys.stderr, flush=True)
                if threading.current_thread() is threading.main_thread():
                    sys.exit(status)
            else:
                status = self._tell_once(message, status)
            sys.stdout.flush()
            os._exit(status)  # a normal exit would wait on collectives that the other ranks will never join

    def _tell_once(self, message: str, status: int) -> int:
        """A launcher kills all ranks when one exits, so none leaves before the message is out."""
        with self._patience(message + "\n", status), suppress(RuntimeError):
            with muted(2):
                is_first = self.store.add("failure/claims", 1) == 1
            if is_first:
                print(message, file=sys.stderr, flush=True)
                self.store.set("failure", str(status))
            with muted(2):
                status = int(self.store.get("failure"))
                self.store.add("failure/heard", 1)
                # Rank 0 may be the store's host. The others stop with it, and should not take its exit for a death.
                for _ in range(100 if self.rank == 0 and status == Stopped.STATUS else 0):
                    time.sleep(0.02 * (self.store.add("failure/heard", 0) < self.size))
            return status
        # The store's host is gone. If that was a rank, it has been heard of; if it was the launcher, nobody has spoken.
        if self.rank == 0:
            print(message, file=sys.stderr, flush=True)
        return status

    @contextmanager
    def _patience(self, text: str, status: int) -> Iterator[None]:
        """A store on a rank 0 that hangs never answers. Then rank 1 speaks."""
        stderr = os.dup(sys.stderr.fileno())  # as it is before it is muted

        def give_up() -> None:
            os.write(stderr, text.encode() * (self.rank == 1))
            os._exit(status)

        (timer := threading.Timer(_STORE_SECONDS, give_up)).start()
        try:
            yield
        finally:
            timer.cancel()


@contextmanager
def muted(descriptor: int) -> Iterator[None]:
    """For what C++ code prints, such as the stack of a store whose host is gone, before it raises."""
    with open(os.devnull, "w") as nowhere, open(os.dup(descriptor), "w") as original:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(original.fileno(), descriptor)
