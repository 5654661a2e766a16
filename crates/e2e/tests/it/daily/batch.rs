//! Arrays, dependencies, retries, time limits and holds.

use rustix::process::Signal;

use super::{report, until_state};
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::terminal::{CTRL_C, Terminal};
use crate::support::{CommandOutput, assert_mentions, eventually, run, wrapped};

struct Lab {
    _agent: Agent,
    cluster: Cluster,
    shared: SharedDir,
}

impl Lab {
    fn start() -> Self {
        let cluster = Cluster::start();
        Self {
            _agent: Agent::joined(&cluster, "n1", "--fake-gpus 4xA100"),
            cluster,
            shared: SharedDir::new(),
        }
    }

    fn run(&self, flags: &str, script: &str) -> CommandOutput {
        run(self.cluster.script(flags, script).current_dir(self.shared.path("")), "")
    }
}

/// Notes in the file `crowded` if more than `most` pods run this at once.
fn at_most(most: usize) -> String {
    format!(
        "touch in.$POD_NAME; sleep 0.2; [ $(ls | grep -c '^in[.]') -le {most} ] || touch crowded; rm in.$POD_NAME"
    )
}

#[test]
fn an_array_keeps_to_its_throttle_and_one_bad_index_stops_no_other() {
    let lab @ Lab { cluster, shared, .. } = &Lab::start();
    let script =
        format!("{}; echo $JOB_COMPLETION_INDEX; [ $JOB_COMPLETION_INDEX != 7 ]", at_most(3));
    let output = lab.run("--name sweep --array 1-9,20%3 --prefix --output out/%j_%a.txt", &script);
    let mut lines = Vec::from_iter(output.stdout.lines());
    lines.sort_by_key(|line| (line.len(), *line));
    assert_eq!(
        lines,
        Vec::from_iter((1..10).chain([20]).map(|index| format!("[{index}] {index}")))
    );
    output.refused(&["sweep-7"]);
    assert!(!shared.path("crowded").exists());
    assert_eq!(shared.read("out/sweep_20.txt"), "20\n");
    let sweep = report(cluster, "sweep");
    assert_eq!(
        (&sweep["failedIndexes"], &sweep["podCounts"]["succeeded"]),
        (&"7".into(), &9.into())
    );
    assert_mentions(&cluster.run("describe job sweep").ok().stdout, &["Failed-indexes:   7"]);
    lab.run("--array 0-2", "true").ok();
    lab.run("--array 5-1", "true").refused(&["array"]);
    lab.run("--array 0-99999999", "true").refused(&["array"]);

    lab.run("-d --name waiting --array 0-2", &until_file("go")).ok();
    until_state(cluster, "waiting-1", "Running");
    cluster.run("cancel waiting-1").ok();
    until_state(cluster, "waiting-1", "Cancelled");
    shared.write("go", "");
    assert_eq!(until_state(cluster, "waiting", "Failed")["podCounts"]["succeeded"], 2);

    let mut terminal =
        Terminal::start(&cluster.script("--name stopped --array 0-9%2", "echo begun; sleep 600"));
    terminal.until_it_shows("] begun");
    terminal.press(CTRL_C);
    assert_eq!(terminal.exit_code(), Some(130));
    until_state(cluster, "stopped", "Cancelled");
}

#[test]
fn a_job_waits_for_its_dependencies_and_fails_when_one_can_no_longer_be_met() {
    let lab @ Lab { cluster, shared, .. } = &Lab::start();
    lab.run("-d --name first --hold --gpus 4", "echo first >>order; exit 3").ok();
    lab.run("-d --name second --after first --gpus 4", "echo second >>order").ok();
    lab.run("-d --name third --after second --array 0-1", "echo third >>order").ok();
    lab.run("-d --name cleanup --after-any first,third --nodes 2", "echo cleanup >>order").ok();
    lab.run("--after nothing", "true").refused(&["nothing"]);
    lab.run("--gpus 4", "true").ok();
    assert_eq!(report(cluster, "first")["state"], "Held");
    assert_mentions(&cluster.run("explain pod second").ok().stdout, &["first"]);
    assert_mentions(&cluster.run("explain third").ok().stdout, &["needs second to succeed"]);

    assert_eq!(cluster.run("release first").ok().stdout, "job/first released\n");
    cluster.run("wait cleanup").ok();
    assert_eq!(shared.read("order"), "first\ncleanup\ncleanup\n");
    for name in ["second", "third"] {
        assert_eq!(report(cluster, name)["reason"], "DependencyFailed");
    }
    lab.run("--after first", "true").refused(&["first"]);

    let after = |name, other| shared.pod(name, "", "true").annotate("berth.dev/after", other);
    cluster.try_apply(&[after("hen", "egg"), after("egg", "hen")]).refused(&["berth.dev/after"]);
    lab.run("-d --name deleted --hold", "true").ok();
    lab.run("-d --name orphan --after deleted", "true").ok();
    cluster.run("delete pod deleted").ok();
    assert_eq!(until_state(cluster, "orphan", "Failed")["reason"], "DependencyFailed");

    cluster.run("cordon n1").ok();
    lab.run("-d --name later", "true").ok();
    assert_eq!(cluster.run("release later").ok().stdout, "job/later is not held\n");
    cluster.run("hold later").ok();
    assert_mentions(&cluster.run("hold later").ok().stdout, &["held already"]);
    cluster.run("uncordon n1").ok();
    lab.run("", "true").ok();
    assert_eq!(report(cluster, "later")["state"], "Held");
    cluster.run("release --all").ok();
    cluster.run("wait later").ok();
    cluster.assert_audit_is_clean();
}

