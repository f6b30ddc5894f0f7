"""A thread beside the training, which stops the run on a signal to any rank without waiting for the step to end.

What a checkpoint holds changes only inside `changing`. To stop, the ranks agree on how many such sections to allow;
once those are done the state stands still, and this thread saves it while the abandoned step runs on.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from engine.errors import Stopped, VitalThread
from engine.parallel.heartbeat import Heartbeat
from engine.parallel.ranks import Ranks
from engine.signals import listening

_SECONDS_BETWEEN_SWAPS = 0.2


class Watch:
    def __init__(self, ranks: Ranks, progress: Callable[[], int], save: Callable[[Ranks], str | None]) -> None:
        """`save` gets ranks that only this thread talks through, and says where the run stands, unless it is over."""
        self._heartbeat, self._progress, self._save = Heartbeat(ranks), progress, save
        self._changed, self._wake, self._ended = threading.Condition(), threading.Event(), threading.Event()
        self._entered = self._completed = self._signal = 0
        self._allowed: int | None = None
        # Of its own, or a stop's copies would queue behind the abandoned step. By then, making one might wait too.
        self._stream = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self._done = False
        self._ending: BaseException | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """The threads raise what ends the run, which the command line catches. So does the next `changing`."""
        thread = VitalThread(self._watch)
        VitalThread(lambda: self._heartbeat.listen(self._ended)).start()
        patience: float | None = 2  # after a failure, the other ranks may never be done
        with listening(self._note):
            thread.start()
            try:
                yield
                patience = None
            finally:
                with self._changed:
                    self._done = True
                    self._changed.notify_all()
                self._wake.set()
                thread.join(patience)
                self._ended.set()
        self._heartbeat.close()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Every rank enters the same sections, each right after a collective, so that none waits long inside."""
        with self._changed:
            self._changed.wait_for(lambda: self._ending or self._allowed is None or self._entered < self._allowed)
            if self._ending:
                raise self._ending
            self._entered += 1
        yield
        with self._changed:
            self._completed += 1
            self._changed.notify_all()

    def _note(self, received: signal.Signals) -> None:
        self._signal = received
        self._wake.set()

    def _watch(self) -> None:
        try:
            if (device := self._heartbeat.ranks.device).type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
            while True:
                self._wake.wait(_SECONDS_BETWEEN_SWAPS)
                self._wake.clear()
                done, signals, progress = self._heartbeat.swap(
                    self._done, self._signal, self._progress() + self._completed
                )
                if all(done):
                    return
                if any(signals):
                    return self._stop(signal.Signals(max(signals)))
                if self._heartbeat.ranks.size > 1:
                    self._heartbeat.check_progress(progress)
        except BaseException as ending:
            with self._changed:
                self._ending = ending
                self._changed.notify_all()
            raise

    def _stop(self, received: signal.Signals) -> None:
        with self._changed:
            self._allowed = self._entered
        allowed = max(self._heartbeat.swap(self._entered)[0])
        with self._changed:
            self._allowed = allowed
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._completed == allowed or self._done)
        if self._completed < allowed:
            return  # a failure has left the state half changed
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if standing := self._save(self._heartbeat.ranks):
                raise Stopped(f"Stopped by {received.name}. {standing}")
