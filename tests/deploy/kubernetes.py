"""As much of Kubernetes' API as Helm's `lookup` needs, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_KINDS = {
    "v1": ["Secret", "Service"],
    "apps/v1": ["Deployment"],
    "policy/v1": ["PodDisruptionBudget"],
}
_ABSENT = {"kind": "Status", "apiVersion": "v1", "reason": "NotFound", "code": 404}


def _discovery():
    """By path, the replies that tell a client which kinds of object there are."""
    groups = []
    replies = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": groups},
    }
    for version, kinds in _KINDS.items():
        if group := version.rpartition("/")[0]:
            groups.append({"name": group, "versions": [{"groupVersion": version, "version": "v1"}]})
        listed = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": True} for kind in kinds]
        path = f"/apis/{version}" if group else f"/api/{version}"
        replies[path] = {"groupVersion": version, "resources": listed}
    return replies


@contextlib.contextmanager
def cluster_with(secrets, folder):
    """Gives the flags that point Helm at it. `secrets` are by namespace and name."""
    replies = _discovery()
    for (namespace, name), secret in secrets.items():
        replies[f"/api/v1/namespaces/{namespace}/secrets/{name}"] = secret

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.partition("?")[0], _ABSENT)
            self.send_response(reply.get("code", 200))
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        (config := folder / "kubeconfig").touch(0o600)  # empty, so that no real cluster is known
        try:
            address = f"--kube-apiserver=http://127.0.0.1:{server.server_port}"
            yield (
                "--dry-run=server",
                "--disable-openapi-validation",
                f"--kubeconfig={config}",
                address,
            )
        finally:
            server.shutdown()
