//! What a Slurm of one node cannot be compared on: several nodes, outages, credentials, and what Berth adds.

use rustix::process::Signal;
use serde_json::json;

use super::Lab;
use crate::support::agent::until_file;
use crate::support::slurm::Shell;
use crate::support::terminal::Terminal;
use crate::support::{assert_mentions, eventually};

#[test]
fn steps_span_nodes_and_outlive_a_gateway_and_the_job_ends_with_its_script() {
    let mut lab = Lab::start();
    lab.assert_prints(
        r#"script '#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=1' \
               'srun sh -c "echo \$SLURM_PROCID \$SLURM_NODEID \$SLURM_LOCALID \$CUDA_VISIBLE_DEVICES \${RANK-none}" | sort' \
               'last=$(scontrol show hostnames | tail -n 1); test "$(srun -N1 -n1 -w $last printenv NODE_NAME)" = $last && echo there' \
               'seq 200000 | srun --ntasks-per-node=1 wc -l'
           batch job.sh; record JobName,State,NNodes,NTasks"#,
        &[
            "0 0 0 0 none", "1 0 1 1 none", "2 1 0 0 none", "3 1 1 1 none",
            "there", "200000", "200000",
            "job|COMPLETED|2|", "batch|COMPLETED|1|1", "sh|COMPLETED|2|4", "printenv|COMPLETED|1|1", "wc|COMPLETED|2|2",
        ],
    );
    assert_eq!(
        lab.cluster.request_as(&lab.cluster.admin(), "GET /v1/workloads", "").json()["items"][0]["state"],
        "Succeeded"
    );
    // With no -N, tasks and cards take the nodes that they need.
    lab.assert_prints(
        "batch -n 7 --wrap 'echo $SLURM_TASKS_PER_NODE'; batch -G 3 --wrap 'echo $SLURM_NNODES'",
        &["4,3", "2"],
    );
    lab.assert_prints("rm out; submit -N2 -a 1-2%1 -o out --open-mode=append --wrap 'srun echo $SLURM_ARRAY_TASK_ID'; ended; cat out", &["1", "1", "2", "2"]);
    lab.assert_prints("batch -N2 --wrap 'exit 3'; record State,ExitCode -X", &["FAILED|3:0"]);

    lab.dir.write(
        "task.sh",
        &format!("echo up >>up; {}; seq 100000; echo printed >>up", until_file("go")),
    );
    let job = lab.run("sbatch --parsable -N2 --wrap 'srun -l sh task.sh >lines'").ok().stdout;
    lab.dir.lines("up", 2);
    lab.agents[1].kill();
    let gateway = lab.cluster.signal("gateway", Signal::STOP);
    lab.dir.write("go", "");
    lab.dir.lines("up", 3);
    crate::support::cluster::send(gateway, Signal::KILL);
    eventually("a gateway answers", || (lab.run("sinfo").code == Some(0)).then_some(()));
    lab.agents[1].start();
    lab.assert_prints(
        &format!("J={}; record State -X; for task in 0 1; do sed -n \"s/^$task: //p\" lines | cmp - <(seq 100000) && echo whole; done", job.trim()),
        &["COMPLETED", "whole", "whole"],
    );

    // The other node learns that a step's srun was killed.
    lab.assert_prints(
        r#"rm up; script 'srun sh -c "echo \$\$ >>up; exec sleep 99" & until [ "$(wc -l <up)" = 2 ]; do sleep 0.1; done 2>/dev/null' \
               'kill -9 $!; for pid in $(cat up); do while [ -e /proc/$pid ]; do sleep 0.1; done; done; echo gone'
           batch -N2 job.sh | tail -n 1"#,
        &["gone"],
    );

    let mut terminal =
        Terminal::start(&lab.shell.command(&lab.dir.path(""), "exec srun -G1 --pty sh"));
    terminal.ask("stty size; echo $SLURM_GPUS_ON_NODE", "30 100\r\n1");
    terminal.press("exit 4\r");
    assert_eq!(terminal.exit_code(), Some(4));
    lab.assert_prints(
        "salloc -N2 srun printenv SLURMD_NODENAME | sort; within prints '' squeue -h",
        &["n1", "n2"],
    );
    lab.cluster.assert_audit_is_clean();
}

