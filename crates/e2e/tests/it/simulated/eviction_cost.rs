//! The work that an eviction would lose decides which pod is evicted, and how soon.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, berth, run, simulate, simulate_until};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// Two equal queues on `gpus` cards, and then `work`.
fn two_queues(gpus: usize, work: &[Vec<Value>]) -> Vec<Value> {
    [vec![node("n", &format!("gpu: {gpus}")), queue("a", ""), queue("b", "")], work.concat()]
        .concat()
}

#[track_caller]
fn started(pods: &Pods, name: &str) -> u64 {
    pods.placed_at(name).unwrap().parse::<f64>().unwrap() as u64
}

fn report(objects: &[Value]) -> String {
    run(berth().args(["simulate", "-f", "-"]), lines(objects)).ok().stdout
}

#[test]
fn young_work_gives_way_at_once_and_older_work_after_a_wait_that_grows_with_its_age() {
    let wait_behind = |age: u64| {
        let pods = simulate(&two_queues(
            2,
            &[one_gpu_pods("a", 2, "0s"), one_gpu_pods("b", 1, &format!("{age}s"))],
        ));
        assert_eq!(pods.evicted().len(), 1);
        started(&pods, "b-0") - age
    };
    assert_eq!(wait_behind(600), 0);
    assert_eq!(wait_behind(HOUR), 16 * HOUR);
    assert_eq!(wait_behind(5 * HOUR), 80 * HOUR);
}

#[test]
fn old_work_that_ends_meanwhile_loses_nothing() {
    let old =
        pods("a", 2, |name| pod(name, "gpu: 1").in_queue("a").annotate("berth.dev/runs-for", "6h"));
    let pods = simulate(&two_queues(2, &[old, one_gpu_pods("b", 1, "5h")]));
    assert_eq!((pods.evicted().len(), started(&pods, "b-0")), (0, 6 * HOUR));
}

#[test]
fn shares_converge_within_two_weeks_however_old_the_work() {
    let pods =
        simulate(&two_queues(16, &[one_gpu_pods("a", 16, "0s"), one_gpu_pods("b", 16, "100d")]));
    assert_eq!([pods.running_of("a"), pods.running_of("b")], [8, 8]);
    assert_eq!([started(&pods, "b-0"), started(&pods, "b-7")], [114 * DAY; 2]);
}

#[test]
fn a_queue_that_keeps_starting_other_work_waits_longer_but_no_more_than_two_weeks() {
    let trickle = (1..400).map(|hour| {
        pod(&format!("small-{hour}"), "cpu: 1").in_queue("b").at(&format!("{hour}h")).lasting("2h")
    });
    let work = [
        one_gpu_pods("a", 4, "0s"),
        one_gpu_pods("b", 1, "1h"),
        trickle.collect(),
        vec![node("cores", "cpu: 1000")],
    ];
    assert_eq!(started(&simulate(&two_queues(4, &work)), "b-0"), HOUR + 14 * DAY);
}

#[test]
fn past_two_weeks_only_an_excess_that_has_run_as_long_is_evicted_whatever_its_age() {
    // Queue a takes the cards one at a time, on days 14 to 20, as a guaranteed queue leaves them.
    let large_behind = |duration: &str| {
        let mut objects = vec![
            node("n", "gpu: 4"),
            queue("a", ""),
            queue("b", "").spec("reserveAfter: 100d"),
            guaranteed_queue("c", "gpu: 4", ""),
            pod("large", "gpu: 2").in_queue("b").at("1h"),
        ];
        for day in ["14d", "16d", "18d", "20d"] {
            objects.push(pod(&format!("c-{day}"), "gpu: 1").in_queue("c").running_for(day));
            objects.push(
                pod(&format!("a-{day}"), "gpu: 1").in_queue("a").at(day).running_for(duration),
            );
        }
        let pods = simulate_until("40d", &objects);
        (started(&pods, "large"), pods.evicted().len())
    };
    assert_eq!(large_behind("10d"), (26 * DAY, 0));
    assert_eq!(large_behind("50d"), (32 * DAY, 2));
}

