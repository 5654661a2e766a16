//! `berth get -w` and `berth wait`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

struct Watching {
    process: Spawned,
    lines: mpsc::Receiver<String>,
}

impl Watching {
    fn start(cluster: &Cluster, token: &str, arguments: &str) -> Self {
        let mut process = Spawned(
            cluster
                .command(arguments)
                .env("BERTH_TOKEN", token)
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let stdout = process.0.stdout.take().unwrap();
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(stdout).lines() {
                if sender.send(line.unwrap()).is_err() {
                    break;
                }
            }
        });
        Self { process, lines }
    }

    /// Asserts how the next line starts, with runs of spaces taken as one.
    #[track_caller]
    fn expect(&self, start: &str) {
        let line = self.lines.recv_timeout(Duration::from_secs(90)).unwrap();
        assert!(
            line.split_whitespace().collect::<Vec<_>>().join(" ").starts_with(start),
            "{line:?} does not start with {start:?}"
        );
    }
}

#[test]
fn a_watch_shows_each_change_once_even_across_a_restart_and_ends_with_its_token() {
    let cluster = Cluster::start();
    cluster.apply(&[pod("p", "gpu: 1"), pod("other/unseen", "")]);
    cluster.settled();
    let token = cluster.token("watcher --role viewer");
    let mut pods = Watching::start(&cluster, &token, "get pods -w");
    let nodes = Watching::start(&cluster, &token, "get nodes -w");
    pods.expect("EVENT NAME STATUS");
    pods.expect("ADDED p Pending default <none> <none> NoNodes");
    nodes.expect("EVENT NAME STATUS");

    cluster.apply(&[node("n", "gpu: 1").spec("taints: [{key: k, effect: NoSchedule}]")]);
    pods.expect("MODIFIED p Pending default <none> <none> UntoleratedTaint");
    nodes.expect("ADDED n Ready");
    cluster.apply(&[node("n", "gpu: 1")]);
    pods.expect("MODIFIED p Running default n gpu-0");

    cluster.signal("gateway", Signal::KILL);
    cluster.run("delete pod p").ok();
    pods.expect("DELETED p Running");
    cluster.run("token revoke watcher").ok();
    assert_eq!(eventually("the watch ends", || pods.process.0.try_wait().unwrap()).code(), Some(1));
    assert_eq!(pods.lines.iter().count(), 0);
}

#[test]
fn wait_returns_when_the_state_is_reached_and_says_why_if_it_is_not() {
    let cluster = Cluster::start();
    cluster.apply(&[pod("p", "gpu: 1"), job("j", "completions: 2", pod("t", "").lasting("10ms"))]);
    cluster.settled();
    cluster.run("wait pod p --timeout 0s").refused(&["timed out", "pod/p is Pending: ", "node"]);
    cluster.run("wait pod nobody").refused(&["not found"]);
    assert_eq!(cluster.run("wait queue default").code, Some(2));

    let admin = cluster.admin();
    let waits = ["wait pod/p --for running", "wait job j --for=condition=complete"]
        .map(|command| Watching::start(&cluster, &admin, command));
    cluster.apply(&[node("n", "gpu: 1")]);
    waits[0].expect("running");
    waits[1].expect("succeeded");
    cluster
        .run("wait pod j-0 --for failed")
        .refused(&["is Succeeded; it has ended, so --for failed cannot be met"]);
    assert_mentions(&cluster.run("wait pods --all -A").ok().stdout, &["scheduled"]);

    let gone = Watching::start(&cluster, &admin, "wait pod p --for delete");
    cluster.run("delete pod p").ok();
    gone.expect("deleted");
}
