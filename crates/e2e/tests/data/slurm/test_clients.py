"""Programs that call Slurm's commands, as their own manuals use them. The cluster has two nodes."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit
import work

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def run(*words: object, code: int = 0) -> str:
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=600, check=False
    )
    logs = "".join(path.read_text() for path in Path().glob("slurm-*.out"))
    assert done.returncode == code, done.stdout + done.stderr + logs
    return done.stdout + done.stderr + logs


def executor(**parameters: object) -> submitit.AutoExecutor:
    made = submitit.AutoExecutor(folder="logs/%j")
    assert made.cluster == "slurm"
    made.update_parameters(**parameters)
    return made


def test_submitit_runs_a_job_on_two_nodes() -> None:
    job = executor(nodes=2, tasks_per_node=2, gpus_per_node=2, mem_gb=2, timeout_min=10).submit(
        work.place
    )
    assert job.results() == [(0, 0, 4), (1, 0, 4), (2, 1, 4), (3, 1, 4)]


def test_submitit_runs_an_array_with_a_failure() -> None:
    jobs = executor(slurm_array_parallelism=2).map_array(divmod, [7, 8, 9], [2, 0, 4])
    assert [jobs[0].result(), jobs[2].result()] == [(3, 1), (2, 1)]
    assert "ZeroDivisionError" in str(jobs[1].exception())


def test_submitit_saves_and_requeues_on_its_signal() -> None:
    job = executor(timeout_min=1, slurm_signal_delay_s=45).submit(work.Resumable())
    assert job.result() == "resumed in run 1"


def test_submitit_saves_when_it_is_signalled_by_hand() -> None:
    job = executor(timeout_min=10).submit(work.Resumable())
    while not Path("started").exists():
        time.sleep(0.2)
    run("scancel", job.job_id, "--signal", "USR2")
    assert job.result() == "resumed in run 1"


def test_hydra_sweeps() -> None:
    run(
        sys.executable,
        HERE / "sweep.py",
        "--multirun",
        "hydra/launcher=submitit_slurm",
        "+rate=1,2,3",
    )
    assert sorted(path.name for path in Path().glob("rate-*")) == [
        "rate-1-task-0",
        "rate-2-task-1",
        "rate-3-task-2",
    ]


def test_snakemake_finishes_all_but_a_failing_rule() -> None:
    flags = "--executor slurm --jobs 3 --keep-going --latency-wait 1 --slurm-init-seconds-before-status-checks 2"
    resources = ["--default-resources", "slurm_account=default", "mem_mb=1000", "runtime=5"]
    output = run("snakemake", "--snakefile", HERE / "Snakefile", *flags.split(), *resources, code=1)
    assert Path("both.txt").read_text() == "a\nb\n", output
    assert "Error in rule broken" in output and "SLURM status is: 'FAILED'" in output


def test_dask_scales_up_and_down() -> None:
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    flags = ["--host", "127.0.0.1", "--no-dashboard"]
    options = {"scheduler_options": local, "worker_extra_args": flags, "local_directory": "."}
    with (
        SLURMCluster(cores=1, memory="1GB", log_directory="logs", **options) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=120)
        assert sum(client.gather(client.map(abs, range(-10, 0)))) == 55
    while run("squeue", "-h"):
        time.sleep(0.2)


def test_lightning_trains_on_two_nodes() -> None:
    output = run(
        "sbatch",
        "-W",
        "-N2",
        "--ntasks-per-node=1",
        "--wrap",
        f"srun python {HERE / 'train_lightning.py'}",
    )
    assert (
        "rank 0 of 2 under SLURMEnvironment" in output
        and "rank 1 of 2 under SLURMEnvironment" in output
    )


def test_the_usual_torchrun_script() -> None:
    output = run("sbatch", "-W", HERE / "torchrun.sh", HERE / "all_reduce.py")
    assert output.count("the sum of 2 ranks is 3") == 2
