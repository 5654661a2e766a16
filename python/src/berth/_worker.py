"""What an executor's pod runs: one call, whose outcome it leaves in a file.

An outcome is the result or exception, the traceback or None, and the run's attempt.
"""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from berth._errors import BerthError
from berth._gateway import ATTACHMENT_BYTES


def _attempt() -> int:
    return int(os.environ["POD_ATTEMPT"])


def _call() -> bytes:
    search_path, call = pickle.loads(Path(os.environ["POD_INPUT_FILE"]).read_bytes())
    sys.path[:0] = search_path
    function, args, kwargs = pickle.loads(call)
    outcome: bytes = cloudpickle.dumps((function(*args, **kwargs), None, _attempt()))
    if len(outcome) > ATTACHMENT_BYTES:
        raise BerthError(f"the result is over {ATTACHMENT_BYTES >> 20} MiB; write it to a file")
    return outcome


def _pickle_exception(error: BaseException) -> bytes:
    trace = traceback.format_exc()
    try:
        outcome: bytes = cloudpickle.dumps((error, trace, _attempt()))
        # An exception whose constructor takes other arguments fails only when it is loaded.
        pickle.loads(outcome)
    except Exception:
        return pickle.dumps((BerthError(f"{type(error).__name__}: {error}"), trace, _attempt()))
    return outcome


def main() -> None:
    result_file = Path(os.environ["POD_RESULT_FILE"])
    try:
        result_file.write_bytes(_call())
    except BaseException as error:
        result_file.write_bytes(_pickle_exception(error))
        traceback.print_exc()
        sys.exit(1)


if __name__ == "__main__":
    main()
