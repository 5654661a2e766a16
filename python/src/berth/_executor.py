"""Runs each call of a function as a job."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import pickle
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

import cloudpickle

from berth._client import Client
from berth._errors import BerthError, JobFailedError
from berth._gateway import ATTACHMENT_BYTES, FOR_EVER, poll_delay, route
from berth._job import ENDED, Job
from berth._options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_P = ParamSpec("_P")
_T = TypeVar("_T")

LABEL = "executor"
LAST_LINES_SHOWN = 10


class RemoteTraceback(Exception):
    """Where in its pod an exception was raised. It is shown as that exception's cause."""


@dataclass
class _Call:
    future: Future[Any]
    job: Job
    is_cancelled: bool = False


def _start(future: Future[Any]) -> bool:
    """False if the future has been cancelled. For a cancelled one, it may be called only once."""
    return future.running() or future.set_running_or_notify_cancel()


def _failure(job: Job, summary: Any) -> JobFailedError:
    last_lines = job.logs().splitlines()[-LAST_LINES_SHOWN:]
    message = f"pod {job.name}: {summary['message'] or 'it left no result'}"
    return JobFailedError("\n".join([message, *last_lines]))


class Executor(concurrent.futures.Executor):
    """Runs each call in a pod of its own. Keywords are `berth run`'s flags.

    The pod needs this package, and the version of Python that the caller has. A future can be
    cancelled until its pod runs. Leaving a `with` block by an exception stops every pod.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        client: Client | None = None,
        python: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be at least 1")
        if refused := options.keys() & {"array", "nodes"}:
            raise TypeError(f"each call is one pod, so an executor takes no {refused.pop()!r}")
        self._max_workers = max_workers or sys.maxsize
        self._client = client or Client()
        self._id = uuid.uuid4().hex[:8]
        self._name = f"{options.get('name', 'call')}-{self._id}"
        options["label"] = {**options.get("label", {}), LABEL: self._id}
        python = python or ("python" if options.get("image") else sys.executable)
        command = [python, "-m", "berth._worker"]
        self._request = {**self._client._prepare(options), "command": command}
        # Where this process finds its own modules. An upload has them at the same relative place.
        self._search_path = [] if options.get("image") else list(sys.path)
        if options.get("upload"):
            relative = (os.path.relpath(path or ".") for path in sys.path)
            self._search_path = [path for path in relative if not path.startswith("..")]

        self._changed = threading.Condition()
        self._unsubmitted: deque[tuple[Future[Any], bytes]] = deque()
        self._manager: threading.Thread | None = None
        self._is_shut_down = False
        self._cancels_waiting = False
        self._cancels_running = False
        # Only the manager's thread uses these.
        self._calls: dict[str, _Call] = {}
        self._submitted_count = 0

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        payload = pickle.dumps((self._search_path, cloudpickle.dumps((fn, args, kwargs))))
        if len(payload) > ATTACHMENT_BYTES:
            raise BerthError(
                f"the function and its arguments are over {ATTACHMENT_BYTES >> 20} MiB; "
                "pass a file's name instead"
            )
        future: Future[_T] = Future()
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unsubmitted.append((future, payload))
            self._changed.notify()
            if self._manager is None:
                self._manager = threading.Thread(target=self._manage, name="berth-executor")
                self._manager.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down = True
            self._cancels_waiting |= cancel_futures
            self._changed.notify()
            # Not `Thread.join`, which takes the thread for ended once Ctrl-C has interrupted it.
            self._changed.wait_for(lambda: not wait or self._manager is None)

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> Literal[False]:
        try:
            if exc_type is None:
                self.shutdown()
        finally:
            self._cancels_running = True
            self.shutdown(cancel_futures=True)
        return False

    def _manage(self) -> None:
        """Ends when nothing is left to do, so that the interpreter can exit then, and no sooner."""
        began = time.monotonic()
        while True:
            self._submit_next()
            asked = time.monotonic()
            try:
                summaries = self._summaries()
                delay = poll_delay(began, asked)
                for name, call in list(self._calls.items()):
                    self._advance(call, summaries.get(name))
            except BerthError as error:
                delay = 0
                while self._calls:
                    future = self._calls.popitem()[1].future
                    if _start(future):
                        future.set_exception(error)
            with self._changed:
                if not self._calls and not self._unsubmitted:
                    self._manager = None
                    self._changed.notify_all()
                    return
                if not self._unsubmitted or len(self._calls) >= self._max_workers:
                    self._changed.wait(delay)

    def _submit_next(self) -> None:
        while self._unsubmitted and (len(self._calls) < self._max_workers or self._cancels_waiting):
            future, payload = self._unsubmitted.popleft()
            if self._cancels_waiting:
                future.cancel()
            if future.cancelled():
                _start(future)
                continue
            name = f"{self._name}-{self._submitted_count}"
            self._submitted_count += 1
            try:
                attachment = self._client._gateway.store_attachment(payload)
                job = self._client._submit({**self._request, "name": name, "input": attachment})
                self._calls[name] = _Call(future, job)
            except Exception as error:
                if _start(future):
                    future.set_exception(error)

    def _summaries(self) -> dict[str, Any]:
        namespace = str(self._request["namespace"])
        path = route("workloads", namespace=namespace, mine="true", selector=f"{LABEL}={self._id}")
        items = self._client._gateway.get(path, patience=FOR_EVER)["items"]
        return {item["name"]: item for item in items}

    def _advance(self, call: _Call, summary: Any) -> None:
        """`summary` is None if the pod has been deleted."""
        future = call.future
        if summary is None or summary["state"] in ENDED:
            del self._calls[call.job.name]
            if _start(future):
                self._finish(call, summary)
            return
        if self._cancels_waiting:
            future.cancel()
        if future.cancelled() or self._cancels_running:
            if not call.is_cancelled:
                call.job.cancel()
                call.is_cancelled = True
        elif summary["state"] == "Running" and not _start(future):
            del self._calls[call.job.name]
            call.job.cancel()

    def _finish(self, call: _Call, summary: Any) -> None:
        try:
            value, trace, attempt = pickle.loads(self._take_result(call.job, summary))
            # A run that dies leaves the exception of an earlier one in place.
            if trace is not None and attempt + 1 < call.job.report()["pods"][0]["runs"]:
                raise _failure(call.job, summary)
        except Exception as error:
            call.future.set_exception(error)
            return
        if trace is None:
            call.future.set_result(value)
        else:
            value.__cause__ = RemoteTraceback(f"in pod {call.job.name}:\n{trace}")
            call.future.set_exception(value)

    def _take_result(self, job: Job, summary: Any) -> bytes:
        if summary is None:
            raise JobFailedError(f"pod {job.name} has been deleted")
        path = route("results", job.namespace, job.name)
        try:
            result = self._client._gateway.send("GET", path, patience=FOR_EVER)
        except BerthError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            raise _failure(job, summary) from None
        # A result that stays is removed with its pod.
        with contextlib.suppress(BerthError):
            self._client._gateway.send("DELETE", path)
        return result
