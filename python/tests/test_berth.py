"""Needs a cluster with one node of two cards, in BERTH_SERVER and BERTH_TOKEN.

The test `python` of the crate `berth-e2e` starts one, installs the package, and runs these.
"""

import concurrent.futures
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest

import berth


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def client() -> berth.Client:
    return berth.Client()


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_job_gives_its_exit_code_output_and_report(
    client: berth.Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("NOT_TEXT", os.fsdecode(b"\xff"))
    script = 'echo "$LR $INHERITED $BERTH_GPU_MILLI $(pwd)"; printf "\\377"; exit 3'
    job = client.submit(["sh", "-c", script], gpus=0.5, env={"LR": 0.1}, time=timedelta(hours=1))
    assert job.wait() == 3
    assert job.logs() == f"0.1 yes 500 {Path.cwd()}\n\ufffd"
    report = job.report()
    assert (report["state"], report["requested"]["timeLimitSeconds"]) == ("Failed", 3600)
    assert client.job(report["number"]).name == job.name
    assert client.submit(["true"], after_any=report["number"]).wait() == 0


def test_jobs_are_held_chained_listed_and_cancelled(client: berth.Client) -> None:
    array = client.submit(["printenv", "JOB_COMPLETION_INDEX"], array="0-2", hold=True)
    last = client.submit(["sleep", "600"], after=array, label={"stage": "last"})
    with pytest.raises(TimeoutError):
        last.wait(timeout=0)
    assert array.state() == "Held"
    assert array.release()
    until(lambda: last.state() == "Running")
    assert (array.wait(), array.logs()) == (0, "0\n1\n2\n")
    assert [job.name for job in client.jobs("running", "stage=last")] == [last.name]
    assert last.cancel()
    assert last.wait() != 0
    assert last.state() == "Cancelled"


def test_mistakes_are_named(client: berth.Client) -> None:
    with pytest.raises(TypeError, match="'gpu' is no keyword.*gpus"):
        client.submit(["true"], gpu=1)
    with pytest.raises(TypeError, match="list of words"):
        client.submit("python train.py")
    with pytest.raises(berth.BerthError, match=r"gpus.*whole number"):
        client.submit(["true"], gpus=1.5)
    with pytest.raises(berth.BerthError, match="no-such-secret"):
        client.submit(["true"], secret={"TOKEN": "no-such-secret/key"})
    with pytest.raises(berth.BerthError, match="name"):
        client.job("../tokens")
    with pytest.warns(UserWarning, match="no node could hold it"):
        client.submit(["true"], gpus=64).cancel()
    with pytest.raises(berth.BerthError, match="plain HTTP"):
        berth.Client("http://head.invalid:7420", "token")


def test_a_saved_login_is_found_and_sent_to_no_other_server(
    folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    login = {name: os.environ[f"BERTH_{name.upper()}"] for name in ("server", "token", "ca")}
    (folder / "berth").mkdir()
    (folder / "berth/login.json").write_text(json.dumps(login))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    for name in login:
        monkeypatch.delenv(f"BERTH_{name.upper()}")
    assert berth.Client().submit(["true"]).wait() == 0
    with pytest.raises(berth.BerthError, match="needs a token"):
        berth.Client("https://other.invalid")
    with pytest.raises(berth.BerthError, match="CERTIFICATE_VERIFY_FAILED"):
        berth.Client(login["server"], login["token"]).jobs()


def test_an_upload_leaves_out_what_git_ignores(client: berth.Client, folder: Path) -> None:
    (folder / "data").mkdir()
    for name, text in {".gitignore": "data\n", "data/big": "", "a b.py": ""}.items():
        (folder / name).write_text(text)
    job = client.submit(["ls", "-A"], upload=True, env={"LC_ALL": "C"})
    assert (job.wait(), job.logs()) == (0, ".gitignore\na b.py\n")
    (folder / "noise").write_bytes(os.urandom(65 << 20))
    with pytest.raises(berth.BerthError, match="64 MiB"):
        client.submit(["true"], upload=True)


def test_an_executor_brings_back_results_and_exceptions() -> None:
    class AwkwardError(Exception):
        def __init__(self, first: int, second: int) -> None:
            super().__init__(first + second)

    def raise_awkward() -> None:
        raise AwkwardError(1, 2)

    with berth.Executor(gpus=1) as pool:
        offset = 10
        results = pool.map(lambda n: (n + offset, os.environ["CUDA_VISIBLE_DEVICES"]), range(3))
        failures = [pool.submit(int, "x"), pool.submit(raise_awkward), pool.submit(os.abort)]
        too_large = pool.submit(bytes, 65 << 20)
        assert list(results) == [(10, "0"), (11, "0"), (12, "0")]
        with pytest.raises(berth.BerthError, match="64 MiB"):
            pool.submit(len, bytes(65 << 20))
    invalid, awkward, aborted = (future.exception() for future in failures)
    assert isinstance(invalid, ValueError)
    assert "Traceback" in str(invalid.__cause__)
    assert "AwkwardError: 3" in str(awkward)
    assert isinstance(aborted, berth.JobFailedError)
    assert "SIGABRT" in str(aborted)
    assert "64 MiB" in str(too_large.exception())


def test_a_retried_call_gives_the_outcome_of_its_last_run() -> None:
    def raise_at_first(then: Callable[[], object]) -> object:
        if os.environ["POD_ATTEMPT"] == "0":
            raise KeyError("first")
        return then()

    with berth.Executor(retries=1) as pool:
        calls = (lambda: 7, lambda: 1 / 0, os.abort)
        returned, raised, aborted = [pool.submit(raise_at_first, call) for call in calls]
    assert returned.result() == 7
    assert isinstance(raised.exception(), ZeroDivisionError)
    assert "SIGABRT" in str(aborted.exception())


@pytest.mark.parametrize("upload", [False, True])
def test_an_executor_runs_functions_of_main_and_of_modules_beside_it(
    folder: Path, upload: bool
) -> None:
    (folder / "code").mkdir()
    (folder / "code/helper.py").write_text("def double(n): return 2 * n")
    (folder / "code/main.py").write_text(
        "import berth, helper\n"
        "def train(n): return helper.double(n) + 1\n"
        f"print(berth.Executor(upload={upload}).submit(train, 20).result())"
    )
    assert subprocess.check_output([sys.executable, "code/main.py"], text=True) == "41\n"


def test_an_exception_in_the_block_stops_every_pod(client: berth.Client) -> None:
    futures = []

    def fail_midway() -> None:
        with berth.Executor(max_workers=2, gpus=2, label={"test": "stops"}) as pool:
            futures.extend(pool.submit(time.sleep, 600) for _ in range(3))
            until(futures[0].running)
            raise KeyError

    with pytest.raises(KeyError):
        fail_midway()
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    assert [future.cancelled() for future in futures] == [False, True, True]
    assert [job.state() for job in client.jobs(selector="test=stops")] == ["Cancelled"] * 2
