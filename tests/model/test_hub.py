"""Hub names, against a small server of the Hub's protocol on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import tiny
from tests.support.ranks import run_command

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(base, tmp_path):
    files = {path.name: path.read_bytes() for path in base.iterdir()} | {"consolidated.safetensors": b"unwanted"}
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.split("?")[0].rsplit("/", 1)[1]
            if "org/absent" in self.path:
                self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in self.path:
                tree = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                self.reply(200, json.dumps(tree).encode())
            elif self.path.startswith("/api/"):
                info = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                self.reply(200, json.dumps(info).encode())
            elif "org/gated" in self.path:
                self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
            else:
                downloads.extend([name] * (self.command == "GET"))
                self.reply(
                    200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
                )

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.make_rows())

    def train(model, output, *flags, offline=False):
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": str(int(offline)), "HF_TOKEN": "",
            "CUDA_VISIBLE_DEVICES": "",
        }  # fmt: skip
        return run_command(
            "train", "--model", model, "--data", data, "--output_dir", tmp_path / output, *flags, env=env
        )

    yield train, downloads
    server.shutdown()


def test_downloaded_once_for_all_ranks_then_offline(hub, tmp_path):
    train, downloads = hub
    result = train("org/tiny", "first", "--nproc", 2)
    assert result.returncode == 0, result.stderr
    assert "model.safetensors" in downloads
    assert "consolidated.safetensors" not in downloads
    assert len(downloads) == len(set(downloads))
    result = train("org/tiny", "second", offline=True)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "second/adapter_config.json").read_text())["base_model_name_or_path"] == "org/tiny"


@pytest.mark.parametrize(
    ("model", "message"),
    [("org/gated", "https://huggingface.co/org/gated, then run `hf auth login`"), ("org/absent", "no such model")],
)
def test_a_model_that_cannot_be_had(hub, model, message):
    result = hub[0](model, "out")
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
