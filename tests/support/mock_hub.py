"""A model hub on loopback, with a cache of its own, that fails when it is told to."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import time
from unittest import mock
from urllib.parse import quote


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", home / "hub"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        self.commits, self.heads = {}, {}
        self.faults = {}  # a file's name, or "*", to a status, "cut" or "hang up"
        self.is_mirror = False  # a mirror's 404 is a plain one
        self.requests = []  # of (method, file name)

    def publish(self, repo, folder, revision="main"):
        """Make the folder's files the revision's newest commit, and return them."""
        files = {
            str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()
        }
        commit = hashlib.sha1(f"{repo} {len(self.commits)}".encode()).hexdigest()
        self.heads[repo if revision == "main" else f"{repo}@{quote(revision, safe='')}"] = commit
        self.commits[commit] = files
        return files


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = r"(?:/api/models)?/(\w+/[\w-]+)/(resolve|revision|tree)/([\w%]+)/?([^?]*).*"
        repo, kind, revision, name = re.fullmatch(f"{route}|.*", self.path).groups()
        hub.requests.append((self.command, name))
        fault = hub.faults.get(name, hub.faults.get("*"))
        commit = hub.heads.get(repo if revision == "main" else f"{repo}@{revision}", revision)
        files = hub.commits.get(commit)
        if fault == "hang up":
            return
        if isinstance(fault, int):
            self._reply(fault)
        elif files is None:
            missing = "RevisionNotFound" if repo in hub.heads else "RepoNotFound"
            self._reply(404, {"X-Error-Code": missing})
        elif kind == "revision":
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            self._reply(200, body=json.dumps(info).encode())
        elif kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            self._reply(200, body=json.dumps(tree).encode())
        elif name in files:
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}
            self._reply(200, headers, files[name], is_cut=fault == "cut")
        else:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            self._reply(404, None if hub.is_mirror else headers)

    do_HEAD = do_GET

    def _reply(self, status, headers=None, body=b"", is_cut=False):
        self.send_response(status)
        for header in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET" and not is_cut:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(home):
    """This process uses it too, and does not pause between its retries."""
    impatient = mock.Mock(wraps=time, sleep=lambda _: None)
    with (
        MockHub(home) as hub,
        mock.patch.multiple(
            "huggingface_hub.constants",
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(hub.cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        ),
        mock.patch("huggingface_hub.utils._http.time", impatient),
        mock.patch("huggingface_hub.file_download.time", impatient),
    ):
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
