"""The signals that ask a run to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.errors import VitalThread

STOPPING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def listening(on_signal: Callable[[signal.Signals], object]) -> Iterator[None]:
    """`on_signal` is called from a thread. Python's own handlers would wait for the main one to leave torch."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        with open(reader, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if number[0] in STOPPING:
                    on_signal(signal.Signals(number[0]))

    VitalThread(listen).start()
    earlier_pipe = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    earlier = {each: signal.signal(each, lambda *_: None) for each in STOPPING}
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(writer)
