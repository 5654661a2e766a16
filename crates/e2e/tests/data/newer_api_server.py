"""Makes an API server that lacks Kubernetes' own PodGroup look as if it had it.

newer_api_server.py PORT API_SERVER_URL CA_FILE

The groups are stored as custom resources of another API group. A pod names its group in an
annotation, since the API server would drop the field.
"""

import json
import ssl
import sys
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

SERVED = "scheduling.k8s.io/"
STORED = "scheduling.example.com/"
ANNOTATION = "example.com/pod-group"


def as_served(fields: dict[str, Any]) -> dict[str, Any]:
    """Is called for each JSON object in a response."""
    if fields.get("kind") == "PodGroup":
        fields["apiVersion"] = fields["apiVersion"].replace(STORED, SERVED)
    group = fields.get("metadata", {}).get("annotations", {}).get(ANNOTATION)
    if group and "containers" in fields.get("spec", {}):
        fields["spec"]["schedulingGroup"] = {"podGroupName": group}
    return fields


class Proxy(BaseHTTPRequestHandler):
    def forward(self) -> None:
        path = self.path.replace(SERVED, STORED) if "/podgroups" in self.path else self.path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {
            name: self.headers[name]
            for name in ("Authorization", "Content-Type")
            if name in self.headers
        }
        context = ssl.create_default_context(cafile=sys.argv[3])
        upstream = HTTPSConnection(urlsplit(sys.argv[2]).netloc, context=context)
        upstream.request(self.command, path, body, headers)
        response = upstream.getresponse()
        self.send_response_only(response.status)
        self.end_headers()
        # A list is one line, and so is each event of a watch.
        for line in response:
            if line.startswith(b"{"):
                line = json.dumps(json.loads(line, object_hook=as_served)).encode() + b"\n"
            try:
                self.wfile.write(line)
            except ConnectionError:
                return

    do_GET = do_POST = do_PATCH = do_DELETE = forward


class Server(ThreadingHTTPServer):
    # kube-bridge opens all of its watches at once.
    request_queue_size = 256


Server(("127.0.0.1", int(sys.argv[1])), Proxy).serve_forever()
