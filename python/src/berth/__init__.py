"""Run commands and functions on the GPUs of a Berth cluster."""

from berth._client import Client
from berth._errors import BerthError, JobFailedError
from berth._executor import Executor
from berth._job import Job
from berth._options import Options

__all__ = ["BerthError", "Client", "Executor", "Job", "JobFailedError", "Options"]