#[test]
fn a_failed_job_is_retried_after_a_pause_and_keeps_each_runs_output() {
    let lab @ Lab { cluster, .. } = &Lab::start();
    lab.run(
        "-d --name third --retries 5 --output out",
        "echo run $POD_ATTEMPT; [ $POD_ATTEMPT = 2 ]",
    )
    .ok();
    eventually("it backs off", || (report(cluster, "third")["reason"] == "BackOff").then_some(()));
    let spent = lab.run("--retries 1", "echo try; exit 4");
    assert_eq!((spent.code, &*spent.stdout), (Some(4), "try\ntry\n"));
    let gang = lab.run(
        "--name gang --nodes 2 --retries 1",
        "[ $POD_ATTEMPT = 1 ] || { [ $RANK = 0 ] && sleep 600; }",
    );
    gang.ok();
    let array =
        lab.run("--name array --array 5 --retries 1", "echo $POD_NAME; [ $POD_ATTEMPT = 1 ]");
    assert_eq!(array.ok().stdout, "array-5\narray-5\n");
    assert_eq!(report(cluster, "array")["podCounts"]["failed"], 0);

    let mut terminal =
        Terminal::start(&cluster.script("--name stopped --retries 9", "echo begun; sleep 600"));
    terminal.until_it_shows("begun");
    terminal.press(CTRL_C);
    assert_eq!(terminal.exit_code(), Some(130));
    assert_eq!(until_state(cluster, "stopped", "Cancelled")["pods"][0]["runs"], 1);

    cluster.run("wait third").ok();
    let all = "run 0\nrun 1\nrun 2\n";
    assert_eq!(
        (&*cluster.run("logs third --all-runs").stdout, &*lab.shared.read("out")),
        (all, all)
    );
    assert_eq!(cluster.run("logs third").stdout, "run 2\n");
}

#[test]
fn a_job_is_warned_before_its_time_is_up_and_before_an_eviction() {
    let lab @ Lab { cluster, shared, .. } = &Lab::start();
    let traps = "trap 'echo warned' USR1; trap 'echo stopped; exit 0' TERM";
    let looping = format!("{traps}; echo started; while :; do sleep 0.1; done");
    let limited = lab.run("--name limited --time 4s --signal USR1@2", &looping);
    assert_eq!(limited.stdout, "started\nwarned\nstopped\n");
    assert_ne!(limited.code, Some(0));
    let limited = report(cluster, "limited");
    assert_eq!((&limited["reason"], &limited["exitCode"]), (&"DeadlineExceeded".into(), &0.into()));
    lab.run("--time 30s --signal USR1@60", "true").refused(&["signal", "@SECONDS"]);
    let requeued =
        lab.run("--time 3s --requeue", "echo $POD_ATTEMPT; [ $POD_ATTEMPT = 1 ] || sleep 600");
    assert_eq!(requeued.ok().stdout, "0\n1\n");

    lab.run("-d --name evicted --signal USR1@2 --output evicted", &looping).ok();
    lab.run("-d --name once --no-requeue --output once", &looping).ok();
    shared.lines("once", 1);
    shared.lines("evicted", 1);
    eventually("its start is known", || {
        cluster.run("get pod once -o json").stdout.find("startedAt")
    });
    run(cluster.command("drain n1 --reason").arg("new fans & a=b"), "").ok();
    assert_mentions(&cluster.run("get nodes -o wide").ok().stdout, &["new fans & a=b"]);
    let signals = shared.read("evicted");
    assert_eq!(
        Vec::from_iter(signals.lines().filter(|line| *line != "Terminated")),
        ["started", "warned", "stopped"]
    );
    assert_eq!(report(cluster, "evicted")["state"], "Pending");
    assert_eq!(until_state(cluster, "once", "Failed")["reason"], "Evicted");
}

