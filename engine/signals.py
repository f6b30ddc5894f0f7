"""The signals that ask a run to stop."""

import ctypes
import os
import selectors
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.errors import VitalThread

_SECONDS_BETWEEN_REINSTALLS = 0.05
# Unlike the signal module, these see what C libraries have installed, and work from any thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))


def _stop_signals() -> list[signal.Signals]:
    """SIGHUP is left out if it is ignored, which is how nohup keeps a run going."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up]


@contextmanager
def interrupting() -> Iterator[None]:
    """Each of the signals acts as Ctrl-C does, so that work which cannot be saved is at least cleaned up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = {each: signal.signal(each, signal.default_int_handler) for each in _stop_signals()}
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)


@contextmanager
def listening(on_signal: Callable[[signal.Signals], object]) -> Iterator[None]:
    """Call `on_signal` from a thread. A Python handler would not run until the main thread returns from torch."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    earlier_pipe = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    earlier = {each: signal.signal(each, lambda *_: None) for each in _stop_signals()}
    our_handlers = {each: _get_handler(each) for each in earlier}
    reinstalling = threading.Lock()

    def listen() -> None:
        with open(reader, "rb", buffering=0) as pipe, selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while True:
                # When Triton first compiles, LLVM takes these signals over, and would swallow SIGUSR1.
                while not selector.select(_SECONDS_BETWEEN_REINSTALLS):
                    with reinstalling:
                        for each, handler in our_handlers.items():
                            _set_handler(each, handler)
                number = pipe.read(1)
                if not number:
                    return
                if number[0] in earlier:
                    on_signal(signal.Signals(number[0]))

    VitalThread(listen).start()
    try:
        yield
    finally:
        with reinstalling:
            our_handlers.clear()
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(writer)
