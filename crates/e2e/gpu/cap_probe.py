"""Tries the cap from inside a pod with a share of 1 GiB, against the stand-in driver.

Each argument names a function below. The first check that fails ends the program.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

MIB = 1 << 20
CAP = 1024 * MIB
# One of these fits, and two do not.
LARGE = 600 * MIB
OK, OUT_OF_MEMORY = 0, 2
ON_DEVICE, ON_HOST = 1, 2
FLOAT = 0x20

# Gives a function's address from its exported name.
Lookup = Callable[[str], int]
# Gives the status, and what frees the memory.
Allocate = Callable[[], tuple[int, Callable[[], int]]]


def expect(what: str, actual: object, wanted: object) -> None:
    assert actual == wanted, f"{what}: {actual}, and not {wanted}"


def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def really_used() -> int:
    return c_uint64.in_dll(driver(), "standInUsed").value


def address_in(library: ctypes.CDLL) -> Lookup:
    return lambda name: ctypes.cast(library[name], c_void_p).value


class Calls:
    """The driver's functions, as one way of looking them up finds them."""

    def __init__(self, lookup: Lookup | None = None) -> None:
        self.lookup = lookup or address_in(driver())

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = ctypes.CFUNCTYPE(c_int)(self.lookup(name))
        return lambda *given: function(*(c_uint64(x) if isinstance(x, int) else x for x in given))

    def make(self, name: str, *arguments: object) -> tuple[int, int]:
        """For a call whose first argument is its result."""
        made = c_uint64()
        return getattr(self, name)(byref(made), *arguments), made.value

    def take(self, size: int) -> tuple[int, int]:
        return self.make("cuMemAlloc_v2", size)

    def memory(self) -> tuple[int, int]:
        free, total = c_uint64(), c_uint64()
        expect("cuMemGetInfo", self.cuMemGetInfo_v2(byref(free), byref(total)), OK)
        return free.value, total.value

    def expect_used(self, what: str, size: int) -> None:
        expect(what, self.memory(), (CAP - size, CAP))


def properties(location: int) -> ctypes.Array:
    return (c_int * 32)(1, 0, location, 0)


class Array3d(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in "whd"] + [(name, c_uint) for name in "fcx"]


class Array2d(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in "wh"] + [(name, c_uint) for name in "fc"]


def expect_one_fits(what: str, allocate: Allocate) -> None:
    for _ in range(2):
        status, free = allocate()
        expect(f"{what}, within the cap", status, OK)
        expect(f"{what}, past the cap", allocate()[0], OUT_OF_MEMORY)
        assert really_used() <= CAP, f"{what} left {really_used()} bytes taken"
        expect(f"freeing after {what}", free(), OK)


