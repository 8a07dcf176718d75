"""A stand-in for the Hub on loopback, with just what the real client needs to upload a dataset."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_" + "dummy" * 7
USER = "me"
_COMMIT = "0" * 40


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.tar filter=lfs\n"})
    commits: list = field(default_factory=list)
    """The paths that each one added."""

    def save(self, folder):
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return folder


@dataclass
class Hub:
    endpoint: str = ""
    repositories: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)
    commits_left: int = 10**6
    """After these it answers as the Hub does at its hourly limit."""

    def create(self, body):
        request = json.loads(body)
        if request["organization"] not in (None, USER):
            return 403, {"error": "You don't have the rights to create a dataset under this namespace"}
        assert request["type"] == "dataset"
        name = f"{USER}/{request['name']}"
        status = 409 if name in self.repositories else 200
        private = request.get("visibility") == "private" or bool(request.get("private"))
        self.repositories.setdefault(name, Repository(private))
        return status, {"url": f"{self.endpoint}/datasets/{name}"}

    def info(self, body, name):
        if name not in self.repositories:
            return 404, {"error": "Repository not found"}
        return 200, {"id": name, "private": self.repositories[name].private, "sha": _COMMIT}

    def tree(self, body, name):
        return 200, [
            {"type": "file", "path": path, "size": len(content), "oid": _git_hash(content)}
            for path, content in self.repositories[name].files.items()
        ]

    def validate(self, body):
        yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
        return 200, {}

    def preupload(self, body, name):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if path.endswith((".tar", ".npz", ".safetensors")) else "regular" for path in paths]
        pairs = zip(paths, modes, strict=True)
        return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in pairs]}

    def batch(self, body, name):
        return 200, {
            "objects": [
                asked | {"actions": {"upload": {"href": f"{self.endpoint}/objects/{asked['oid']}"}}}
                for asked in json.loads(body)["objects"]
            ]
        }

    def store(self, body, oid):
        assert hashlib.sha256(body).hexdigest() == oid
        self.objects[oid] = body
        return 200, {}

    def commit(self, body, name):
        if not self.commits_left:
            return 429, {"error": "You have exceeded the rate limit for repository commits"}
        self.commits_left -= 1
        _, *added = [json.loads(line)["value"] for line in body.splitlines()]
        files = {
            file["path"]: self.objects[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            for file in added
        }
        self.repositories[name].files |= files
        self.repositories[name].commits.append(list(files))
        return 200, {"commitUrl": f"{self.endpoint}/datasets/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}


_NAME = "([^/]+/[^/]+)"
_ROUTES = {
    "POST /api/repos/create": Hub.create,
    "POST /api/validate-yaml": Hub.validate,
    f"GET /api/datasets/{_NAME}": Hub.info,
    f"GET /api/datasets/{_NAME}/tree/main": Hub.tree,
    f"POST /api/datasets/{_NAME}/preupload/main": Hub.preupload,
    f"POST /api/datasets/{_NAME}/commit/main": Hub.commit,
    rf"POST /datasets/{_NAME}\.git/info/lfs/objects/batch": Hub.batch,
    r"PUT /objects/(\w+)": Hub.store,
}


def _git_hash(content):
    return hashlib.sha1(b"blob " + str(len(content)).encode() + b"\0" + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, answer = self._answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def _answer(self, body):
        if self.command != "PUT" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        for route, action in _ROUTES.items():
            if match := re.fullmatch(route, f"{self.command} {self.path.partition('?')[0]}"):
                return action(self.server.hub, body, *match.groups())
        return 404, {"error": f"the stand-in has no {self.command} {self.path}"}

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running_hub(monkeypatch):
    """Also points this process's client at it, with a dummy token."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}")
        # The client reads its settings from the environment once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
