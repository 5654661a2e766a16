//! Plain processes, and the commands around them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::{Cluster, Spawned, is_alive, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, eventually, run, tools};

#[test]
fn up_makes_this_machine_a_node_whose_pods_outlive_it() {
    let home = tempfile::tempdir().unwrap();
    let shared = SharedDir::new();
    let command = |arguments: &str| {
        run(
            berth()
                .args(arguments.split(','))
                .env("BERTH_DIR", home.path())
                .current_dir(shared.path("")),
            "",
        )
    };
    struct Down<F: Fn()>(F);
    impl<F: Fn()> Drop for Down<F> {
        fn drop(&mut self) {
            self.0();
        }
    }
    let _down = Down(|| {
        shared.write("done", "");
        command("down");
    });
    command("up,--detach,--listen,127.0.0.1:0,--fake-gpus,2xL4:1000").ok();
    assert_mentions(&command("get,nodes").ok().stdout, &["Ready", "L4 (fake)", "0/2"]);
    shared.write("here.txt", "found");
    assert_eq!(command("run,--gpus,0.5,--,cat,here.txt").ok().stdout, "found");

    command(&format!(
        "run,--detach,--name,long,--,sh,-c,echo $$ >>pid; {}; echo bye",
        until_file("done")
    ))
    .ok();
    let pid = shared.lines("pid", 1)[0].parse().unwrap();
    assert_mentions(&command("down").ok().stderr, &["still runs 1 pod"]);
    assert!(is_alive(pid));
    command("up,--detach,--fake-gpus,2xL4:1000").ok();
    shared.write("done", "");
    assert_eq!(command("logs,-f,long").ok().stdout, "bye\n");
    assert_eq!(shared.lines("pid", 1).len(), 1);
}

