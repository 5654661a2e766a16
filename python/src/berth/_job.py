"""A job that has been submitted."""

import base64
import json
import time
from typing import Any, Literal

from berth._gateway import FOR_EVER, RETRY_TIMEOUT, Gateway, poll_delay, route

State = Literal["Pending", "Held", "Running", "Succeeded", "Failed", "Cancelled"]
ENDED = ("Succeeded", "Failed", "Cancelled")


class Job:
    """A pod, a gang or an array. `Client.submit` and `Client.job` give one."""

    def __init__(self, gateway: Gateway, namespace: str, name: str) -> None:
        self._gateway = gateway
        self.namespace = namespace
        self.name = name

    def __repr__(self) -> str:
        return f"<berth.Job {self.namespace}/{self.name}>"

    def _summary(self, patience: float = RETRY_TIMEOUT) -> Any:
        path = route("workloads", namespace=self.namespace, name=self.name)
        return self._gateway.get(path, patience)["items"][0]

    def state(self) -> State:
        state: State = self._summary()["state"]
        return state

    def report(self) -> dict[str, Any]:
        """What it asked for, used and ended with, as `berth report -o json` prints it."""
        return dict(self._gateway.get(route("workloads", self.namespace, self.name)))

    def wait(self, timeout: float | None = None) -> int:
        """Gives its exit code, which is 0 only if it succeeded.

        Raises `TimeoutError` after `timeout` seconds, and leaves the job as it is.
        """
        began = time.monotonic()
        deadline = FOR_EVER if timeout is None else began + timeout
        while True:
            asked = time.monotonic()
            summary = self._summary(patience=deadline - asked)
            if summary["state"] in ENDED:
                return 0 if summary["state"] == "Succeeded" else int(summary["exitCode"] or 1)
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"job {self.name} is still {summary['state'].lower()}")
            time.sleep(min(left, poll_delay(began, asked)))

    def logs(self) -> str:
        """What its pods have printed so far on both streams, in order of rank or index."""
        output = bytearray()
        for pod in self.report()["pods"]:
            lines = self._gateway.send("GET", route("logs", self.namespace, pod["name"]))
            for event in map(json.loads, lines.splitlines()):
                if event["type"] == "output":
                    output += base64.b64decode(event["data"])
        return output.decode(errors="replace")

    def _control(self, action: str) -> bool:
        names = {"namespace": self.namespace, "names": [self.name]}
        return bool(self._gateway.post(route("workloads", action), names)[0])

    def cancel(self) -> bool:
        """Stops it, and keeps its record and output. False if it had ended."""
        return self._control("cancel")

    def hold(self) -> bool:
        """Keeps it from starting. False if it was not waiting."""
        return self._control("hold")

    def release(self) -> bool:
        """Lets it start. False if it was not held."""
        return self._control("release")
