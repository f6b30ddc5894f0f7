"""Hub names, against a small server of the Hub's protocol on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import tiny
from tests.support.ranks import ROOT, run_command

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(base, tmp_path):
    """The names of the files that get downloaded, and the environment variables that lead a client to this server."""
    model_files = {path.name: path.read_bytes() for path in base.iterdir()} | {"consolidated.safetensors": b"unwanted"}
    data_files = {f"{split}.jsonl": f'{{"text": "{split}"}}\n'.encode() * 4 for split in ("train", "test")}
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = data_files if "datasets/" in self.path else model_files
            name = self.path.split("?")[0].rsplit("/", 1)[1]
            if "org/absent" in self.path:
                self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in self.path and name not in ("main", COMMIT):
                self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            elif "/tree/" in self.path or name == "paths-info":
                tree = [
                    {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for path, content in files.items()
                ]
                asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                self.reply(200, json.dumps([each for each in tree if not asked or each["path"] in asked]).encode())
            elif self.path.startswith("/api/"):
                info = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                self.reply(200, json.dumps(info).encode())
            elif "org/gated" in self.path:
                self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
            elif name not in files:
                self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            else:
                if self.command == "GET":
                    downloads.append(name)
                self.reply(
                    200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
                )

        do_HEAD = do_GET
        do_POST = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "CUDA_VISIBLE_DEVICES": "",
    }
    yield downloads, environment
    server.shutdown()


FETCH = """
import sys
from engine.errors import InputError
from engine.weights.source import ModelSource

for name in sys.argv[1:]:
    try:
        source = ModelSource.find(name)
        source.fetch_weights()
        print(sorted(path.name for path in source.folder.iterdir()))
    except InputError as error:
        print(error)
"""


def fetch(env, *names):
    """In a new process, since the Hub's client reads its variables when it is imported."""
    command = [sys.executable, "-c", FETCH, *names]
    return subprocess.check_output(command, text=True, cwd=ROOT, env=os.environ | env).splitlines()


@pytest.mark.slow
def test_downloaded_once_for_all_ranks_then_offline(hub, tmp_path):
    downloads, env = hub
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())
    result = run_command(
        "train", "--model=org/tiny", f"--data={data}", f"--output_dir={tmp_path}/run", "--nproc=2", env=env
    )
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["base_model_name_or_path"] == "org/tiny"
    assert "model.safetensors" in downloads
    assert "consolidated.safetensors" not in downloads
    assert fetch(env | {"HF_HUB_OFFLINE": "1"}, "org/tiny") == [str(sorted(downloads))]
    assert len(downloads) == len(set(downloads))


@pytest.mark.slow
def test_a_model_that_is_gated_or_absent(hub):
    gated, absent = fetch(hub[1], "org/gated", "org/absent")
    assert "https://huggingface.co/org/gated, then run `hf auth login`" in gated
    assert "no such model" in absent


READ = """
import sys, datasets, engine, transformers

datasets.config.USE_PARQUET_EXPORT = False  # that option asks another host
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
for name in sys.argv[2:]:
    try:
        print([tokenizer.decode(row.input_ids[1:-1]) for row in engine.read_examples(name, tokenizer)])
    except engine.InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_data_set_with_its_split(hub, base):
    names = ["org/rows", "org/rows:test", "org/rows:default:train[:50%]", "org/absent"]
    printed = subprocess.check_output([sys.executable, "-c", READ, base, *names], text=True, env=os.environ | hub[1])
    *found, absent = printed.splitlines()
    assert found == [str(["train"] * 4), str(["test"] * 4), str(["train"] * 2)]
    assert "it cannot be loaded from the Hub" in absent
