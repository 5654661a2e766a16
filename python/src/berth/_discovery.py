"""Finds the gateway and the token, in the order in which the `berth` command does."""

import json
import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from berth._errors import BerthError

SOCKET_SCHEME = "unix:"
DEFAULT_SOCKET = "/run/berth/socket"


@dataclass(frozen=True)
class Login:
    server: str
    token: str | None = field(default=None, repr=False)
    namespace: str | None = None
    ca: str | None = None
    ca_file: str | None = None
    allow_plain_http: bool = False


def _variable(name: str) -> str | None:
    return os.environ.get(name) or None


def _with_trust_from_variables(login: Login) -> Login:
    if _variable("BERTH_ALLOW_PLAIN_HTTP") == "true":
        login = replace(login, allow_plain_http=True)
    ca, ca_file = _variable("BERTH_CA"), _variable("BERTH_CA_FILE")
    return replace(login, ca=ca, ca_file=ca_file) if ca or ca_file else login


def _saved_login() -> Login | None:
    path = Path(_variable("XDG_CONFIG_HOME") or Path.home() / ".config", "berth/login.json")
    if not os.path.exists(path):
        return None
    try:
        saved = json.loads(path.read_bytes())
        return Login(
            saved["server"],
            saved["token"],
            saved.get("namespace"),
            saved.get("ca"),
            saved.get("caFile"),
            saved.get("allowPlainHttp", False),
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BerthError(f"reading {path} (`berth logout` removes it): {error!r}") from error


def _data_dir() -> Path:
    data_home = Path(_variable("XDG_DATA_HOME") or Path.home() / ".local/share")
    return Path(_variable("BERTH_DIR") or data_home / "berth")


def _login_of_berth_up() -> Login | None:
    try:
        words = shlex.split((_data_dir() / "env").read_text())
    except OSError:
        return None
    variables = dict(word.split("=", 1) for word in words if "=" in word)
    return Login(variables["BERTH_SERVER"], variables["BERTH_TOKEN"], allow_plain_http=True)


def find_login(server: str | None, token: str | None) -> Login:
    """A saved token goes to no server but the one that it was saved for."""
    server = (server or _variable("BERTH_SERVER") or "").rstrip("/")
    token = token or _variable("BERTH_TOKEN")
    if server.startswith(SOCKET_SCHEME):
        return Login(server)
    if server and token:
        return _with_trust_from_variables(Login(server, token))
    names_a_dir = not server and _variable("BERTH_DIR")
    for read in [_login_of_berth_up] if names_a_dir else [_saved_login, _login_of_berth_up]:
        login = read()
        if login and server in ("", login.server):
            login = replace(login, token=token, namespace=None) if token else login
            return _with_trust_from_variables(login)
    if server:
        raise BerthError(f"{server} needs a token: run `berth login`, or set BERTH_TOKEN")
    if not names_a_dir and not token and os.path.exists(DEFAULT_SOCKET):
        return Login(SOCKET_SCHEME + DEFAULT_SOCKET)
    raise BerthError(
        f"no Berth was found in {_data_dir()}: start one with `berth up --detach`, "
        "or name one with `berth login`"
    )
