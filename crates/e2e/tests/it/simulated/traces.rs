//! Traces of jobs with teams, replayed.

use std::io::Write;

use crate::support::objects::*;
use crate::support::{CommandOutput, Pods, assert_mentions, try_simulate};

/// Jobs with the columns of Microsoft's Philly trace.
const JOBS: &str = "timestamp,duration,num_gpus,gpu_time,cluster
2017-10-09 07:01:55,100.0,1,100.0,vision
2017-10-09 07:00:55,600.0,12,7200.0,speech
2017-10-09 07:02:05,30.5,8,244.0,vision
";

fn replay_on(cluster: &str, jobs: impl AsRef<[u8]>, flags: &[&str]) -> CommandOutput {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cluster).unwrap();
    try_simulate(jobs, &[&["-f", file.path().to_str().unwrap()], flags].concat())
}

fn replay(jobs: impl AsRef<[u8]>) -> CommandOutput {
    replay_on(&lines(&pods("n", 2, |name| node(name, "gpu: 8"))), jobs, &["--replay"])
}

#[test]
fn jobs_run_in_their_teams_queues_at_their_own_times_and_large_ones_as_gangs() {
    let pods = Pods(replay(JOBS).items());
    assert_eq!(pods.in_phase("Succeeded"), ["job-1", "job-2-0", "job-2-1", "job-3"]);
    assert_eq!([pods.devices("job-2-0").len(), pods.devices("job-2-1").len()], [8, 4]);
    assert_eq!(pods.get("job-2-1")["metadata"]["labels"]["berth.dev/queue-binding"], "job-2");
    assert_eq!(pods.annotation("job-1", "berth.dev/assigned-queue"), Some("vision"));
    assert_eq!(pods.placed_at("job-1"), Some("60"));
}

#[test]
fn queues_that_are_given_apply_and_a_list_of_machines_makes_nodes() {
    let paused = lines(&[node("n", "gpu: 16"), queue("speech", "").spec("mode: Paused")]);
    assert_eq!(
        Pods(replay_on(&paused, JOBS, &["--replay"]).items()).in_phase("Pending"),
        ["job-2"]
    );

    let machines = "machineId,number of GPUs,single GPU mem\nm1,8, 24GB\nm2,8, 24GB\n";
    let pods = Pods(replay_on(machines, JOBS, &["--replay"]).items());
    assert_eq!(pods.devices("job-1")[0]["memoryMiB"], 24 * 1024);
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzipped.write_all(JOBS.as_bytes()).unwrap();
    let variants = [
        JOBS.replace('\n', "\r\n"),
        JOBS.replace(',', ";"),
        JOBS.replace("600.0", "6.0000E+02"),
        format!("\u{feff}{JOBS}"),
        "Queue,GPUs,Duration,Submit time\nvision,1,100,60\nspeech,12,600,0\nvision,8,30.5,70\n"
            .to_owned(),
    ];
    let expected = replay(JOBS).items();
    for variant in variants.map(String::into_bytes).into_iter().chain([gzipped.finish().unwrap()]) {
        assert_eq!(replay(&variant).items(), expected, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_bad_trace_is_refused_by_line_and_column() {
    replay(JOBS.replace(",12,", ",many,")).refused(&["input:3:", "num_gpus", "many"]);
    replay(JOBS.replace("30.5", "-1")).refused(&["input:4:", "duration"]);
    replay(JOBS.replace("2017-10-09 07:01:55", "Monday")).refused(&["input:2:", "timestamp"]);
    replay(JOBS.replace("2017-10-09 07:01:55", "43017.293")).refused(&["input:2:", "submit_time"]);
    replay(JOBS.replace("speech", "Speech Lab")).refused(&["input:3:", "cluster"]);
    replay(JOBS.replace(",12,", ",4000000000,")).refused(&["input:3:", "gang"]);
    replay(JOBS.replace("cluster", "owner")).refused(&["queue or team or cluster"]);
    try_simulate(JOBS, &[]).refused(&["--replay"]);
}

#[test]
fn an_empty_file_beside_another_is_warned_of() {
    assert_mentions(&replay("").ok().stderr, &["has no objects"]);
}
