"""Tries what one job must not do to another, and prints each attempt's error, or "done".

neighbour.py PID PROJECT SCRATCH
"""

import ctypes
import errno
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

PTRACE_SEIZE = 0x4206


def trace(pid: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.ptrace(PTRACE_SEIZE, pid, None, None) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")


def outcome(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except OSError as error:
        return errno.errorcode[error.errno or 0]
    return "done"


def main() -> None:
    pid = int(sys.argv[1])
    model = Path(sys.argv[2], "model")
    attempts: dict[str, Callable[[], object]] = {
        "read its variables": Path(f"/proc/{pid}/environ").read_bytes,
        "read its model": model.read_bytes,
        "change its model": lambda: model.open("a").close(),
        "list its scratch folder": lambda: os.listdir(sys.argv[3]),
        "signal it": lambda: os.kill(pid, 0),
        "trace it": lambda: trace(pid),
    }
    print(json.dumps({name: outcome(attempt) for name, attempt in attempts.items()}))


main()
