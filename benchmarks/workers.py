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
    """Yield each job with its result, or with an "error". All import at once; then one at a time has the GPU.

    A job may be changed until its turn comes.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    commands = [[job.get("python", sys.executable), "-m", module, "--worker", job["trainer"]] for job in jobs]
    workers = [subprocess.Popen(command, **pipes) for command in commands]
    try:
        greetings = [_next_message(worker) for worker in workers]
        for job, worker, message in zip(jobs, workers, greetings, strict=True):
            if "error" not in message:
                print(json.dumps(job), file=worker.stdin, flush=True)
                message = _next_message(worker)
            worker.kill()  # its helper processes could keep a polite exit waiting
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
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    for module in imports[sys.argv[2]]:
        # Unsloth's loading collects garbage a dozen times, which takes seconds unless the libraries are left out.
        (importlib.import_module if "--as-it-is" in sys.argv else import_quickly)(module)
    print(_MARK + "{}", flush=True)
    print(_MARK + json.dumps(measure(json.loads(input()))), flush=True)
