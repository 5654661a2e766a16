"""The flags of `berth run`, as keywords, and the request that they make."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

from berth._job import Job

Time = str | float | timedelta
"""Such as "2h", or seconds."""
Path = str | os.PathLike[str]
JobName = str | int | Job


class Options(TypedDict, total=False):
    """Each is the flag of `berth run` that has its name."""

    name: str
    namespace: str
    label: Mapping[str, str]
    queue: str
    priority_class: str
    gpus: float
    gpu_memory: int
    model: str | Sequence[str]
    cpu: float | str
    cpu_bind: bool
    memory: str
    resource: Mapping[str, int]
    plugin: Mapping[str, object]
    node: str
    selector: Mapping[str, str]
    nodes: int
    image: str
    host_network: bool
    pull_secret: str | Sequence[str]
    env: Mapping[str, object]
    secret: str | Sequence[str] | Mapping[str, str]
    export: Literal["all", "none"]
    workdir: Path
    upload: bool
    output: Path
    time: Time
    duration: Time
    signal: str
    grace: Time
    requeue: bool
    retries: int
    array: str
    after: JobName | Sequence[JobName]
    after_any: JobName | Sequence[JobName]
    hold: bool


_LISTS = ("model", "pull_secret", "secret", "after", "after_any")
_MAPS = ("label", "resource", "selector", "env")
_TIMES = ("time", "duration", "grace")
_TEXTS = ("gpus", "gpu_memory", "cpu", "memory", "workdir", "output", "array")
_FIELDS = {
    "label": "labels",
    "model": "models",
    "resource": "resources",
    "plugin": "plugins",
    "pull_secret": "pullSecrets",
    "secret": "secrets",
    "env": "privateEnv",
    "priority_class": "priorityClass",
    "gpu_memory": "gpuMemory",
    "cpu_bind": "cpuBind",
    "host_network": "hostNetwork",
    "after_any": "afterAny",
}


def _value_of(keyword: str, value: Any) -> object:
    if keyword in _LISTS:
        if isinstance(value, Mapping):
            return [f"{name}={item}" for name, item in value.items()]
        items = [value] if isinstance(value, str | int | Job) else value
        return [item.name if isinstance(item, Job) else str(item) for item in items]
    if keyword in _MAPS:
        return {name: str(item) for name, item in value.items()}
    if keyword == "plugin":
        return {name: json.dumps(item) for name, item in value.items()}
    if keyword in _TIMES and not isinstance(value, str):
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        return f"{round(seconds * 1000)}ms"
    return str(value) if keyword in _TEXTS else value


def _is_text(value: str) -> bool:
    """Python keeps bytes that are not UTF-8 as lone surrogates, which JSON cannot carry."""
    return not any("\ud800" <= character <= "\udfff" for character in value)


def _inherited_environment(export: str) -> dict[str, str]:
    if export not in ("all", "none"):
        raise ValueError(f'export is {export!r}; choose "all" or "none"')
    return {
        name: value
        for name, value in os.environ.items()
        if (export == "all" or name == "PATH")
        and not name.startswith("BERTH_")
        and _is_text(name + value)
    }


def request_for(options: Options) -> dict[str, object]:
    """All of a request but its command and its attachments."""
    request: dict[str, object] = {"submitDir": os.getcwd()}
    for keyword, value in options.items():
        if keyword not in Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"{keyword!r} is no keyword; choose from {known}")
        if value is not None and keyword not in ("export", "upload"):
            request[_FIELDS.get(keyword, keyword)] = _value_of(keyword, value)
    if not options.get("image"):
        request["inheritedEnv"] = _inherited_environment(options.get("export", "all"))
    return request
