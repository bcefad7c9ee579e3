"""A stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


def digest(content):
    return hashlib.sha1(content).hexdigest()


def commit_of(files):
    return digest(repr(sorted(files.items())).encode())


class Hub(BaseHTTPRequestHandler):
    """`server.models` has each repository's files by its id, and other revisions' by id@name.

    A data set's id begins with datasets/.
    """

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api").removeprefix("/models").split("/")[1:]
        kind = f"{parts.pop(0)}/" if parts[0] == "datasets" else ""
        owner, name, action, revision, *path = [*map(unquote, parts), "", ""]
        repository, path = f"{kind}{owner}/{name}", "/".join(filter(None, path))
        self.server.requests.append(path or action)
        revisions = {
            label: files
            for key, files in self.server.models.items()
            for label in (key.partition("@")[2] or "main", commit_of(files))
            if key.partition("@")[0] == repository
        }
        files = revisions.get(revision or "main")
        self.commit = commit_of(files or {})
        if self.server.is_down:
            self.close_connection = True
        elif name == "gated":
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif not revisions:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            listing = [
                {"type": "file", "path": file, "size": len(content), "oid": digest(content)}
                for file, content in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        elif action != "resolve":
            self.answer(200, json.dumps({"id": repository, "sha": self.commit}).encode())
        elif (content := files.get(path)) is None:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            self.answer(200, content, {"ETag": digest(content)})

    do_HEAD = do_GET

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        own = {"Content-Length": str(len(content)), "X-Repo-Commit": self.commit}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.requests, server.is_down = {}, [], False
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
