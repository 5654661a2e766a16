//! What `berth simulate` decides. A change here is a change of scheduling decisions or of wording.

use serde_json::Value;

use super::assert_pinned;
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, run, try_simulate};

/// A linear congruential generator, so that no upgrade of a library can change the scenario.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// One pod, gang or Job. A new one arrives about every two minutes.
fn workload(number: usize, random: &mut Random) -> Vec<Value> {
    let name = format!("w{number}");
    let queue = random.pick(&["vision", "speech", "guests"]);
    let arrival = format!("{}m", number * 2 + random.below(2));
    let duration = random.pick(&["5m", "15m", "40m", "90m"]);
    let priority = random.pick(&[0, 0, 0, 5]);
    let template =
        |name: &str, limits: &str| pod(name, limits).lasting(duration).priority(priority).grace(30);
    let submitted = |object: Value| object.at(&arrival).in_queue(queue);
    let single = |limits: &str| submitted(template(&name, limits));
    let object = match random.below(12) {
        0 | 1 => {
            let spec = format!("queue: {queue}, topology: {{preferred: [rack]}}");
            return gang(&name, 3, &spec, |member| submitted(template(member, "gpu: 2")));
        }
        2 => {
            let spec = "parallelism: 2, completions: 4, activeDeadlineSeconds: 3600";
            submitted(job(&name, spec, template("t", "gpu: 1")))
        }
        3 => single("gpu: 1").on(&format!("n-{}", number % 6)),
        4 => single("gpu: 4").never_preempting(),
        5 | 6 => single("gpu: 2").annotate("berth.dev/checkpoint-every", "10m"),
        7 | 8 => single(&format!("milli: {}, cpu: 2", random.pick(&[250, 500]))),
        9 => single("gpu: 1").annotate("berth.dev/runs-for", "3m"),
        10 => single("gpu: 1").non_preemptible(),
        _ => single("gpu: 1"),
    };
    vec![object]
}

/// More work than 24 GPUs can run at once, so that it preempts, reserves and backfills.
fn crowded_cluster() -> String {
    let mut objects = Vec::new();
    for number in 0..6 {
        let rack = format!("r{}", number / 2);
        objects.push(node(&format!("n-{number}"), "gpu: 4, cpu: 32").label("rack", &rack));
    }
    objects.extend([
        guaranteed_queue("lab", "gpu: 16", "limit: {nvidia.com/gpu: 20}"),
        guaranteed_queue("vision", "gpu: 8", "parent: lab, weight: 2, reserveAfter: 2m"),
        guaranteed_queue("speech", "gpu: 8", "parent: lab, budget: {gpuHours: 6, period: 7d}"),
        guaranteed_queue("guests", "gpu: 2", "minRunTime: 5m"),
    ]);
    let mut random = Random(1);
    for number in 0..80 {
        objects.extend(workload(number, &mut random));
    }
    lines(&objects)
}

fn pod_line(pod: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let annotations = &pod["metadata"]["annotations"];
    let mut words = vec![
        format!("{}/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"])),
        text(&pod["status"]["phase"]),
        text(&pod["spec"]["nodeName"]),
    ];
    let devices = annotations["berth.dev/devices"].as_str().unwrap_or("[]");
    for device in serde_json::from_str::<Vec<Value>>(devices).unwrap() {
        words.push(format!("{}:{}:{}", text(&device["id"]), device["milli"], device["memoryMiB"]));
    }
    for key in ["assigned-queue", "placed-at", "preemptions", "applied-rules"] {
        if let Some(value) = annotations[format!("berth.dev/{key}")].as_str() {
            words.push(format!("{key}={value}"));
        }
    }
    let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    for status in conditions.chain([&pod["status"]]) {
        if let Some(reason) = status["reason"].as_str() {
            words.push(format!("({reason}: {})", text(&status["message"])));
        }
    }
    words.join(" ")
}

/// The report, and then a line for each pod.
fn simulated(input: &str, flags: &[&str]) -> String {
    let report = run(berth().args(["simulate", "-f", "-"]).args(flags), input).ok().stdout;
    let pods = Vec::from_iter(try_simulate(input, flags).items().iter().map(pod_line));
    format!("{report}\n{}", pods.join("\n"))
}

#[test]
fn the_lab_example() {
    let input = include_str!("../../../../../examples/lab.yaml");
    assert_pinned("simulation_lab", &simulated(input, &[]));
}

#[test]
fn the_sharing_example() {
    let input = include_str!("../../../../../examples/sharing.yaml");
    assert_pinned("simulation_sharing", &simulated(input, &[]));
}

#[test]
fn a_crowded_cluster_midway() {
    let outcome = simulated(&crowded_cluster(), &["--until", "100m"]);
    assert_mentions(&outcome, &["RoomHeld", "preemptions=", "GangDoesNotFit", "QueueLimit"]);
    assert_pinned("simulation_crowded_midway", &outcome);
}

#[test]
fn a_crowded_cluster_to_its_end() {
    let outcome = simulated(&crowded_cluster(), &[]);
    // Only a Job's deadline can fail a pod here.
    assert_mentions(&outcome, &[" Failed "]);
    assert_pinned("simulation_crowded_end", &outcome);
}
