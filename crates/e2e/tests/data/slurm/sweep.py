import os
from pathlib import Path

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def main(config: DictConfig) -> None:
    Path(f"rate-{config.rate}-task-{os.environ['SLURM_ARRAY_TASK_ID']}").touch()


if __name__ == "__main__":
    main()
