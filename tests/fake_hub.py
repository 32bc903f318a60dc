"""A stand-in for the Hugging Face Hub on loopback, with the routes of an upload through LFS."""

import json
import re
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from servers import HOST

USER, WRITER, READER = "me", "may-write", "may-read"


@dataclass
class Repo:
    private: bool = True
    files: dict = field(default_factory=dict)
    commits: int = 0
    ignored: tuple = ()

    @property
    def head(self):
        return f"{self.commits:040x}"


@dataclass
class Hub:
    url: str = ""
    repos: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)
    refuses_commits: bool = False

    def answer(self, method, path, token, body):
        """Return a status and what JSON to send."""
        if method == "PUT":  # a signed address, which needs no token
            self.blobs[sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (WRITER, READER):
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(token, json.loads(body))
        route = r"/api/models/([^/]+/[^/]+)/?([\w-]*).*|/([^/]+/[^/]+)\.git/info/lfs/objects/batch"
        found = re.fullmatch(route, path)
        if not found or (name := found[1] or found[3]) not in self.repos:
            return 404, {"error": "Repository not found"}
        repo, action = self.repos[name], "batch" if found[3] else found[2]
        if action == "":
            return 200, {"id": name, "private": repo.private, "sha": repo.head}
        if action == "tree":
            return 200, [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in repo.files]
        if not may_write(token, name):
            return 403, {"error": "You have no write access"}
        return getattr(self, f"_{action.replace('-', '_')}")(repo, body)

    def _create(self, token, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        if not may_write(token, name):
            return 403, {"error": "You don't have the rights to create a model here"}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=asked.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _auth_check(self, _repo, _body):
        return 200, {}

    def _preupload(self, repo, body):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        files = [
            {"path": n, "uploadMode": modes[n], "shouldIgnore": n in repo.ignored} for n in names
        ]
        return 200, {"files": files}

    def _batch(self, _repo, body):
        actions = {"actions": {"upload": {"href": f"{self.url}/blob"}}}
        return 200, {"objects": [blob | actions for blob in json.loads(body)["objects"]]}

    def _commit(self, repo, body):
        if self.refuses_commits:
            return 500, {"error": "The storage is down"}
        header, *lines = map(json.loads, body.splitlines())
        assert header["value"]["parentCommit"] == repo.head
        for line in lines:
            assert line["key"] in ("file", "lfsFile"), "nothing is ever deleted"
            file = line["value"]
            content = self.blobs[file["oid"]] if "oid" in file else b64decode(file["content"])
            repo.files[file["path"]] = content
        repo.commits += 1
        return 200, {"commitUrl": f"{self.url}/a/b/commit/{repo.head}", "commitOid": repo.head}


def may_write(token, name):
    return token == WRITER and name.startswith(f"{USER}/")


@contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, answer = hub.answer(self.command, self.path.partition("?")[0], token, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(text := json.dumps(answer).encode()))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        hub.url = f"http://{HOST}:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
