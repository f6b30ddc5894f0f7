"""A thread beside the training, which stops the run on a signal to any rank without waiting for the step to end.

What a checkpoint holds changes only inside `changing_state` sections. To stop, the ranks agree on how many such
sections to allow. Once those are done the state stands still, and this thread saves it while the abandoned step
runs on.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from engine.errors import Diverged, Stopped, VitalThread
from engine.parallel.heartbeat import Heartbeat
from engine.parallel.ranks import Ranks
from engine.signals import listening

_SECONDS_BETWEEN_HEARTBEATS = 0.2
# After a failure the other ranks may never finish, so this rank waits only so long for its thread.
_JOIN_SECONDS_AFTER_FAILURE = 2

# Returns a count that rises as long as this rank works.
Progress = Callable[[], int]
# Gets ranks with a process group that only the watching threads use. Returns a sentence on where the run stands, or
# None if the run is finished anyway.
Save = Callable[[Ranks], str | None]


class StopWatcher:
    def __init__(self, ranks: Ranks) -> None:
        self._heartbeat = Heartbeat(ranks)
        # In the default stream, a stop's copies would queue behind the abandoned step. So might making a stream then.
        self._stream = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self._signal = 0  # the number of the last one that this rank has received
        self._wake = threading.Event()
        self._closed = threading.Event()
        # The condition guards the attributes below it.
        self._condition = threading.Condition()
        self._sections_entered = 0
        self._sections_completed = 0
        self._sections_allowed: int | None = None  # no limit before a signal
        self._training_has_ended = False
        self._raised: BaseException | None = None  # by the watching thread

    @contextmanager
    def running(self, progress: Progress, save: Save) -> Iterator[None]:
        """The threads raise what ends the run, which the command line catches. The next section raises it too."""
        thread = VitalThread(lambda: self._watch(progress, save))
        VitalThread(lambda: self._heartbeat.listen(self._closed)).start()
        join_seconds: float | None = _JOIN_SECONDS_AFTER_FAILURE
        with listening(self._on_signal):
            thread.start()
            try:
                yield
                join_seconds = None
            finally:
                with self._condition:
                    self._training_has_ended = True
                    self._condition.notify_all()
                self._wake.set()
                thread.join(join_seconds)
                self._closed.set()
        self._heartbeat.close()

    @contextmanager
    def changing_state(self) -> Iterator[None]:
        """Every rank enters the same sections, each right after a collective, so that none waits long inside."""
        with self._condition:
            self._condition.wait_for(lambda: self._raised or self._may_enter_section())
            if self._raised:
                raise self._raised
            self._sections_entered += 1
        try:
            yield
        except Diverged:
            self._complete_section()  # any other error may have left the state half changed
            raise
        self._complete_section()

    def raise_if_signalled(self, ranks: Ranks, where_it_stands: str) -> None:
        """After `running`, which does not raise if a signal comes when there is nothing left to save."""
        if received := max(ranks.gather(int(self._signal))):
            raise _stopped(signal.Signals(received), where_it_stands)

    def _complete_section(self) -> None:
        with self._condition:
            self._sections_completed += 1
            self._condition.notify_all()

    def _may_enter_section(self) -> bool:
        return self._sections_allowed is None or self._sections_entered < self._sections_allowed

    def _on_signal(self, received: signal.Signals) -> None:
        self._signal = received
        self._wake.set()

    def _watch(self, progress: Progress, save: Save) -> None:
        try:
            self._exchange_heartbeats(progress, save)
        except BaseException as error:
            with self._condition:
                self._raised = error
                self._condition.notify_all()
            raise

    def _exchange_heartbeats(self, progress: Progress, save: Save) -> None:
        """It returns when training has ended on every rank, or after a signal to any."""
        ranks = self._heartbeat.ranks
        if ranks.device.type == "cuda":
            torch.cuda.set_device(ranks.device)  # a new thread starts on GPU 0
        while True:
            self._wake.wait(_SECONDS_BETWEEN_HEARTBEATS)
            self._wake.clear()
            own_progress = progress() + self._sections_completed
            ended, signals, counts = self._heartbeat.swap(self._training_has_ended, self._signal, own_progress)
            if all(ended):
                return
            if any(signals):
                self._stop(signal.Signals(max(signals)), save)
                return
            if ranks.size > 1:
                self._heartbeat.check_progress(counts)

    def _stop(self, received: signal.Signals, save: Save) -> None:
        # This rank enters no further section until it is known how far the furthest rank has come.
        with self._condition:
            self._sections_allowed = self._sections_entered
        (entered_by_rank,) = self._heartbeat.swap(self._sections_entered)
        allowed = max(entered_by_rank)
        with self._condition:
            self._sections_allowed = allowed
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._sections_completed == allowed or self._training_has_ended)
        if self._sections_completed < allowed:
            return  # a failure has left the state half changed
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            where_it_stands = save(self._heartbeat.ranks)
        if where_it_stands:
            raise _stopped(received, where_it_stands)


def _stopped(received: signal.Signals, where_it_stands: str) -> Stopped:
    return Stopped(f"Stopped by {received.name}. {where_it_stands}")
