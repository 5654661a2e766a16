"""Starts Berth on this machine, and checks it on the machine's NVIDIA card. `scripts/gpu-check`
builds the folder that this runs from. Arguments choose the checks whose names contain them."""

from __future__ import annotations

import errno
import importlib.util
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

HOME = Path(__file__).resolve().parent
STAND_INS = HOME / "stand-ins"
# Pods of any user write here.
SHARED = HOME / "shared"
SHARE_MIB = 4096
# What a framework may leave unused of its share: its context, and its rounding.
UNUSED_MIB_MAX = 1024
STEP_SECONDS = 90
# No check starts after this, so that a run ends within ten minutes.
RUN_SECONDS = 420

T = TypeVar("T")


class Skipped(Exception):
    pass


def output(*command: object) -> str:
    done = subprocess.run(
        [str(word) for word in command],
        check=False,
        capture_output=True,
        text=True,
        timeout=STEP_SECONDS,
    )
    assert done.returncode == 0, f"exit code {done.returncode}: {done.stderr.strip()[-1500:]}"
    return done.stdout


def nvidia_smi(query: str) -> list[list[str]]:
    lines = output("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    return [line.split(", ") for line in lines]


# A driver that is installed but broken must fail the check, and not be passed over.
IS_REAL = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def needs_card(module: str | None = None) -> None:
    if not IS_REAL:
        raise Skipped("it needs a real card")
    if module and not importlib.util.find_spec(module):
        raise Skipped(f"{module} is not installed")


def berth(*words: object) -> str:
    return output(HOME / "bin/berth", *words)


def until(what: str, attempt: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + STEP_SECONDS
    while not (result := attempt()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)
    return result


def workload(*words: object) -> list[object]:
    return [sys.executable, HOME / "workloads.py", *words]


def run(flags: str, command: list[object]) -> str:
    passed_on = [name for name in ("LD_LIBRARY_PATH", "NVML_STATE") if name in os.environ]
    variables = [f"--env={name}" for name in passed_on]
    return berth("run", "--workdir", SHARED, *variables, *flags.split(), "--", *command)


def result(flags: str, command: list[object]) -> Any:  # noqa: ANN401
    return json.loads(run(flags, command).splitlines()[-1])


def status(name: str) -> dict[str, Any]:
    found = json.loads(berth("get", "pod", name, "-o", "json"))
    return found.get("items", [found])[0]["status"]


def printed(name: str) -> int:
    """The number that a detached pod prints first."""

    def attempt() -> str | None:
        phase = status(name)["phase"]
        assert phase != "Failed", f"{name} has failed: {status(name)} {berth('logs', name)}"
        return berth("logs", name) if phase == "Running" else None

    return int(until(f"{name} has printed", attempt).splitlines()[0])


def start(name: str, flags: str, command: list[object]) -> None:
    run(f"--detach --name {name} {flags}", command)


def top() -> dict[str, Any]:
    return json.loads(berth("top", "-o", "json"))[0]["usage"]


def measured(name: str, at_least_mib: int) -> dict[str, Any]:
    def attempt() -> dict[str, Any] | None:
        pods = [pod for pod in top()["pods"] if pod["name"] == name]
        return next((pod for pod in pods if (pod["gpuMemoryMib"] or 0) >= at_least_mib), None)

    return until(f"berth top shows the GPU memory of {name}", attempt)


def cards() -> list[dict[str, Any]]:
    devices = json.loads(berth("get", "devices", "-o", "json"))["items"]
    return [device["spec"] for device in devices]


def discovery() -> str:
    needs_card()
    listed = nvidia_smi("--query-gpu=uuid,name,memory.total,driver_version")
    found = [[card["id"], card["model"], str(card["memoryMiB"])] for card in cards()]
    assert sorted(found) == sorted(row[:3] for row in listed), f"{found}, and not {listed}"
    return f"{listed[0][1]}, {listed[0][2]} MiB, driver {listed[0][3]}"


def doctor() -> str:
    findings = json.loads(berth("doctor", "-o", "json", "--allow-containers", "false"))
    warnings = [finding["check"] for finding in findings if finding["severity"] != "ok"]
    return f"no failure; warnings: {', '.join(warnings) or 'none'}"


def fence() -> str:
    device_file = min(Path(os.environ.get("BERTH_HOST_ROOT", "/"), "dev").glob("nvidia[0-9]*"))
    without = result("", workload("visible", device_file))
    assert without["error"] == errno.EPERM, f"a pod with no card could open one: {without}"
    with_all = result(f"--gpus {len(cards())}", workload("visible", device_file))
    assert with_all["error"] != errno.EPERM, "a pod could not open its own card"
    if not IS_REAL:
        return "a pod opens a card's file only if it has the card"
    seen = (without["cards"], result("--gpus 1", workload("visible", device_file))["cards"])
    assert seen == (0, 1), f"pods with no card and with one see {seen}"
    return "a pod with no card sees none, whatever its variables"


def every_call() -> str:
    if IS_REAL:
        raise Skipped("it needs the stand-in; the frameworks below make the real calls")
    probe = [sys.executable, STAND_INS / "cap_probe.py"]
    for part in ("lookups", "accounting", "capturing", "processes"):
        run("--gpu-memory 1024", [*probe, part])
    return "refused past the cap, and allowed after a free"


def framework(module: str, *variables: str) -> Callable[[], str]:
    def check() -> str:
        needs_card(module)
        flags = " ".join([f"--gpu-memory {SHARE_MIB}", *(f"--env={pair}" for pair in variables)])
        got = result(flags, workload(f"with_{module}"))
        least = (SHARE_MIB * 3 // 4 if module == "jax" else SHARE_MIB) - UNUSED_MIB_MAX
        summary = (
            f"sees {got['total']} MiB of {SHARE_MIB}, gets {got['first']}, then {got['again']}"
        )
        assert all(least <= got[name] <= SHARE_MIB for name in got), summary
        return summary

    return check


def graphs() -> str:
    needs_card("torch")
    for backend in ("native", "cudaMallocAsync"):
        flags = f"--gpu-memory {SHARE_MIB} --env=PYTORCH_CUDA_ALLOC_CONF=backend:{backend}"
        assert result(flags, workload("replay_graph")) == 6, f"a wrong sum with {backend}"
    return "a graph is captured and replayed with either of PyTorch's backends"


def context() -> str:
    needs_card()
    start("idle", f"--gpu-memory {SHARE_MIB}", workload("hold", 0))
    printed("idle")
    return f"one takes {measured('idle', 1)['gpuMemoryMib']} MiB; compare gpu_context_memory"


def neighbours() -> str:
    card_mib = cards()[0]["memoryMiB"]
    flags = "--gpus 0.45"
    start("greedy", flags, workload("hold", card_mib))
    first = printed("greedy")
    start("second", flags, workload("hold", card_mib))
    second, share = printed("second"), card_mib * 45 // 100
    summary = (
        f"each asks for {card_mib} MiB with a share of {share}, and they get {first} and {second}"
    )
    assert all(share - UNUSED_MIB_MAX <= mib <= share for mib in (first, second)), summary
    cap = measured("second", second)["gpuCap"]
    # The backstop acts on two samples, two seconds apart.
    time.sleep(6)
    assert [status(name)["phase"] for name in ("greedy", "second")] == ["Running"] * 2, "one ended"
    return f"{summary}; capped by the {cap}"


def backstop() -> str:
    unloaded = ["env", "-u", "LD_PRELOAD", *workload("hold", 2 * SHARE_MIB)]
    start("cheat", f"--gpu-memory {SHARE_MIB}", unloaded)
    if printed("cheat") <= SHARE_MIB:
        return "the driver caps a pod that drops the library"
    began = time.monotonic()
    until("it is stopped", lambda: status("cheat").get("reason") == "GpuMemoryOverrun")
    return f"a pod that drops the library is stopped after {time.monotonic() - began:.0f} s"


def measurements() -> str:
    start("holder", f"--gpu-memory {SHARE_MIB}", workload("hold", 2048))
    printed("holder")
    mib = measured("holder", 2048)["gpuMemoryMib"]
    if not IS_REAL:
        return f"{mib} MiB for a pod that has 2048"
    of_smi = [int(row[0]) for row in nvidia_smi("--query-compute-apps=used_memory")]
    assert any(abs(mib - other) <= 2 for other in of_smi), f"{mib} MiB, and nvidia-smi has {of_smi}"
    needs_card("torch")
    start("busy", f"--gpu-memory {SHARE_MIB}", workload("multiply"))
    busiest = until(
        "berth top shows a busy card",
        lambda: [card for card in top()["cards"] if (card["busyPercent"] or 0) > 50],
    )
    return f"{mib} MiB, as in nvidia-smi; a working card is {busiest[0]['busyPercent']}% busy"


def idle_share() -> str:
    needs_card("torch")
    manifest = SHARED / "watched.json"
    queue = {"kind": "Queue", "metadata": {"name": "watched"}, "spec": {"idle": {"for": "10s"}}}
    manifest.write_text(json.dumps({"apiVersion": "berth.dev/v1alpha1", **queue}))
    berth("apply", "-f", manifest)
    flags = f"--queue watched --gpu-memory {SHARE_MIB}"
    start("busy", flags, workload("multiply"))
    until("the card is busy", lambda: any((it["busyPercent"] or 0) > 50 for it in top()["cards"]))
    start("holder", flags, workload("hold", 2048))

    def is_idle(name: str) -> bool:
        return "GpusIdle" in json.dumps(status(name))

    until("only the working pod is busy", lambda: is_idle("holder") and not is_idle("busy"))
    return "a share that only holds memory is idle, beside one that works"


def preemption() -> str:
    manifest = SHARED / "urgent.json"
    urgent = {"kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 1000}
    manifest.write_text(json.dumps({"apiVersion": "scheduling.k8s.io/v1", **urgent}))
    berth("apply", "-f", manifest)
    whole, checkpoint = f"--gpus {len(cards())}", SHARED / "checkpoint"
    start("trainer", whole, workload("train", checkpoint))
    assert printed("trainer") == 0
    card_mib = cards()[0]["memoryMiB"]
    start("urgent", f"{whole} --priority-class urgent", workload("hold", card_mib))
    got = printed("urgent")
    assert got > card_mib * 0.95, f"the urgent pod got only {got} of {card_mib} MiB"
    berth("delete", "pod", "urgent")
    step = printed("trainer")
    assert step == int(checkpoint.read_text()) > 0, f"it went on from step {step}"
    return f"the urgent pod got {got} MiB, and the evicted one went on from step {step}"


def gang() -> str:
    needs_card("torch")
    lines = run("--nodes 2 --gpus 0.4", workload("all_reduce")).splitlines()
    sums = [line for line in lines if line.split()[-1:] == ["3.0"]]
    assert len(sums) == 2, f"the members printed {lines}"
    return "two members on one card sum over NCCL"


def overhead() -> str:
    command = [HOME / "bin/overhead", 400 if IS_REAL else 400_000]
    capped, whole = (result(flags, command) for flags in ("--gpus 0.5", "--gpus 1"))
    assert capped["is_capped"] and not whole["is_capped"], "the wrong one has the library"
    assert capped["is_launch_direct"], "a launch goes through the library"
    calls = capped["calls"]
    figures = [f"{name} {calls[name]:.0f} ns against {whole['calls'][name]:.0f}" for name in calls]
    if IS_REAL and importlib.util.find_spec("torch"):
        both = [result(flags, workload("launches")) for flags in ("--gpus 0.5", "--gpus 1")]
        figures.append("a launch {:.2f} us against {:.2f}".format(*both))
    return "; ".join([*figures, "a launch is the driver's own function"])


CHECKS: dict[str, Callable[[], str]] = {
    "discovery": discovery,
    "doctor": doctor,
    "fence": fence,
    "cap, every call": every_call,
    "cap, PyTorch": framework("torch"),
    "cap, expandable_segments": framework(
        "torch", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    ),
    "cap, cudaMallocAsync": framework("torch", "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync"),
    "cap, JAX": framework("jax"),
    "cap, CuPy": framework("cupy"),
    "cap, graphs": graphs,
    "context": context,
    "neighbours": neighbours,
    "backstop": backstop,
    "berth top": measurements,
    "an idle share": idle_share,
    "preemption": preemption,
    "gang": gang,
    "overhead": overhead,
}


def use_stand_ins() -> None:
    for name in ("single", "uuids", "minors"):
        (SHARED / name).touch()
    devices = HOME / "host/dev"
    devices.mkdir(parents=True)
    for name, minor in [("nvidia8", 8), ("nvidiactl", 255), ("nvidia-uvm", 256)]:
        os.mknod(devices / name, stat.S_IFCHR, os.makedev(195, minor))
        (devices / name).chmod(0o666)
    os.environ.update(
        LD_LIBRARY_PATH=str(STAND_INS),
        NVML_STATE=str(SHARED),
        BERTH_HOST_ROOT=str(devices.parent),
        BERTH_GPU_CONTEXT_MEMORY="0",
    )


def start_berth() -> None:
    for name in [name for name in os.environ if name.startswith("BERTH_")]:
        del os.environ[name]
    SHARED.mkdir()
    SHARED.chmod(0o777)
    os.environ.update(
        BERTH_DIR=str(HOME / "data"),
        BERTH_STATE_DIR=str(HOME / "data/agent"),
        BERTH_POSTGRES_BIN=str((HOME / "bin/postgres").resolve()),
        BERTH_NATS_SERVER=str(HOME / "bin/nats-server"),
        BERTH_GPU_CAP_DIR=str(HOME / "caps"),
        BERTH_DEVICE_PLUGINS="false",
        # A login that root has saved is for another cluster.
        XDG_CONFIG_HOME=str(HOME / "config"),
    )
    folders = [*Path(sys.prefix, "bin").parents, *Path(sys.executable).resolve().parents]
    if not all(folder.stat().st_mode & stat.S_IXOTH for folder in folders):
        print("Only root can reach this Python, so the pods run as root.")
        os.environ["BERTH_POD_USER"] = "root"
    if not IS_REAL:
        print("This machine has no NVIDIA card, so the driver is a stand-in.")
        use_stand_ins()
    berth("up", "--detach", "--listen", "127.0.0.1:0")


def remove_pods() -> None:
    berth("delete", "jobs", "--all")
    berth("delete", "pods", "--all")
    until("the pods are gone", lambda: not json.loads(berth("get", "pods", "-o", "json"))["items"])
    (SHARED / "use-0").unlink(missing_ok=True)


def main() -> int:
    began, counts = time.monotonic(), {"ok": 0, "skip": 0, "FAIL": 0}
    start_berth()
    try:
        for name, check in CHECKS.items():
            if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
                continue
            try:
                assert time.monotonic() - began < RUN_SECONDS, "no time is left for it"
                word, detail = "ok", check()
            except Skipped as why:
                word, detail = "skip", why
            except Exception as error:  # noqa: BLE001
                word, detail = "FAIL", f"{type(error).__name__}: {error}"
            counts[word] += 1
            print(f"{word:<5} {name:<25} {detail}", flush=True)
            remove_pods()
    finally:
        berth("down")
        if counts["FAIL"]:
            logs = shutil.make_archive("gpu-check-logs", "gztar", HOME / "data/log")
            print(f"Berth's logs are in {logs}.")
    seconds = time.monotonic() - began
    print("{ok} passed, {FAIL} failed and {skip} were skipped".format(**counts), end="")
    print(f", in {seconds:.0f} s.")
    return 1 if counts["FAIL"] else 0


if __name__ == "__main__":
    sys.exit(main())
