"""Stands before an API server, and lets through one write of a placement for each namespace.

write_gate.py PORT API_SERVER_URL CA_FILE

That write gets no answer, as if its sender had died. Later ones are kept back. A write that
only repeats an earlier one goes through freely, so that the next leader can get past it.

GET /gate/passed    the namespaces whose write has been made, a line each
GET /gate/next      lets each namespace have one more write
GET /gate/late      makes the writes that were kept back
"""

import re
import ssl
import sys
import threading
from http.client import HTTPResponse, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

Request = tuple[str, str, bytes, dict[str, str]]

context = ssl.create_default_context(cafile=sys.argv[3])
lock = threading.Lock()
passed: set[str] = set()
made: set[tuple[str, bytes]] = set()
kept_back: list[Request] = []
forever = threading.Event()


def send(request: Request) -> HTTPResponse:
    upstream = HTTPSConnection(urlsplit(sys.argv[2]).netloc, context=context)
    upstream.request(*request)
    return upstream.getresponse()


def gated_namespace(request: Request) -> str | None:
    method, path, body, _ = request
    is_of_placement = re.search("/resourceclaims|/binding", path) or (
        "/pods/" in path and re.search(b"Returned|extendedResourceClaimStatus", body)
    )
    found = re.search("/namespaces/([^/]+)/", path)
    return found[1] if found and is_of_placement and method != "GET" else None


class Proxy(BaseHTTPRequestHandler):
    def control(self) -> None:
        with lock:
            answer = "\n".join(passed)
            if self.path == "/gate/next":
                passed.clear()
            elif self.path == "/gate/late":
                answer = "\n".join(str(send(request).status) for request in kept_back)
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(answer.encode())

    def forward(self) -> None:
        if self.path.startswith("/gate/"):
            return self.control()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {
            name: self.headers[name]
            for name in ("Authorization", "Content-Type")
            if name in self.headers
        }
        request = (self.command, self.path, body, headers)
        without_versions = (self.path, re.sub(rb"\d+", b"", body))
        if (namespace := gated_namespace(request)) and without_versions not in made:
            with lock:
                if namespace in passed:
                    kept_back.append(request)
                else:
                    send(request).read()
                    passed.add(namespace)
                    made.add(without_versions)
            forever.wait()
        response = send(request)
        self.send_response_only(response.status)
        self.end_headers()
        for line in response:
            try:
                self.wfile.write(line)
            except ConnectionError:
                return

    do_GET = do_POST = do_PATCH = do_DELETE = forward


class Server(ThreadingHTTPServer):
    # kube-bridge opens all of its watches at once.
    request_queue_size = 256


Server(("127.0.0.1", int(sys.argv[1])), Proxy).serve_forever()
