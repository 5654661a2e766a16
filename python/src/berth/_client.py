"""Submitting and finding jobs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from berth import _upload
from berth._discovery import find_login
from berth._gateway import Gateway, route
from berth._job import Job
from berth._options import Options, request_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client:
    """With no arguments, it finds the cluster as the `berth` command does."""

    def __init__(
        self, server: str | None = None, token: str | None = None, namespace: str | None = None
    ) -> None:
        login = find_login(server, token)
        self._gateway = Gateway(login)
        self._given_namespace = namespace or login.namespace

    @cached_property
    def namespace(self) -> str:
        """The one that was given or saved, or else the token's."""
        if self._given_namespace:
            return self._given_namespace
        allowed = self._gateway.get(route("whoami")).get("namespaces") or []
        return "default" if not allowed or "default" in allowed else str(allowed[0])

    def _prepare(self, options: Options) -> dict[str, object]:
        request = {"namespace": self.namespace, **request_for(options)}
        if options.get("upload"):
            request["upload"] = self._gateway.store_attachment(_upload.archive(Path.cwd()))
        return request

    def _submit(self, request: Mapping[str, object]) -> Job:
        response = self._gateway.post(route("workloads"), request)
        for cause in dict.fromkeys(warning["cause"] for warning in response["warnings"]):
            warnings.warn(f"job {response['name']}: {cause}", stacklevel=3)
        return Job(self._gateway, response["namespace"], response["name"])

    def submit(self, command: Sequence[str | os.PathLike[str]], **options: Unpack[Options]) -> Job:
        """Queues a command, which goes on without this process. Keywords are `berth run`'s flags."""
        if isinstance(command, str):
            raise TypeError('give the command as a list of words, such as ["python", "train.py"]')
        return self._submit({**self._prepare(options), "command": [str(word) for word in command]})

    def job(self, name: str | int) -> Job:
        """The job of this name or number."""
        path = route("workloads", namespace=self.namespace, name=str(name))
        return Job(self._gateway, self.namespace, self._gateway.get(path)["items"][0]["name"])

    def jobs(self, state: str | None = None, selector: str | None = None) -> list[Job]:
        """This token's jobs, oldest first. The filters are those of `berth jobs`."""
        path = route("workloads", mine="true", state=state, selector=selector)
        items = self._gateway.get(path)["items"]
        return [Job(self._gateway, item["namespace"], item["name"]) for item in items]
