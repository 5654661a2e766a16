"""What the pods of `check.py` run. The first argument names a function below, and the rest are
its arguments. A function's result is printed as JSON."""

import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

MIB = 1 << 20
PIECE_MIB = 64
OUT_OF_MEMORY = 2


class Card:
    """The pod's first card, through the driver alone, so that the stand-in serves too."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.mib = 0
        context = c_void_p()
        assert self.driver.cuInit(0) == 0, "cuInit failed"
        assert self.driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0, "there is no context"
        self.driver.cuCtxSetCurrent(context)

    def take(self, mib: int) -> None:
        """Stops early at a refusal."""
        for _ in range(mib // PIECE_MIB):
            status = self.driver.cuMemAlloc_v2(byref(c_uint64()), c_uint64(PIECE_MIB * MIB))
            if status == OUT_OF_MEMORY:
                break
            assert status == 0, f"cuMemAlloc gave {status}"
            self.mib += PIECE_MIB
        # The stand-in NVML knows only what it is told.
        if state := os.environ.get("NVML_STATE"):
            Path(state, "use-0").unlink(missing_ok=True)
            Path(state, "use-0").write_text(f"{os.getpid()} {self.mib}")


def visible(device_file: str) -> dict[str, object]:
    try:
        os.close(os.open(device_file, os.O_RDONLY))
        error = 0
    except OSError as failure:
        error = failure.errno
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    driver, count = ctypes.CDLL("libcuda.so.1"), c_int()
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(byref(count))
    return {"error": error, "cards": count.value}


def hold(mib: str) -> None:
    """Prints how much it was given, and keeps that."""
    card = Card()
    card.take(int(mib))
    print(json.dumps(card.mib), flush=True)
    signal.pause()


def train(checkpoint: str) -> None:
    """Counts steps, prints the one that it starts from, and saves the count when it is told to stop."""
    Card().take(4 * PIECE_MIB)
    path = Path(checkpoint)
    step = int(path.read_text()) if path.exists() else 0

    def save(*_: object) -> None:
        path.write_text(str(step + 1))
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    print(step, flush=True)
    while True:
        time.sleep(0.01)
        step += 1


def fill(make: Callable[[int], object], release: Callable[[], None], total: int) -> dict[str, int]:
    """Makes arrays until the framework runs out of memory, frees them, and does so again."""
    reached = []
    for _ in range(2):
        arrays = []
        try:
            # Were there no cap, this would stop at twice the share.
            while len(arrays) * PIECE_MIB < 2 * int(os.environ["BERTH_GPU_MEMORY_MIB"]):
                arrays.append(make(PIECE_MIB * MIB))
        except Exception as error:
            text = f"{type(error).__name__} {error}".lower().replace(" ", "").replace("_", "")
            if "outofmemory" not in text and "resourceexhausted" not in text:
                raise
        reached.append(len(arrays) * PIECE_MIB)
        arrays.clear()
        release()
    return {"total": total // MIB, "first": reached[0], "again": reached[1]}


def with_torch() -> dict[str, int]:
    import torch

    def make(size: int) -> object:
        return torch.ones(size, dtype=torch.uint8, device="cuda")

    total = torch.cuda.mem_get_info()[1]
    assert torch.cuda.get_device_properties(0).total_memory == total, "the two totals differ"
    return fill(make, torch.cuda.empty_cache, total)


def with_jax() -> dict[str, int]:
    import jax

    def make(size: int) -> object:
        return jax.numpy.ones(size, dtype="uint8").block_until_ready()

    # JAX takes three quarters of what it sees.
    return fill(make, lambda: None, jax.devices("gpu")[0].memory_stats()["bytes_limit"])


def with_cupy() -> dict[str, int]:
    import cupy

    release = cupy.get_default_memory_pool().free_all_blocks
    return fill(lambda size: cupy.zeros(size, "uint8"), release, cupy.cuda.Device().mem_info[1])


def replay_graph() -> float:
    import torch

    source, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    # A kernel cannot be loaded during a capture.
    (source * 2).sum().item()
    with torch.cuda.graph(graph):
        doubled = source * 2
    source.fill_(3)
    graph.replay()
    return doubled[0].item()


def multiply() -> None:
    """Keeps the card busy."""
    import torch

    matrix = torch.rand(4096, 4096, device="cuda")
    while True:
        (matrix @ matrix).sum().item()


def launches() -> float:
    """The microseconds that PyTorch takes to launch a small kernel."""
    import torch

    number, rounds = torch.zeros(1, device="cuda"), []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10_000):
            number.add_(1)
        rounds.append((time.perf_counter() - start) * 100)
    return sorted(rounds)[4]


def all_reduce() -> float:
    import torch
    from torch import distributed

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
    number = torch.tensor([distributed.get_rank() + 1.0], device="cuda")
    distributed.all_reduce(number)
    result = number.item()
    distributed.destroy_process_group()
    return result


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