#[test]
fn run_gives_a_commands_output_code_cards_and_nothing_secret() {
    let cluster = Cluster::start();
    let agent = Agent::joined(&cluster, "n1", "--fake-gpus 2xA100");
    cluster.apply(&[node("no-agent", "cpu: 1000, gpu: 1")]);

    let output = cluster
        .run_script("--name talk", "echo out; echo err >&2; printf '%s' '$$ $(HOME)'; exit 7");
    assert_eq!(
        (output.code, &*output.stdout, &*output.stderr),
        (Some(7), "out\n$$ $(HOME)", "err\n")
    );
    let status = &cluster.pods().get("talk")["status"].clone();
    assert_eq!(
        (&status["phase"], &status["containerStatuses"][0]["state"]["terminated"]["exitCode"]),
        (&json!("Failed"), &json!(7))
    );
    assert_eq!(cluster.run("logs talk").ok().stdout, output.stdout);
    cluster.run("logs talk -c other").refused(&["no container \"other\""]);
    cluster.run("logs nobody").refused(&["not found"]);
    cluster
        .run_script("--name talk", "echo out; echo err >&2; printf '%s' '$$ $(HOME)'; exit 7")
        .refused(&["already exists"]);

    let bytes = cluster
        .script("", "head -c 300000 /dev/zero | tr '\\0' '\\377'; seq 500000")
        .output()
        .unwrap()
        .stdout;
    assert!(
        bytes
            == [
                vec![255; 300_000],
                (1..=500_000).map(|n| format!("{n}\n")).collect::<String>().into()
            ]
            .concat()
    );

    let seen = cluster.run_script(
        "--name half --gpus 0.5 -e CUDA_VISIBLE_DEVICES=all -e A=b",
        &format!("env; id -u; cat /proc/{}/environ", agent.pid()),
    );
    let card = cluster.pods().devices("half")[0]["id"].as_str().unwrap().to_owned();
    // Only root can hide the other cards from a pod, so that the pod's cards are numbered from 0.
    let for_cuda = if rustix::process::geteuid().is_root() { "0" } else { &card };
    let visible =
        [format!("CUDA_VISIBLE_DEVICES={for_cuda}\n"), format!("NVIDIA_VISIBLE_DEVICES={card}\n")];
    assert_mentions(
        &seen.stdout,
        &[
            &visible[0],
            &visible[1],
            "BERTH_GPU_MILLI=500\n",
            "BERTH_GPU_MEMORY_MIB=40960\n",
            "A=b\n",
        ],
    );
    assert!(
        !seen.stdout.contains("TOKEN")
            && !seen.stdout.contains("_URL")
            && !seen.stdout.ends_with("\n0\n"),
        "{seen:?}"
    );
    assert_mentions(&seen.stderr, &["Permission denied"]);
    assert_eq!(cluster.run_script("", "echo \"[$CUDA_VISIBLE_DEVICES]\"").ok().stdout, "[]\n");

    assert_eq!(cluster.run("run -- no-such-program").code, Some(127));
    assert_eq!(cluster.run_script("", "kill -9 $$").code, Some(137));
    for wrong in ["--gpus 1.5", "--gpus 0.0001", "--resource x", "--nodes 0"] {
        assert_eq!(cluster.run_script(wrong, "true").code, Some(2), "{wrong}");
    }
    cluster.run_script("--memory lots", "true").refused(&["memory", "lots"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn run_says_why_it_waits_and_passes_on_signals() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    let start = |name: &str, script: &str| {
        let mut command = cluster.script(&format!("--gpus 1 --name {name}"), script);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let out = BufReader::new(child.stdout.take().unwrap()).lines();
        let err = BufReader::new(child.stderr.take().unwrap()).lines();
        (Spawned(child), out.map(Result::unwrap), err.map(Result::unwrap))
    };
    let signal = |process: &mut Spawned, signal| {
        send(process.0.id(), signal);
        process.0.wait().unwrap().code()
    };
    let (mut first, mut printed, _err) =
        start("first", "trap 'echo caught; exit 5' INT; echo ready; while :; do sleep 0.05; done");
    assert_eq!(printed.next().unwrap(), "ready");
    let (mut unwanted, _out, mut why) = start("unwanted", "true");
    assert_mentions(&why.next().unwrap(), &["waits", "insufficient nvidia.com/gpu"]);
    assert_eq!(signal(&mut unwanted, Signal::INT), Some(130));

    let (mut second, mut pids, _err) = start("second", "setsid sleep 600 & echo $!; wait");
    assert_eq!(signal(&mut first, Signal::INT), Some(5));
    assert_eq!(printed.next().unwrap(), "caught");
    let escaped = pids.next().unwrap().parse().unwrap();
    assert_eq!(signal(&mut second, Signal::TERM), Some(143));
    cluster.run_script("--gpus 1 --name last", "true").ok();
    assert!(!is_alive(escaped));
    assert_eq!(cluster.pods().0.len(), 2);
}

#[test]
fn run_gives_up_at_the_third_signal_if_the_gateway_is_silent() {
    let cluster = Cluster::start();
    let mut command = cluster.script("--gpus 1", "true");
    let mut process = Spawned(command.stderr(Stdio::piped()).spawn().unwrap());
    let mut printed = BufReader::new(process.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_mentions(&printed.next().unwrap(), &["waits"]);
    let gateway = cluster.signal("gateway", Signal::STOP);
    let ended = eventually("the command has ended", || {
        send(process.0.id(), Signal::INT);
        process.0.try_wait().unwrap()
    });
    send(gateway, Signal::CONT);
    assert_eq!(ended.code(), Some(130));
    assert_mentions(&printed.last().unwrap(), &["may still run"]);
}

#[test]
fn a_gang_gets_its_ranks_and_ends_with_its_first_failure() {
    let cluster = Cluster::start();
    let _agents = [1, 2].map(|n| {
        Agent::joined(
            &cluster,
            &format!("n{n}"),
            &format!("--fake-gpus 1xT4 --node-address 192.0.2.{n}"),
        )
    });
    let output = cluster
        .run_script(
            "--name g --nodes 2 --gpus 1",
            "echo $RANK $PET_NODE_RANK $WORLD_SIZE $PET_NNODES $MASTER_ADDR $MASTER_PORT",
        )
        .ok();
    let mut lines: Vec<&str> = output.stdout.lines().collect();
    lines.sort_unstable();
    let first = format!(
        "192.0.2.{} {}",
        &cluster.pods().node("g-0").unwrap()[1..],
        lines[0].rsplit(' ').next().unwrap()
    );
    assert_eq!(lines, [format!("0 0 2 2 {first}"), format!("1 1 2 2 {first}")]);

    assert_eq!(
        cluster.run_script("--nodes 2 --gpus 1", "[ $RANK = 0 ] || exit 9; sleep 600").code,
        Some(9)
    );
    eventually("the other member has stopped", || {
        (cluster.status()["pods"]["running"] == 0).then_some(())
    });
    assert!(cluster.get("queuebindings").is_empty());
}

#[test]
fn containers_start_in_order_and_again_as_the_policy_says() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "");
    let helper = shared.container(
        "helper",
        "",
        "trap 'echo helper-ends >>order; exit 1' TERM; touch helping; while :; do sleep 0.05; done",
    );
    let inits = [
        shared.container("first", "", "sleep 0.2; echo first >>order"),
        helper.with(json!({"restartPolicy": "Always"})),
    ];
    let failing = shared.container("first", "", "exit 4");
    let expanding = shared.container("main", "", "").with(json!({
        "command": ["sh", "-c"], "args": ["echo '$(B) $(UNSET)' >expanded"],
        "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, {"name": "B", "value": "$(A)!"}],
    }));
    cluster.apply(&[
        shared
            .pod("ordered", "", &format!("{}; echo main >>order", until_file("helping")))
            .inits(&inits)
            .grace(60),
        shared.pod("stillborn", "", "touch never").inits(&[failing]),
        shared
            .pod("retried", "", "echo >>tries; [ $(wc -l <tries) = 2 ]")
            .spec("restartPolicy: OnFailure"),
        shared.pod("always", "", "echo >>again").spec("restartPolicy: Always"),
        shared.pod("late", "", "sleep 600").spec("activeDeadlineSeconds: 1"),
        shared.pod("outlasting", "", &until_file("done")).lasting("1ms"),
        shared.pod("named", "", "").containers(&[expanding]),
        job(
            "sweep",
            "parallelism: 2, completions: 3",
            shared.pod("t", "", "echo $JOB_COMPLETION_INDEX >>indexes"),
        ),
    ]);
    cluster.until_phase("ordered", "Succeeded");
    assert_eq!(shared.lines("order", 3), ["first", "main", "helper-ends"]);
    assert_eq!(
        cluster.until_phase("stillborn", "Failed")["status"]["initContainerStatuses"][0]["state"]["terminated"]
            ["exitCode"],
        4
    );
    assert!(!shared.path("never").exists());
    assert_eq!(
        cluster.until_phase("retried", "Succeeded")["status"]["containerStatuses"][0]["restartCount"],
        1
    );
    assert_eq!(cluster.until_phase("late", "Failed")["status"]["reason"], "DeadlineExceeded");
    assert_eq!(shared.lines("expanded", 1), ["named! $(UNSET)"]);
    cluster.run("wait job sweep --timeout 60s").ok();
    assert_eq!(shared.lines("indexes", 3).len(), 3);
    shared.lines("again", 2);
    assert_eq!(cluster.pods().running(), ["always", "outlasting"]);
}

#[test]
fn a_card_passes_on_only_once_its_pod_has_really_stopped() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    let slow = |name: &str| {
        let ending = format!(
            "echo {name}-told >>story; {}; echo {name}-ends >>story; exit",
            until_file(name)
        );
        shared
            .pod(
                name,
                "gpu: 1",
                &format!(
                    "trap '{ending}' TERM; echo {name}-starts >>story; while :; do sleep 0.05; done"
                ),
            )
            .grace(600)
    };
    cluster.apply(&[slow("low")]);
    shared.lines("story", 1);
    cluster.apply(&[slow("high").priority(10)]);
    shared.lines("story", 2);
    assert_eq!(cluster.pods().running(), ["low"]);
    shared.write("low", "");
    shared.lines("story", 4);

    cluster.run("delete pod high").ok();
    shared.lines("story", 5);
    assert_eq!(
        (cluster.pods().0.len(), &cluster.status()["pods"]),
        (1, &json!({"pending": 1, "running": 1, "finished": 0}))
    );
    cluster.assert_audit_is_clean();
    shared.write("high", "");
    assert_eq!(
        shared.lines("story", 7),
        [
            "low-starts",
            "low-told",
            "low-ends",
            "high-starts",
            "high-told",
            "high-ends",
            "low-starts"
        ]
    );

    cluster.apply(&[shared
        .pod("deaf", "", "trap '' TERM; echo $$ >pid; while :; do sleep 0.05; done")
        .non_preemptible()]);
    let deaf = shared.lines("pid", 1)[0].parse().unwrap();
    eventually("top shows the pod", || {
        cluster.run("top pods").ok().stdout.contains("deaf").then_some(())
    });
    cluster.run("drain n1").refused(&["1 pod that may not be evicted", "--force"]);
    assert_eq!(cluster.run("drain n1 --force").ok().stdout, "node/n1 drained\n");
    assert!(!is_alive(deaf));
    cluster.settled().assert_waits("deaf", &["cordoned"]);
    cluster.run("uncordon n1").ok();
    cluster.until_running(&["deaf", "low"]);
    cluster.run("cordon nowhere").refused(&["not found"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_process_is_held_to_its_limits() {
    if !tools::is_root("make cgroups") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let greedy =
        cluster.run_script("--memory 20Mi", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    assert_eq!(greedy.code, Some(137));
    assert_mentions(&greedy.stderr, &["more memory than its limit"]);
    let quota = "own=$(grep -E '^0::/berth|:cpu[:,]' /proc/self/cgroup | cut -d: -f3); cd /sys/fs/cgroup; cat cpu$own/cpu.cfs_quota_us || cat .$own/cpu.max";
    assert!(cluster.run_script("--cpu 0.5", quota).ok().stdout.starts_with("50000"));
}

#[test]
fn a_node_joins_in_one_line_and_keeps_what_was_applied_to_it() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n1", "cpu: 1, gpu: 9").label("rack", "a")]);
    let line = cluster.run("join n1").ok().stdout;
    let (variables, command) = line.trim().split_once(" berth ").unwrap();
    assert_eq!(command, "serve agent --node-name n1");
    let mut agent = Agent::new(&cluster, "n1", "--fake-gpus 2xT4 --device-plugins false");
    agent.command().envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
    agent.start();
    assert!(!agent.plugins().exists());
    cluster.apply(&[node("n1", "gpu: 9").label("rack", "b")]);
    cluster.run_script("--gpus 2 --selector rack=b --node n1", "true").ok();
    cluster.until_offered("n1", "nvidia.com/gpu", (2, 2));

    let mut stranger = Agent::new(&cluster, "n2", "");
    stranger.command().envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
    run(stranger.command(), "").refused(&["is not that of node \"n2\""]);
    run(agent.command(), "").refused(&["another agent keeps its state"]);
    run(Agent::new(&cluster, "n3", "--fake-gpus many").command(), "")
        .refused(&["fake_gpus", "8xA100"]);

    let _newer = Agent::joined(&cluster, "n1", "");
    assert_eq!(eventually("the older one stops", || agent.exit_code()), 1);
    assert_mentions(&agent.log(), &["taken over"]);
    cluster.assert_audit_is_clean();
}
