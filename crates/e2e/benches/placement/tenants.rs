//! How long one tenant's small pod takes to be placed while another tenant does its worst.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::eventually;
use crate::support::objects::*;
use crate::{Measurement, median};

const NODES: usize = 1000;
const SAMPLES: usize = 20;
const SAMPLE_EVERY: Duration = Duration::from_millis(500);
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// The noisy tenant's work. The flag is set once the samples have been taken.
type Load<'a> = &'a (dyn Fn(&AtomicBool) + Sync);

struct Bench {
    cluster: Cluster,
    /// The tokens of the two tenants, whose namespaces have the same names.
    quiet: String,
    noisy: String,
}

impl Bench {
    fn start() -> Self {
        let cluster = Cluster::start();
        cluster.apply(&pods("n", NODES, |name| node(name, "cpu: 64, gpu: 8").label("host", name)));
        cluster.apply(&[queue("quiet", "")]);
        let token = |name| cluster.token(&format!("{name} --role user -n {name}"));
        let quiet = token("quiet");
        let noisy = token("noisy");
        Self { cluster, quiet, noisy }
    }

    fn apply_as_noisy(&self, objects: &[Value]) {
        self.cluster.run_as(&self.noisy, "apply -n noisy -f -", objects).ok();
    }

    /// From sending the pod until the quiet tenant reads that it has a node.
    fn seconds_to_place(&self) -> f64 {
        std::thread::sleep(SAMPLE_EVERY);
        let name = format!("p{}", rand::random::<u32>());
        let began = Instant::now();
        let small = lines(&[pod(&format!("quiet/{name}"), "gpu: 1").in_queue("quiet")]);
        assert_eq!(self.cluster.request_as(&self.quiet, "POST /v1/apply", &small).status, 200);
        eventually("the pod is placed", || {
            let list = self.cluster.request_as(
                &self.quiet,
                &format!("GET /v1/pods?namespace=quiet&name={name}"),
                "",
            );
            list.json()["items"][0]["spec"]["nodeName"].as_str().map(drop)
        });
        began.elapsed().as_secs_f64()
    }

    fn under_load(&self, what: &'static str, undisturbed: f64, load: Load) -> Measurement {
        let is_over = AtomicBool::new(false);
        let samples = std::thread::scope(|scope| {
            scope.spawn(|| load(&is_over));
            let samples = Vec::from_iter((0..SAMPLES).map(|_| self.seconds_to_place()));
            is_over.store(true, Ordering::Relaxed);
            samples
        });
        let worst = samples.iter().copied().fold(0.0, f64::max);
        let measured = format!(
            "median {:.2} s against {undisturbed:.2} s, slowest {worst:.2} s",
            median(samples)
        );
        Measurement { what, measured, target: "under 1 s", is_met: worst < 1.0 }
    }
}

/// Calls `run` with a new cluster and the time that a placement takes there with no load.
fn on_new_cluster(run: impl FnOnce(&Bench, f64) -> Measurement) -> Measurement {
    let bench = Bench::start();
    let undisturbed = median((0..5).map(|_| bench.seconds_to_place()).collect());
    run(&bench, undisturbed)
}

fn under_output(bench: &Bench, undisturbed: f64) -> Measurement {
    let _agent = Agent::joined(&bench.cluster, "real", "");
    let shared = SharedDir::new();
    let loud = shared.pod("loud", "", "echo >started; yes 'step 100 loss 0.123'");
    bench.apply_as_noisy(&[loud.spec("nodeSelector: {kubernetes.io/hostname: real}")]);
    shared.lines("started", 1);
    bench.under_load("A small pod, while another tenant's prints without end", undisturbed, &|_| {})
}

fn under_affinity(bench: &Bench, undisturbed: f64) -> Measurement {
    let affinity = |kind: &str, app: &str| {
        format!(
            "affinity: {{{kind}: {{{REQUIRED}: [{{topologyKey: host, labelSelector: {{matchLabels: {{app: {app}}}}}}}]}}}}"
        )
    };
    bench.apply_as_noisy(&pods("lonely", 5000, |name| {
        pod(name, "").spec(&affinity("podAffinity", name))
    }));
    bench.cluster.until_decided();
    let member =
        |name: &str| pod(name, "").label("app", "g").spec(&affinity("podAntiAffinity", "g"));
    let too_large = gang("g", NODES + 10, "", member);
    bench.under_load(
        "The same, behind 5,000 pods and a gang that wait on affinity",
        undisturbed,
        &|_| bench.apply_as_noisy(&too_large),
    )
}

fn under_rules(bench: &Bench, undisturbed: f64) -> Measurement {
    bench.cluster.apply(&pods("noisy/r", 100, |name| {
        rule(name, &format!("scheduling: {{mergeStrategy: Merge, tolerations: [{{key: {name}, operator: Exists}}]}}"))
    }));
    let load = |is_over: &AtomicBool| {
        for round in (0..SAMPLES).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            bench.apply_as_noisy(&pods(&format!("p{round}"), 10_000, |name| pod(name, "cpu: 1")));
        }
    };
    bench.under_load(
        "The same, while 100 rules are applied to 10,000 pods at a time",
        undisturbed,
        &load,
    )
}

fn under_readers(bench: &Bench, undisturbed: f64) -> Measurement {
    bench.apply_as_noisy(&pods("p", 30_000, |name| pod(name, "cpu: 1")));
    bench.cluster.until_decided();
    let read_slowly = |is_over: &AtomicBool| {
        let server = bench.cluster.variable("BERTH_SERVER");
        let mut socket = TcpStream::connect(server.trim_start_matches("http://")).unwrap();
        socket.set_read_timeout(Some(SAMPLE_EVERY)).unwrap();
        write!(
            socket,
            "GET /v1/pods HTTP/1.1\r\nhost: berth\r\nauthorization: Bearer {}\r\n\r\n",
            bench.noisy
        )
        .unwrap();
        while !is_over.load(Ordering::Relaxed) {
            let _ = socket.read(&mut [0; 24_000]);
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    let load = |is_over: &AtomicBool| {
        std::thread::scope(|scope| {
            for _ in 0..5 {
                scope.spawn(|| read_slowly(is_over));
            }
        });
    };
    bench.under_load(
        "The same, while five lists of 30,000 pods are read slowly",
        undisturbed,
        &load,
    )
}

pub fn measure() -> Vec<Measurement> {
    [under_output, under_affinity, under_rules, under_readers]
        .into_iter()
        .map(on_new_cluster)
        .collect()
}