#[test]
fn dependencies_throttles_and_requeues_need_no_client() {
    let lab = Lab::start();
    lab.assert_prints(
        "submit -H -a 1-4%1 -o /dev/null --wrap 'mkdir lock && echo $SLURM_ARRAY_TASK_ID >>log && rmdir lock && test $SLURM_ARRAY_TASK_ID != 2'; A=$J
         submit -d afternotok:$A --wrap 'echo repair >>log'; B=$J
         submit -d afterok:$A --wrap true; C=$J
         submit -a 1-2 -d aftercorr:$A --kill-on-invalid-dep=yes --wrap true; D=$J
         submit -d after:$B -b now+1 --wrap true
         scancel ${A}_3; scontrol release $A; record State -X; J=$B; ended; cat log
         J=$C; until_shown %r DependencyNeverSatisfied; J=$D; record State -X",
        &["COMPLETED", "1", "2", "4", "repair", "COMPLETED", "CANCELLED"],
    );
    lab.assert_prints(
        "batch --open-mode=append -N2 --wrap 'echo run ${SLURM_RESTART_COUNT-0}; test $SLURM_RESTART_COUNT || scontrol requeue $SLURM_JOB_ID'; record State,Restarts -X",
        &["run 0", "run 1", "COMPLETED|1"],
    );
    lab.assert_prints(
        "submit -o 'new/%j/log' --wrap 'echo made'; ended; cat new/$J/log",
        &["made"],
    );
}

#[test]
fn a_jobs_credential_ends_with_it_and_reaches_only_its_submitters_jobs() {
    let lab = Lab::start();
    let others = lab.run("sbatch --parsable -H --wrap true").ok().stdout;
    let admin =
        Shell::of_berth(&lab.cluster, &lab.cluster.token("boss --role administrator"), &lab.dir);
    let wrap = format!(
        "echo $BERTH_TOKEN >token; scancel {} 2>refusal; echo done >>token; {}",
        others.trim(),
        until_file("go")
    );
    let job = admin
        .run(
            &lab.dir.path(""),
            &format!("umask 0; SECRET=hunter2 sbatch --parsable --wrap '{wrap}'"),
        )
        .ok()
        .stdout;
    let credential = lab.dir.lines("token", 2).remove(0);
    assert_mentions(&lab.dir.read("refusal"), &["another token"]);

    let status = |route: &str| lab.cluster.request_as(&credential, route, "{}").status;
    assert_eq!(status("GET /v1/job-records"), 200);
    for route in [
        "GET /v1/tokens",
        "POST /v1/tokens",
        "POST /v1/apply",
        "POST /v1/delete",
        "GET /v1/pods",
        "POST /v1/sign-in-links",
        "POST /v1/nodes/n1/cordon",
    ] {
        assert_eq!(status(route), 403, "{route}");
    }
    let shown = lab.cluster.run("get pods -A -o json").ok().stdout
        + &admin.run(&lab.dir.path(""), "scontrol show job").ok().stdout;
    assert!(!shown.contains("hunter2") && !shown.contains(&credential), "{shown}");
    lab.dir.write("go", "");
    lab.cluster.run(&format!("wait job {}", job.trim()));
    eventually("the credential has ended", || (status("GET /v1/job-records") == 401).then_some(()));
}

