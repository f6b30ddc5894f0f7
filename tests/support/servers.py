"""Real llama.cpp and real Ollama, on loopback and with their homes in temporary folders."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from engine.export.gguf.llama_cpp import DEFAULT_FOLDER, MODEL_CONVERTER, find_program

LLAMA_SERVER = find_program("llama-server")
OLLAMA = shutil.which("ollama", path=f"{sys.prefix}/ollama/bin") or shutil.which("ollama")
HAS_CONVERTER = (DEFAULT_FOLDER / MODEL_CONVERTER).exists()
needs_llama_cpp = pytest.mark.skipif(not (HAS_CONVERTER and LLAMA_SERVER), reason="needs `make llama-cpp`")
needs_ollama = pytest.mark.skipif(not (HAS_CONVERTER and OLLAMA), reason="needs `make llama-cpp ollama`")
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port, environment):
        self.port = port
        self.environment = environment

    def call(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data)
        try:
            with _WITHOUT_PROXY.open(request, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode()}") from None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(command, port, home, ready_path, **variables):
    """A request to another host would go to a proxy that answers nothing, and fail the test."""
    home.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as proxy, (home / "log").open("w") as log:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = {"HOME": str(home), "http_proxy": address, "https_proxy": address, **variables}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        server = Server(port, environment)
        try:
            while not _answers(server, ready_path):
                assert process.poll() is None, (home / "log").read_text(errors="replace")[-3000:]
                time.sleep(0.02)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        assert not select.select([proxy], [], [], 0)[0], "the server has tried to reach another host"


def _answers(server, path):
    try:
        return bool(server.call(path))
    except OSError:
        return False


def llama_server(gguf, *flags):
    """Its cache is in fp32, so that with an f32 file it differs from torch by little more than the order of sums."""
    port = _free_port()
    command = [LLAMA_SERVER, "-m", gguf, "--host", "127.0.0.1", "--port", port, "--offline", "--no-warmup"]
    command += ["-t", 1, "-c", 512, "-np", 1, "-fit", "off", "-fa", "off", "-ctk", "f32", "-ctv", "f32", *flags]
    return _running(list(map(str, command)), port, gguf.parent / "llama-home", "/health")


def llama_prompt(server, messages):
    """The tokens that llama.cpp makes of a conversation."""
    text = server.call("/apply-template", messages=messages)["prompt"]
    return server.call("/tokenize", content=text, add_special=True)["tokens"]


def llama_likeliest(server, prompt, count):
    """The likeliest next tokens, each with its log-probability."""
    # The server refuses to send half a character, which a random model may well write. The bias leaves the figures be.
    answer = server.call("/completion", prompt=prompt, n_predict=1, n_probs=count, logit_bias=[["e", 1000]])
    return {token["id"]: token["logprob"] for token in answer["completion_probabilities"][0]["top_logprobs"]}


def ollama_server(home):
    port = _free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    return _running([OLLAMA, "serve"], port, home, "/api/version", **variables)


def ollama_create(server, name, modelfile):
    done = subprocess.run([OLLAMA, "create", name, "-f", modelfile], env=server.environment, capture_output=True)
    assert done.returncode == 0, done.stderr[-1000:]


def ollama_chat(server, name, messages, **more):
    options = {"num_thread": 1} | more.pop("options", {})
    return server.call("/api/chat", model=name, messages=messages, stream=False, options=options, **more)


def ollama_prompt(server, name, messages):
    return ollama_chat(server, name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
