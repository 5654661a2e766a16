"""Trains a small model, alone or under torchrun, and resumes from its checkpoint.

It saves on SIGUSR1, and saves and exits on SIGTERM.
"""

import argparse
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Before the slow import, so that an early signal is not fatal.
    signals: set[int] = set()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: signals.add(number))
    import torch
    import torch.distributed as dist

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default="model.pt")
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if has_gpu else "cpu")
    is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    model = torch.nn.Linear(8, 1).to(device)
    step = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        step = saved["step"]
    trained = model
    if is_distributed:
        dist.init_process_group("nccl" if has_gpu else "gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
    print(f"starting at step {step}", flush=True)

    while step < arguments.steps:
        inputs = torch.randn(32, 8, device=device)
        loss = (trained(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        # All ranks must stop at the same step, whichever got the signal first.
        wishes = torch.tensor([len(signals), signal.SIGTERM in signals], device=device)
        if is_distributed:
            dist.all_reduce(wishes)
        if wishes[0] or step == arguments.steps:
            signals.discard(signal.SIGUSR1)
            if not is_distributed or dist.get_rank() == 0:
                part = arguments.checkpoint.with_suffix(".part")
                torch.save({"model": model.state_dict(), "step": step}, part)
                part.replace(arguments.checkpoint)
                print(f"saved step {step}", flush=True)
        if wishes[1]:
            sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