#[test]
fn one_large_pod_is_evicted_before_several_small_ones_of_about_its_age() {
    let setup = vec![
        node("whole", "gpu: 4"),
        node("split", "gpu: 4"),
        guaranteed_queue("own", "gpu: 4", ""),
        queue("other", ""),
    ];
    let small = pods("small", 4, |name| pod(name, "gpu: 1").in_queue("other").on("split").at("1h"));
    let work = vec![
        pod("large", "gpu: 4").in_queue("other").on("whole"),
        pod("owner", "gpu: 4").in_queue("own").at("10h"),
    ];
    assert_eq!(simulate_until("10h", &[setup, small, work].concat()).evicted(), ["large"]);
}

#[test]
fn a_guarantee_is_served_at_once_by_whichever_queue_loses_least() {
    let setup = vec![
        node("n", "gpu: 8"),
        guaranteed_queue("own", "gpu: 1", ""),
        queue("rich", ""),
        queue("poor", ""),
    ];
    let work = [
        setup,
        one_gpu_pods("rich", 6, "0s"),
        one_gpu_pods("poor", 2, "20h"),
        one_gpu_pods("own", 1, "21h"),
    ];
    let pods = simulate_until("21h", &work.concat());
    assert_eq!((pods.evicted(), started(&pods, "own-0")), (vec!["poor-1"], 21 * HOUR));
}

#[test]
fn a_pod_that_was_evicted_is_spared_while_another_can_go() {
    let setup =
        vec![node("n", "gpu: 4"), guaranteed_queue("own", "gpu: 1", ""), queue("other", "")];
    let visits = (1..=4).map(|number| {
        pod(&format!("visit-{number}"), "gpu: 1")
            .in_queue("own")
            .at(&format!("{number}m"))
            .lasting("10s")
    });
    let pods = simulate(&[setup, one_gpu_pods("other", 4, "0s"), visits.collect()].concat());
    assert_eq!(pods.evicted(), ["other-0", "other-1", "other-2", "other-3"]);
}

#[test]
fn a_pod_that_was_evicted_is_no_longer_young() {
    let visits = (1..=9).map(|number| {
        pod(&format!("visit-{number}"), "gpu: 1")
            .in_queue("b")
            .at(&format!("{number}m"))
            .lasting("10s")
    });
    let pods =
        simulate_until("10m", &two_queues(2, &[one_gpu_pods("a", 2, "0s"), visits.collect()]));
    assert_eq!(pods.evicted(), ["a-0", "a-1"]);
}

#[test]
fn work_that_saves_checkpoints_goes_first_and_loses_only_what_it_had_not_saved() {
    let saving = pod("saving", "gpu: 1")
        .in_queue("a")
        .annotate("berth.dev/checkpoint-every", "8m")
        .lasting("30h");
    let visit = pod("visit", "gpu: 1").in_queue("b").at("1206m").lasting("1h");
    let objects = two_queues(2, &[vec![saving, visit], one_gpu_pods("a", 1, "1h")]);
    let pods = simulate(&objects);
    assert_eq!((pods.evicted(), started(&pods, "visit")), (vec!["saving"], 1206 * 60));
    assert_mentions(&report(&objects), &["1 eviction cost 0.1 GPU-hours"]);
}

#[test]
fn a_pod_that_spares_old_work_says_so_unless_evicting_would_not_help() {
    let objects = two_queues(
        4,
        &[one_gpu_pods("a", 4, "0s"), vec![pod("b-0", "gpu: 2").in_queue("b").at("10h")]],
    );
    let pods = simulate_until("11h", &objects);
    assert_eq!(pods.get("b-0")["status"]["conditions"][0]["reason"], "EvictionTooCostly");
    pods.assert_waits("b-0", &["fair share", "2 pods", "22 GPU-hours"]);

    let objects = two_queues(
        4,
        &[one_gpu_pods("a", 4, "0s"), vec![pod("b-0", "gpu: 3").in_queue("b").at("10h")]],
    );
    let pods = simulate_until("11h", &objects);
    assert_eq!(pods.get("b-0")["status"]["conditions"][0]["reason"], "InsufficientGpu");
}