def try_every_call(how: str, calls: Calls, has_pools: bool = True) -> None:
    def pair(maker: str, arguments: list[object], freer: str, *more: object) -> None:
        def allocate() -> tuple[int, Callable[[], int]]:
            status, made = calls.make(maker, *arguments)
            return status, lambda: getattr(calls, freer)(made, *more)

        expect_one_fits(f"{maker} by {how}", allocate)

    calls.expect_used(f"the share by {how}", 0)
    expect("cuDeviceTotalMem", calls.make("cuDeviceTotalMem_v2", 0), (OK, CAP))
    rows = LARGE // 4096
    pair("cuMemAlloc_v2", [LARGE], "cuMemFree_v2")
    pair("cuMemAllocManaged", [LARGE, 1], "cuMemFree_v2")
    pair("cuMemAllocPitch_v2", [byref(c_uint64()), 4096, rows, 4], "cuMemFree_v2")
    pair("cuMemCreate", [LARGE, properties(ON_DEVICE), 0], "cuMemRelease")
    pair("cuArrayCreate_v2", [byref(Array2d(1024, rows, FLOAT, 1))], "cuArrayDestroy")
    pair("cuArray3DCreate_v2", [byref(Array3d(512, rows, 2, FLOAT, 1, 0))], "cuArrayDestroy")
    # Two of its first level alone would fit.
    mipmap = byref(Array3d(1024, 480 * MIB // 4096, 0, FLOAT, 1, 0))
    pair("cuMipmappedArrayCreate", [mipmap, 2], "cuMipmappedArrayDestroy")
    pool = calls.make("cuMemPoolCreate", properties(ON_DEVICE))[1]
    pair("cuMemAllocFromPoolAsync", [LARGE, pool, 0], "cuMemFreeAsync", 0)
    expect("cuMemPoolDestroy", calls.cuMemPoolDestroy(pool), OK)
    pair("cuMemAllocAsync", [LARGE, 0], "cuMemFreeAsync", 0)
    if has_pools:
        # The pool still has its memory, which must give way.
        pair("cuMemAlloc_v2", [LARGE], "cuMemFree_v2")


def by_get_proc_address(getter: int, version: int, flags: int = 0) -> Lookup:
    def lookup(name: str) -> int:
        bare = name.split("_")[0].encode()
        found = c_uint64()
        Calls(lambda _: getter).ask(bare, byref(found), version, flags, 0)
        return found.value

    return lookup


def lookups() -> None:
    program = ctypes.CDLL(None)
    assert not hasattr(program, "cuMemAlloc_v2"), "the driver seems loaded before it is"
    exported = address_in(driver())
    first, second = exported("cuGetProcAddress"), exported("cuGetProcAddress_v2")
    itself = by_get_proc_address(second, 12000)("cuGetProcAddress")
    itself_of_old = by_get_proc_address(second, 11030)("cuGetProcAddress")
    linker = ctypes.CDLL("liblinked.so")
    linker.linked.restype = linker.next.restype = c_void_p
    ways = {
        "dlsym": exported,
        "dlsym of the program": address_in(program),
        "RTLD_NEXT": lambda name: linker.next(name.encode()),
        "linking": lambda name: linker.linked(name.encode()),
        "cuGetProcAddress": by_get_proc_address(first, 11030),
        "cuGetProcAddress_v2": by_get_proc_address(second, 13000),
        "a future cuGetProcAddress_v2": by_get_proc_address(second, 99000),
        "cuGetProcAddress of itself": by_get_proc_address(itself, 12000),
        "an old cuGetProcAddress of itself": by_get_proc_address(itself_of_old, 11030),
        "the per-thread forms": by_get_proc_address(second, 13000, 2),
    }
    for how, lookup in ways.items():
        try_every_call(how, Calls(lookup))
        was_per_thread = c_int.in_dll(driver(), "standInWasPerThread").value
        expect(f"the form by {how}", was_per_thread, how == "the per-thread forms")

    expect("a future form", by_get_proc_address(second, 99000)("cuCtxCreate"), exported("cuInit"))
    # From the cap's library, the search would reach `linked` itself, or miss the driver.
    expect("RTLD_NEXT of another name", linker.next(b"cuInit"), exported("cuInit"))
    expect("RTLD_NEXT of the caller's own name", linker.next(b"linked"), None)


def sparse() -> None:
    """With the stand-in that lacks every call that the cap can do without."""
    exported = address_in(driver())
    how = "a sparse driver"
    try_every_call(how, Calls(by_get_proc_address(exported("cuGetProcAddress_v2"), 13000)), False)


def bindings() -> None:
    """As NVIDIA's own `cuda-bindings` calls the driver."""
    from cuda.bindings import driver as cu

    def pair(maker: Callable, arguments: list[object], freer: Callable, *more: object) -> None:
        def allocate() -> tuple[int, Callable[[], int]]:
            status, made, *_ = maker(*arguments)
            return status, lambda: freer(made, *more)[0]

        expect_one_fits(f"{maker.__name__} by cuda-bindings", allocate)

    def filled(made: object, **fields: object) -> object:
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    cu.cuInit(0)
    cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
    expect("cuMemGetInfo", cu.cuMemGetInfo(), (OK, CAP, CAP))
    expect("cuDeviceTotalMem", cu.cuDeviceTotalMem(0), (OK, CAP))
    rows, floats = LARGE // 4096, cu.CUarray_format.CU_AD_FORMAT_FLOAT
    shape = {"Width": 1024, "Height": rows, "Format": floats, "NumChannels": 1}
    memory, pools = cu.CUmemAllocationProp(), cu.CUmemPoolProps()
    memory.location.type = pools.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    solid = filled(cu.CUDA_ARRAY3D_DESCRIPTOR(), **shape)
    pair(cu.cuMemAllocAsync, [LARGE, 0], cu.cuMemFreeAsync, 0)
    pair(cu.cuMemAllocFromPoolAsync, [LARGE, cu.cuMemPoolCreate(pools)[1], 0], cu.cuMemFreeAsync, 0)
    pair(cu.cuMemAlloc, [LARGE], cu.cuMemFree)
    pair(cu.cuMemAllocManaged, [LARGE, 1], cu.cuMemFree)
    pair(cu.cuMemAllocPitch, [4096, rows, 4], cu.cuMemFree)
    pair(cu.cuMemCreate, [LARGE, memory, 0], cu.cuMemRelease)
    pair(cu.cuArrayCreate, [filled(cu.CUDA_ARRAY_DESCRIPTOR(), **shape)], cu.cuArrayDestroy)
    pair(cu.cuArray3DCreate, [solid], cu.cuArrayDestroy)
    pair(cu.cuMipmappedArrayCreate, [solid, 2], cu.cuMipmappedArrayDestroy)

    context = cu.cuCtxCreate(None, 0, 0)[1]
    expect("memory in a new context", cu.cuMemAlloc(LARGE)[0], OK)
    cu.cuCtxDestroy(context)
    expect("cuMemGetInfo after cuCtxDestroy", cu.cuMemGetInfo(), (OK, CAP, CAP))


def accounting() -> None:
    calls = Calls()
    expect("a call that the driver refuses", calls.cuMemAlloc_v2(0, LARGE), 1)
    expect("the largest size", calls.take(2**64 - 1)[0], OUT_OF_MEMORY)
    status, whole = calls.take(CAP)
    expect("the whole share, and a byte more", (status, calls.take(1)[0]), (OK, OUT_OF_MEMORY))
    expect("a free that fails", calls.cuMemFree_v2(whole * 2), 1)
    calls.expect_used("after that", CAP)
    calls.cuMemFree_v2(whole)

    pitch = byref(c_uint64())
    expect("padding", calls.make("cuMemAllocPitch_v2", pitch, 1, 3 * MIB, 4)[0], OUT_OF_MEMORY)
    narrow = calls.make("cuMemAllocPitch_v2", pitch, 1, MIB, 4)[1]
    calls.expect_used("rows with their padding", 512 * MIB)
    calls.cuMemFree_v2(narrow)

    half, start = LARGE // 2, 1 << 30
    for address in (start, start + half):
        handle = calls.make("cuMemCreate", half, properties(ON_DEVICE), 0)[1]
        calls.cuMemMap(address, half, 0, handle, 0)
        calls.cuMemRelease(handle)
    calls.expect_used("memory that is only mapped", LARGE)
    retained = calls.make("cuMemRetainAllocationHandle", start + half + 1)[1]
    calls.cuMemUnmap(start, LARGE)
    calls.expect_used("memory that only a retained handle keeps", half)
    calls.cuMemRelease(retained)
    expect("the host's memory", calls.make("cuMemCreate", 2 * CAP, properties(ON_HOST), 0)[0], OK)
    on_host = calls.make("cuMemPoolCreate", properties(ON_HOST))[1]
    expect("a pool on the host", calls.make("cuMemAllocFromPoolAsync", 2 * CAP, on_host, 0)[0], OK)
    calls.expect_used("with only the host's memory", 0)

    pool = calls.make("cuMemPoolCreate", properties(ON_DEVICE))[1]
    calls.cuMemFreeAsync(calls.make("cuMemAllocFromPoolAsync", 640 * MIB, pool, 0)[1], 0)
    calls.expect_used("what a pool keeps", 640 * MIB)
    is_fragmented = c_int.in_dll(driver(), "standInIsFragmented")
    is_fragmented.value = 1
    status, again = calls.make("cuMemAllocFromPoolAsync", LARGE, pool, 0)
    expect("a pool that cannot reuse its memory", (status, really_used()), (OK, 608 * MIB))
    calls.cuMemFreeAsync(again, 0)
    is_fragmented.value = 0
    calls.cuMemFreeAsync(calls.make("cuMemAllocFromPoolAsync", 640 * MIB, pool, 0)[1], 0)
    calls.cuMemPoolTrimTo(pool, 64 * MIB)
    calls.expect_used("a trimmed pool", 64 * MIB)
    small = calls.take(MIB)[1]
    status = calls.make("cuMemAllocFromPoolAsync", CAP - MIB, pool, 0)[0]
    expect("a pool that rounds past the cap", (status, really_used()), (OUT_OF_MEMORY, MIB))
    calls.cuMemFree_v2(small)
    outliving = calls.make("cuMemAllocFromPoolAsync", MIB, pool, 0)[1]
    calls.cuMemPoolDestroy(pool)
    calls.expect_used("what outlives its pool", MIB)
    calls.cuMemFree_v2(outliving)

    for _ in range(2):
        calls.make("cuDevicePrimaryCtxRetain", 0)
    calls.take(LARGE)
    calls.cuDevicePrimaryCtxRelease_v2(0)
    calls.expect_used("a context that is still retained", LARGE)
    calls.cuDevicePrimaryCtxReset_v2(0)
    calls.expect_used("a context that was reset", 0)
    calls.take(LARGE)
    calls.cuDevicePrimaryCtxRelease_v2(0)
    calls.expect_used("a context that was released", 0)
    expect("a card that is not the pod's", calls.make("cuCtxCreate_v2", 0, 1)[0], OUT_OF_MEMORY)
    expect("what the driver really has", really_used(), 0)


def capturing() -> None:
    """The cap's own calls must not spoil a graph that is being captured."""
    calls, stream = Calls(), 7
    calls.cuMemFreeAsync(calls.make("cuMemAllocAsync", 640 * MIB, 0)[1], 0)
    c_uint64.in_dll(driver(), "standInCapturedStream").value = stream
    expect("a graph's memory node", calls.make("cuMemAllocAsync", MIB, stream)[0], OK)
    calls.expect_used("the pool", 640 * MIB)
    expect("memory that the pool gives way to", calls.take(LARGE)[0], OK)
    expect("the capture is spoilt", c_int.in_dll(driver(), "standInIsCaptureSpoilt").value, 0)


def hold() -> None:
    """Takes as many pieces as it can, says how many, and keeps them until its input ends."""
    calls, size, count = Calls(), int(sys.stdin.readline()), 0
    while calls.take(size)[0] == OK:
        count += 1
    # A program that closes every file must not lose its place.
    os.closerange(3, 1024)
    print(count, flush=True)
    sys.stdin.read()


def processes() -> None:
    def start(count: int, size: int) -> tuple[list[subprocess.Popen], int]:
        command = [sys.executable, __file__, "hold"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [subprocess.Popen(command, text=True, **pipes) for _ in range(count)]
        for holder in holders:
            print(size, file=holder.stdin, flush=True)
        return holders, sum(int(holder.stdout.readline()) for holder in holders)

    def kill(holders: list[subprocess.Popen]) -> None:
        for holder in holders:
            holder.send_signal(signal.SIGKILL)
            holder.wait()

    calls = Calls()
    holders, pieces = start(1, LARGE)
    expect("another process's memory", (pieces, calls.take(LARGE)[0]), (1, OUT_OF_MEMORY))
    kill(holders)
    status, mine = calls.take(LARGE)
    expect("after that process was killed", status, OK)

    child = os.fork()
    if child == 0:
        statuses = (calls.take(LARGE)[0], calls.take(100 * MIB)[0])
        os._exit(statuses != (OUT_OF_MEMORY, OK))
    expect("a forked child", os.waitpid(child, 0)[1], 0)
    calls.expect_used("after the child", LARGE)
    calls.cuMemFree_v2(mine)

    holders, pieces = start(4, MIB // 2)
    expect("the pieces of racing processes", pieces, 2048)
    kill(holders)

    most_used = []

    def churn() -> None:
        for _ in range(300):
            status, taken = calls.take(400 * MIB)
            most_used.append(really_used())
            if status == OK:
                calls.cuMemFree_v2(taken)

    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 400 * MIB <= max(most_used) <= CAP, f"racing threads had {max(most_used)} bytes"
    calls.expect_used("after the threads", 0)


def nvml() -> None:
    calls, management = Calls(), Calls(address_in(ctypes.CDLL("libnvidia-ml.so.1")))
    taken = calls.take(LARGE)[1]
    device = c_uint64()
    management.nvmlDeviceGetHandleByIndex_v2(0, byref(device))
    first, second = (c_uint64 * 3)(), (c_uint64 * 5)()
    management.nvmlDeviceGetMemoryInfo(device, first)
    management.nvmlDeviceGetMemoryInfo_v2(device, second)
    expect("nvmlDeviceGetMemoryInfo", list(first), [CAP, CAP - LARGE, LARGE])
    expect("nvmlDeviceGetMemoryInfo_v2", list(second)[1:], [CAP, 0, CAP - LARGE, LARGE])
    calls.cuMemFree_v2(taken)


def totals() -> None:
    """Prints each card's free and total MiB in a new context, or the refusal of the context."""
    calls = Calls()
    for device in (0, 1):
        status, _ = calls.make("cuCtxCreate_v4", 0, 0, device)
        print(*(size // MIB for size in calls.memory()) if status == OK else [f"error {status}"])


def follow() -> None:
    """Prints the share whenever it changes."""
    calls, last = Calls(), None
    while not threading.Event().wait(0.05):
        if (total := calls.memory()[1]) != last:
            print(total // MIB, flush=True)
            last = total


def every_check() -> None:
    """Each check needs a process in which no other has run."""
    per_thread = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    of_sparse = {"LD_LIBRARY_PATH": os.path.join(os.path.dirname(__file__), "sparse")}
    names = ("lookups", "accounting", "capturing", "processes", "nvml", "bindings")
    checks = [(name, {}) for name in names]
    for name, variables in [*checks, ("bindings", per_thread), ("sparse", of_sparse)]:
        subprocess.run([sys.executable, __file__, name], env=os.environ | variables, check=True)
    subprocess.run([os.path.join(os.path.dirname(__file__), "constructor")], check=True)
    print("the cap holds")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        globals()[argument]()
