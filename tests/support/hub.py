"""A Hub on loopback, with as much of its protocol as uploading and downloading a model takes."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_madeUpForTheTests"
_REPOSITORY = r"(?P<name>[\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commits: int = 0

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
        found = re.match(rf"(?:/api/models)?/{_REPOSITORY}(?:/(?P<action>\w+)/\w+/?(?P<file>.*))?", path)
        repository = self.server.repositories.get(found["name"])
        if not repository:
            return self._send({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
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
