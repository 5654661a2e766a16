"""Requests to the gateway, each of which is safe to repeat."""

import base64
import http.client
import ipaddress
import json
import math
import socket
import ssl
import time
import uuid
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from berth._discovery import SOCKET_SCHEME, Login
from berth._errors import BerthError

RESPONSE_TIMEOUT = 60.0
RETRY_TIMEOUT = 20.0
RETRY_DELAY = 0.25
FOR_EVER = math.inf
TRANSIENT_STATUSES = (429, 502, 503, 504)
ATTACHMENT_BYTES = 64 << 20


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("127.0.0.1")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(RESPONSE_TIMEOUT)
        self.sock.connect(self._path)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls_context(login: Login) -> ssl.SSLContext:
    if not login.ca:
        return ssl.create_default_context(cafile=login.ca_file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=base64.urlsafe_b64decode(login.ca + "=="))
    return context


def _message_in(status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return f"the server answered {status}"


def route(*parts: str, **query: str | None) -> str:
    path = "/v1/" + "/".join(quote(part, safe="") for part in parts)
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


class Gateway:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._url = urlsplit(login.server)
        self._tls = _tls_context(login) if self._url.scheme == "https" else None
        if login.server.startswith(SOCKET_SCHEME):
            return
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise BerthError(f"the server {login.server!r} is not of the form https://HOST:PORT")
        if not (self._tls or login.allow_plain_http or _is_loopback(self._url.hostname)):
            raise BerthError(
                f"{login.server} is plain HTTP on a network, where anyone could read a token; "
                "use https://, or set BERTH_ALLOW_PLAIN_HTTP=true"
            )

    def _connect(self) -> http.client.HTTPConnection:
        if self._login.server.startswith(SOCKET_SCHEME):
            return _UnixConnection(self._login.server.removeprefix(SOCKET_SCHEME))
        address = self._url.netloc
        if self._tls:
            return http.client.HTTPSConnection(address, timeout=RESPONSE_TIMEOUT, context=self._tls)
        return http.client.HTTPConnection(address, timeout=RESPONSE_TIMEOUT)

    def _send_once(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> bytes:
        server = self._login.server
        prefix = "" if server.startswith(SOCKET_SCHEME) else self._url.path
        connection = self._connect()
        try:
            connection.request(method, prefix + path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BerthError(f"cannot reach Berth at {server} ({error})") from error
        finally:
            connection.close()
        if response.status >= http.HTTPStatus.MULTIPLE_CHOICES:
            raise BerthError(_message_in(response.status, answer), response.status)
        return answer

    def send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        patience: float = RETRY_TIMEOUT,
    ) -> bytes:
        """Tries again for `patience` seconds while the gateway is away or busy."""
        headers = {"Content-Type": content_type, "Idempotency-Key": str(uuid.uuid4())}
        if self._login.token:
            headers["Authorization"] = f"Bearer {self._login.token.strip()}"
        deadline = time.monotonic() + patience
        while True:
            try:
                return self._send_once(method, path, body, headers)
            except BerthError as error:
                is_distrusted = isinstance(error.__cause__, ssl.SSLCertVerificationError)
                is_transient = error.status in (None, *TRANSIENT_STATUSES) and not is_distrusted
                if not is_transient or time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_DELAY)

    def get(self, path: str, patience: float = RETRY_TIMEOUT) -> Any:
        return json.loads(self.send("GET", path, patience=patience))

    def post(self, path: str, body: object) -> Any:
        return json.loads(self.send("POST", path, json.dumps(body).encode()))

    def store_attachment(self, data: bytes) -> str:
        """Gives its id."""
        answer = self.send("POST", route("attachments"), data, "application/octet-stream")
        return str(json.loads(answer)["id"])


def poll_delay(began: float, asked: float) -> float:
    """Short at first, and long if the gateway's answers are costly. Times are monotonic."""
    now = time.monotonic()
    return max(min((now - began) / 4, 1.0), 0.05, (now - asked) * 5)
