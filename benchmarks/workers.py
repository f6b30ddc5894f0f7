"""Each trainer runs in a process of its own, because the peers patch what they import.

The process imports its libraries, says so, and waits for its job before it touches the GPU.
"""

import importlib
import json
import os
import subprocess
import sys

from engine.cli.rank import import_quickly

_MARK = "@benchmark "


def run_jobs(module, jobs):
    """Yield each job with its result, or with an "error".

    All workers import at once, and then use the GPU one at a time. The caller may change a job until it starts.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    commands = [[job.get("python", sys.executable), "-m", module, "--worker", job["trainer"]] for job in jobs]
    workers = [subprocess.Popen(command, **pipes) for command in commands]
    try:
        ready_messages = [_next_message(worker) for worker in workers]
        for job, worker, message in zip(jobs, workers, ready_messages, strict=True):
            if "error" not in message:
                print(json.dumps(job), file=worker.stdin, flush=True)
                message = _next_message(worker)
            worker.kill()  # a normal exit could wait for its child processes
            worker.wait()
            yield job | message
    finally:
        for worker in workers:
            worker.kill()


def _next_message(worker):
    output = []
    for line in worker.stdout:
        if _MARK in line:
            return json.loads(line.partition(_MARK)[2])
        output.append(line)
    print("".join(output[-12:]), file=sys.stderr)
    return {"error": output[-1].strip()[:80] if output else "no output"}


def serve(imports, measure):
    """A worker's main function. `imports` has each trainer's modules, and `measure` turns a job into its result."""
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    # Unsloth collects garbage a dozen times while it loads. That takes seconds, unless `import_quickly` has hidden the
    # libraries' objects from the collector.
    import_module = importlib.import_module if "--plain-imports" in sys.argv else import_quickly
    for module in imports[sys.argv[2]]:
        import_module(module)
    print(_MARK + "{}", flush=True)
    job = json.loads(input())
    print(_MARK + json.dumps(measure(job)), flush=True)