#[test]
fn relative_paths_start_where_the_job_is_submitted_and_a_closed_pipe_loses_no_record() {
    let lab @ Lab { cluster, shared, .. } = &Lab::start();
    lab.run("--name small --output sub/first", "echo made").ok();
    lab.run("--workdir sub --output second", "cat first").ok();
    assert_eq!(shared.read("sub/second"), "made\n");
    let peak = report(cluster, "small")["used"]["peakMemoryMib"].as_u64();
    assert!(peak < Some(10), "a shell needs no {peak:?} MiB");

    let talking = cluster.script("--name talking", "while echo line; do sleep 0.1; done");
    let piped = run(&mut wrapped(&["sh", "-c", r#""$@" | head -n 1"#, "sh"], &talking), "");
    assert_eq!(piped.ok().stdout, "line\n");
    until_state(cluster, "talking", "Cancelled");
    assert_mentions(&cluster.run("logs talking").ok().stdout, &["line"]);
}

#[test]
fn a_queue_gives_a_time_limit_cpu_and_memory_to_jobs_that_name_none() {
    let lab @ Lab { cluster, .. } = &Lab::start();
    cluster.apply(&[queue("short", "")
        .spec("defaultTime: 1h, maxTime: 2h, defaultPerGpu: {cpu: 2, memory: 256Mi}")]);
    let requested = |name: &str, flags: &str| {
        lab.run(&format!("--name {name} --queue short {flags}"), "true").ok();
        let requested = report(cluster, name)["requested"].take();
        ["timeLimitSeconds", "cpu", "memoryMib"].map(|field| requested[field].as_f64())
    };
    assert_eq!(requested("plain", "--gpus 2"), [Some(3600.0), Some(4.0), Some(512.0)]);
    assert_eq!(
        requested("share", "--gpus 0.5 --array 0-1"),
        [Some(3600.0), Some(1.0), Some(128.0)]
    );
    assert_eq!(
        requested("given", "--gpus 1 --cpu 1 --time 90m"),
        [Some(5400.0), Some(1.0), Some(256.0)]
    );
    lab.run("--queue short --time 3h", "true").refused(&["short", "2h"]);
}

#[test]
fn a_pipeline_and_a_sweep_finish_rightly_though_every_service_is_killed() {
    let lab @ Lab { cluster, shared, .. } = &Lab::start();
    let victims = cluster.processes();
    let count = 3 * victims.len();
    lab.run("-d --name prepare --gpus 1", &format!("{}; echo prepare >>order", until_file("go")))
        .ok();
    // Each index waits for its turn, so that the sweep spans every kill. Index 4 fails once.
    let trial = format!(
        "{}; {}; [ $JOB_COMPLETION_INDEX != 4 ] || ! mkdir failed || exit 1; echo $JOB_COMPLETION_INDEX >>trials",
        at_most(3),
        until_file("turn.$((JOB_COMPLETION_INDEX / 3))")
    );
    lab.run(
        &format!("-d --name sweep --after prepare --array 0-{}%3 --retries 1 --gpus 1", count - 1),
        &trial,
    )
    .ok();
    lab.run(
        "-d --name collect --after sweep --nodes 2 --gpus 2",
        "echo collect $(wc -l <trials) >>order",
    )
    .ok();
    lab.run("-d --name notify --after-any collect", "echo notify >>order").ok();

    let kill_all = || {
        for name in &victims {
            cluster.signal(name, Signal::KILL);
        }
    };
    shared.write("go", "");
    kill_all();
    for (turn, name) in victims.iter().enumerate() {
        shared.write(&format!("turn.{turn}"), "");
        shared.lines("trials", 3 * turn + 1);
        cluster.signal(name, Signal::KILL);
    }
    shared.lines("order", 2);
    kill_all();
    assert_eq!(
        shared.lines("order", 4),
        ["prepare", &format!("collect {count}"), &format!("collect {count}"), "notify"]
    );
    let mut trials: Vec<usize> =
        shared.lines("trials", count).iter().map(|line| line.parse().unwrap()).collect();
    trials.sort_unstable();
    assert_eq!(trials, Vec::from_iter(0..count));
    assert!(!shared.path("crowded").exists());
    eventually("all four have succeeded", || {
        (cluster.run("wait prepare sweep collect notify").code == Some(0)).then_some(())
    });
    cluster.assert_audit_is_clean();
}
