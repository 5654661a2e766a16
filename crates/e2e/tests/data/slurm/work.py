"""What submitit's jobs run."""

import os
import time
from pathlib import Path

import submitit


def place() -> tuple[int, int, int]:
    # The test's nodes have names that resolve to nothing, so Berth has set this one variable.
    del os.environ["MASTER_ADDR"]
    torch = submitit.helpers.TorchDistributedEnvironment().export()
    return torch.rank, submitit.JobEnvironment().node, torch.world_size


class Resumable(submitit.helpers.Checkpointable):
    has_started = False

    def __call__(self) -> str:
        if not self.has_started:
            self.has_started = True
            Path("started").touch()
            time.sleep(300)
        return f"resumed in run {os.environ['SLURM_RESTART_COUNT']}"
