"""Loopback stand-ins for a plain web server and for the part of the Hub that serves datasets."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "a1" * 17


@dataclass
class Repository:
    gated: bool = False
    commits: dict = field(default_factory=dict)
    """For each commit, the files' content by path."""
    branches: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files))).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = dict(files), sha
        return sha


class Hub(ThreadingHTTPServer):
    """`repositories` holds datasets by id. `files` are served at /files/NAME, as any web server would."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.files = {}
        self.honours_ranges = True
        self.signature = None
        """If set, files are served only to URLs whose query is this."""
        self.paths = []
        self.authorizations = set()
        self.cdn = None
        """If set, another server, to which a dataset's files are redirected with a signature."""
        self.stale_signatures = 0
        """How many of the next redirects carry a signature that has expired."""
        self.renamed = {}
        """A dataset's id by its former one."""

    def dataset(self, name, files, gated=False):
        repository = self.repositories[name] = Repository(gated)
        repository.commit(files)
        return repository

    def handle_error(self, request, client_address):
        """Clients hang up on a reply that they need no more of."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.paths.append(self.path)
        self.server.authorizations.add(self.headers["Authorization"])
        if new_name := self.server.renamed.get(url.path.removeprefix("/api/datasets/")):
            return self.reply(307, {"Location": f"/api/datasets/{new_name}?{url.query}"})
        if url.path.startswith("/files/"):
            if self.server.signature not in (None, url.query):
                return self.reply(403)
            return self.send_file(self.server.files.get(unquote(url.path).removeprefix("/files/")))
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", url.path)
        repository = match and self.server.repositories.get(match[1])
        if not repository:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        revision, path = unquote(match[3] or "main"), unquote(match[4] or "")
        sha = repository.branches.get(revision, revision)
        if sha not in repository.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[sha]
        if match[2] == "tree":
            return self.send_tree(files, path, "recursive=true" in url.query.lower())
        if match[2] != "resolve":
            return self.reply(200, body=json.dumps({"id": match[1], "sha": sha}).encode())
        if repository.gated and path != "README.md" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if self.server.cdn and path in files:
            return self.redirect_to_cdn(files[path])
        return self.send_file(files.get(path))

    do_HEAD = do_GET

    def redirect_to_cdn(self, content):
        cdn, name = self.server.cdn, hashlib.sha256(content).hexdigest()
        cdn.files[name] = content
        signature = "Signature=stale-secret" if self.server.stale_signatures else cdn.signature
        self.server.stale_signatures = max(0, self.server.stale_signatures - 1)
        return self.reply(302, {"Location": f"{cdn.url}/files/{name}?{signature}"})

    def send_tree(self, files, folder, recursive):
        prefix = f"{folder}/".lstrip("/")
        below = [path for path in files if path.startswith(prefix)]
        if not below:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        entries = [
            {"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40}
            for path in below
            if recursive or "/" not in path.removeprefix(prefix)
        ]
        return self.reply(200, body=json.dumps(entries).encode())

    def send_file(self, content):
        if content is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not wanted or not self.server.honours_ranges:
            return self.reply(200, headers, content)
        start, end = int(wanted[1]), min(len(content), int(wanted[2] or len(content)) + 1)
        if start >= end:
            return self.reply(416, headers | {"Content-Range": f"bytes */{len(content)}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return self.reply(206, headers, content[start:end])

    def reply(self, status, headers=None, body=b""):
        self.send_response_only(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def point_client_at(url, monkeypatch):
    """What HF_ENDPOINT does to a new process, for this one, whose client has already read it."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "/nonexistent/token")
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
