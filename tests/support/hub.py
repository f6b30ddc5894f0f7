"""A Hub on loopback, with as much of its protocol as uploading and downloading a model takes."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, hf_api

TOKEN = "hf_madeUpForTheTests"
_REPOSITORY = r"(?P<name>[\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commits: int = 0
    branches: dict[str, "Repository"] = field(default_factory=dict)

    @classmethod
    def of(cls, folder):
        return cls(private=False, files={path.name: path.read_bytes() for path in folder.iterdir()})

    def at(self, revision):
        branches = {"main": self, **self.branches}
        return next((each for name, each in branches.items() if revision in (name, each.sha)), None)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(body)
        if self.path == "/api/validate-yaml":
            return self._send({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            return self._create(json.loads(body))
        found = re.match(rf"/api/models/{_REPOSITORY}/(preupload|commit)/main", self.path)
        if found[2] == "commit":
            return self._commit(found["name"], body)
        files = json.loads(body)["files"]
        self._send(
            {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        )

    def do_GET(self):
        path = urlsplit(self.path).path
        found = re.match(
            rf"(?:/api)?(?:/models|/datasets)?/{_REPOSITORY}(?:/(?P<action>\w+)/(?P<revision>[^/]+)/?(?P<file>.*))?",
            path,
        )
        repository = self.server.repositories.get(found["name"])
        if not repository:
            return self._send({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        repository = repository.at(unquote(found["revision"] or "main"))
        if not repository:
            return self._send({"error": "not found"}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.files
        if found["action"] == "resolve":
            headers = {"X-Repo-Commit": repository.sha}
            if found["file"] not in files:
                return self._send({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
            content = files[found["file"]]
            return self._send(content, 200, headers | {"ETag": f'"{_oid(content)}"'})
        if found["action"] == "tree":
            if found["file"]:
                return self._send({}, 404, {"X-Error-Code": "EntryNotFound"})
            return self._send([{"type": "file", "path": n, "size": len(c), "oid": _oid(c)} for n, c in files.items()])
        siblings = [{"rfilename": name} for name in files]
        self._send({"id": found["name"], "private": repository.private, "sha": repository.sha, "siblings": siblings})

    do_HEAD = do_GET

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        private = request.get("visibility") == "private" or request.get("private") is True
        self.server.repositories.setdefault(name, Repository(private))
        self._send({"url": f"{self.server.url}/{name}"}, status)

    def _commit(self, name, body):
        repository = self.server.repositories[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repository.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repository.files[line["value"]["path"]]
        repository.commits += 1
        self._send({"commitUrl": f"{self.server.url}/{name}/commit/{repository.sha}", "commitOid": repository.sha})

    def _send(self, value, status=200, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for key, text in {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving():
    """The server has a `url`, its `repositories` by name, and the bodies that it has `received`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories = {}
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def connected(tmp_path, monkeypatch):
    """As `serving`, with this process's client led to it. No other host can be reached meanwhile."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    with serving() as server:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        # transformers keeps a client of its own, with the address that was set when it was first used.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        huggingface_hub.close_session()  # its open connections lead elsewhere
        yield server