#[test]
fn shares_estimates_and_real_reasons_show_through_and_no_flag_is_dropped() {
    let lab = Lab::start();
    let queue = |name: &str, spec| json!({"apiVersion": "berth.dev/v1alpha1", "kind": "Queue", "metadata": {"name": name}, "spec": spec});
    lab.cluster.apply(&[queue(
        "small-lab",
        json!({"limit": {"cpu": 1}, "maxTime": "2h", "defaultTime": "1h"}),
    )]);
    lab.assert_prints("for flag in --gpus=0.5 --gres=shard:25; do batch $flag --wrap 'echo $BERTH_GPU_MILLI'; done", &["500", "250"]);
    lab.assert_prints(
        r#"submit -A small_lab -p default -t 30 --wrap 'sleep 99'; until_shown %t R
           submit -A small_lab --wrap true; until_shown %r QueueLimit; show '%a %P %l'
           echo $(( ($(date -d "$(squeue --start -h -j $J -o %S)" +%s) - $(date +%s) + 300) / 600 ))
           scontrol update job $J TimeLimit=90; show %l; scontrol update job $J TimeLimit=UNLIMITED; show %l
           scontrol update job $J TimeLimit=3:00:00 2>&1 | grep -c maxTime
           scontrol update job $J Account=default; record State -X"#,
        &["small_lab small-lab 1:00:00", "3", "1:30:00", "1:00:00", "1", "COMPLETED"],
    );
    lab.assert_prints(
        "within prints '' squeue -h; submit --exclusive -w n1 --wrap 'sleep 99'; until_shown %t R; show %C; sinfo -h -p default -o '%t %N'",
        &["4", "alloc n1", "idle n2"],
    );
    for flag in [
        "--licenses=a",
        "--switches=1",
        "--container=a",
        "--uid=1",
        "--nice",
        "--hint=nomultithread",
        "--nodes=1-2",
        "--clusters=other",
    ] {
        let output = lab.run(&format!("script '#SBATCH {flag}'; sbatch job.sh"));
        assert!(output.code != Some(0) && output.stdout.is_empty(), "{output:#?}");
        assert_mentions(&output.stderr, &["job.sh: line 2", flag.split('=').next().unwrap()]);
    }
    lab.run("sbatch -N3 --wrap true").refused(&["3 nodes", "only 2"]);
    lab.run("sbatch --qos=missing --wrap true").refused(&["PriorityClass"]);
}

#[test]
fn a_job_that_loses_a_node_its_memory_or_its_srun_says_so_and_frees_its_nodes() {
    if !crate::support::tools::is_root("limit a job's memory") {
        return;
    }
    let lab = Lab::start();
    lab.assert_prints(
        r#"script 'trap "" TERM' 'srun sh -c "test \$SLURM_PROCID = 1 && kill -9 \$PPID; exec sleep 99"'
           batch -N2 job.sh; grep -c 'lost its node' out; record State -X"#,
        &["1", "FAILED"],
    );
    lab.assert_prints(
        "batch --mem=300M --wrap 'srun tail /dev/zero; echo went on'; grep -c '^srun.*oom-kill' out; record State,ExitCode",
        &["went on", "1", "COMPLETED|0:0", "COMPLETED|0:0", "OUT_OF_MEMORY|0:125"],
    );
    lab.assert_prints(
        "srun -N2 sh -c 'touch up; exec sleep 999' & within test -e up; kill -9 $!; within prints '' squeue -h && echo freed",
        &["freed"],
    );
    let array = lab.run("sbatch --parsable -H -a 1-3 --wrap true").ok().stdout;
    lab.cluster.run(&format!("cancel -n team {}", array.trim())).ok();
    lab.assert_prints("squeue -h", &[]);
}

#[test]
fn a_job_waits_for_its_reservation_and_runs_in_it() {
    let lab = Lab::start();
    lab.cluster.run("reserve now --queue default --gpus 1 --duration 1h").ok();
    lab.cluster.run("reserve later --queue default --gpus 1 --start 2h --duration 1h").ok();
    lab.assert_prints(
        "batch --reservation=now -G 1 --wrap 'echo ran'; record State,Reservation -X",
        &["ran", "COMPLETED|now"],
    );
    lab.run("sbatch --reservation=typo --wrap true").refused(&["reservation is invalid"]);
    lab.run("sbatch --reservation=later -G 1 --wrap true").ok();
    eventually("it says why it waits", || {
        (lab.run("squeue -h -o '%v %r'").stdout == "later Reservation\n").then_some(())
    });
}
