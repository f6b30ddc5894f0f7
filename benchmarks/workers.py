"""Each trainer runs in a process of its own, because the peers patch what they import.

The process imports its libraries, says so, and waits for its job before it touches the GPU. Jobs that say how much GPU
memory they need (`gib`) can load, compile and warm up together. Each is then timed while the others are paused.
"""

import faulthandler
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from engine.cli.rank import import_quickly

_MARK = "@benchmark "
_IS_WARM = {"is_warm": True}
_POLL_SECONDS = 0.1
# The kernels that a paused process has queued still run.
_DRAIN_SECONDS = 1
_LINES_OF_A_FAILURE = 60


class Worker:
    """The process of one job. The caller may change `job` until it starts, except for its `environment`."""

    def __init__(self, module, job, log):
        self.job = job
        self.log = log
        self.result = None
        self._messages_read = 0
        command = [job.get("python", sys.executable), "-u", "-m", module, "--worker", job["trainer"]]
        environment = os.environ | job.get("environment", {})
        with log.open("w") as output:
            self._process = psutil.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0, env=environment
            )

    def run_alone(self):
        """Returns the job with its result, or with an "error"."""
        self.start()
        while self.result is None:
            time.sleep(_POLL_SECONDS)
            self.attend(others=[])
        return self.result

    def wait_for_imports(self):
        if self._messages_read == 0 and self.result is None:
            message = self._wait_for_message()
            if "error" in message:
                self._finish(message)

    def start(self):
        self.wait_for_imports()
        self._send(self.job)

    def attend(self, others):
        """If the job has warmed up, time it while `others` are paused. If it has ended, set `result`."""
        message = self._next_message()
        if message == _IS_WARM:
            with _paused(others):
                self._send({})
                message = self._wait_for_message()
        if message is not None:
            self._finish(message)

    def processes(self):
        """With its children, such as the compiler's."""
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def kill(self):
        _call_on_each(psutil.Process.kill, self.processes())
        self._process.wait()

    def _send(self, message):
        with suppress(BrokenPipeError):  # why the process has ended is in its log
            self._process.stdin.write(f"{json.dumps(message)}\n".encode())

    def _wait_for_message(self):
        while (message := self._next_message()) is None:
            time.sleep(_POLL_SECONDS)
        return message

    def _next_message(self):
        has_ended = self._process.poll() is not None
        *lines, _unfinished = self.log.read_text(errors="replace").split("\n")
        messages = [line.partition(_MARK)[2] for line in lines if _MARK in line]
        if len(messages) > self._messages_read:
            self._messages_read += 1
            return json.loads(messages[self._messages_read - 1])
        if not has_ended:
            return None
        ending = [line[:300] for line in lines[-_LINES_OF_A_FAILURE:]]
        print(f"This job ended with status {self._process.returncode}: {self.job}", *ending, sep="\n", file=sys.stderr)
        return {"error": f"status {self._process.returncode}"}

    def _finish(self, message):
        if "traceback" in message:
            print(f"This job failed: {self.job}\n{message.pop('traceback')}", file=sys.stderr)
        self.kill()  # a normal exit could wait for its child processes
        self.result = self.job | message


@contextmanager
def started(module, jobs):
    """A worker for each job. All of them import at once."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = []
        for number, job in enumerate(jobs):
            workers.append(Worker(module, job, Path(folder, f"{number}.log")))
            stack.callback(workers[-1].kill)
        yield workers


def wait_for_imports(workers):
    for worker in workers:
        worker.wait_for_imports()


def run_jobs(module, jobs):
    """Yield each job with its result, or with an "error". They use the GPU one at a time."""
    with started(module, jobs) as workers:
        wait_for_imports(workers)
        for worker in workers:
            yield worker.run_alone()


def run_together(workers, room_gib, can_start):
    """Run as many jobs at once as fit `room_gib`, and yield each worker when it has its result.

    A worker waits until `can_start` is true of it.
    """
    waiting = list(workers)
    running = []
    while waiting or running:
        for worker in list(waiting):
            needed_gib = sum(each.job["gib"] for each in [*running, worker])
            if can_start(worker) and (not running or needed_gib <= room_gib):
                waiting.remove(worker)
                running.append(worker)
                worker.start()
        time.sleep(_POLL_SECONDS)
        for worker in list(running):
            if worker.result is None:
                worker.attend(others=[each for each in running if each is not worker])
            if worker.result is not None:
                running.remove(worker)
                yield worker


@contextmanager
def _paused(workers):
    processes = [process for worker in workers for process in worker.processes()]
    _call_on_each(psutil.Process.suspend, processes)
    if processes:
        time.sleep(_DRAIN_SECONDS)
    try:
        yield
    finally:
        _call_on_each(psutil.Process.resume, processes)


def _call_on_each(method, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            method(process)


def serve(imports, measure):
    """A worker's main function. `imports` has each trainer's modules, and `measure` turns a job into its result.

    A job that takes longer than its `timeout`, in seconds, prints where it is and ends.
    """
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    # This patch is for fp16. It also keeps Unsloth from compiling DeltaNet's layers as a whole, which would slow it.
    os.environ["UNSLOTH_GATED_NORM_FP16"] = "0"
    # Unsloth collects garbage a dozen times while it loads. That takes seconds, unless `import_quickly` has hidden the
    # libraries' objects from the collector.
    import_module = importlib.import_module if "--plain-imports" in sys.argv else import_quickly
    try:
        for module in imports[sys.argv[2]]:
            import_module(module)
        _say({})
        job = json.loads(input())
        if "timeout" in job:
            faulthandler.dump_traceback_later(job["timeout"], exit=True, file=sys.__stderr__)
        _say(measure(job))
    except Exception as error:
        _say({"error": f"{type(error).__name__}: {error}".splitlines()[0][:120], "traceback": traceback.format_exc()})


def wait_for_quiet():
    """A job calls this when it has warmed up. From then on it has the GPU and the cores to itself."""
    _say(_IS_WARM)
    input()


def _say(message):
    print(_MARK + json.dumps(message), flush=True)
