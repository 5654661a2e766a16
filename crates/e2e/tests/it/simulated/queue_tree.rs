//! The queue tree: guarantees, weights, limits, lending and budgets.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, simulate, simulate_until, try_simulate};

fn split<const N: usize>(pods: &Pods, queues: [&str; N]) -> [usize; N] {
    queues.map(|queue| pods.running_of(queue))
}

fn kai(work: &[Vec<Value>]) -> Pods {
    let setup = [
        guaranteed_queue("a", "gpu: 4", "weight: 1"),
        guaranteed_queue("b", "gpu: 4", "weight: 3"),
    ];
    simulate(
        &[setup.to_vec(), pods("n", 2, |name| node(name, "gpu: 8, cpu: 32")), work.concat()]
            .concat(),
    )
}

#[test]
fn kais_example_splits_the_surplus_by_weight() {
    let together = kai(&[one_gpu_pods("a", 16, "0s"), one_gpu_pods("b", 16, "0s")]);
    assert_eq!((split(&together, ["a", "b"]), together.evicted().len()), ([6, 10], 0));
    let late = kai(&[one_gpu_pods("a", 16, "0s"), one_gpu_pods("b", 16, "10s")]);
    assert_eq!((split(&late, ["a", "b"]), late.evicted().len()), ([6, 10], 10));
    let modest = kai(&[one_gpu_pods("a", 16, "0s"), one_gpu_pods("b", 7, "10s")]);
    assert_eq!((split(&modest, ["a", "b"]), modest.evicted().len()), ([9, 7], 7));
}

#[test]
fn the_cpu_that_guaranteed_pods_need_is_not_held_against_them() {
    let with_cpu = |queue| pods(queue, 16, |name| pod(name, "gpu: 1, cpu: 4").in_queue(queue));
    assert_eq!(split(&kai(&[with_cpu("a"), with_cpu("b")]), ["a", "b"]), [6, 10]);
}

#[test]
fn kueues_example_lends_within_limits_and_reclaims_from_the_largest_share() {
    let setup = vec![
        node("n", "gpu: 16"),
        guaranteed_queue("a", "gpu: 8", "limit: {nvidia.com/gpu: 12}"),
        guaranteed_queue("b", "gpu: 8", "lendingLimit: {nvidia.com/gpu: 6}"),
        guaranteed_queue("c", "", ""),
        pod("b-0", "gpu: 4").in_queue("b").at("20s"),
    ];
    let objects = [
        setup,
        one_gpu_pods("a", 16, "0s"),
        one_gpu_pods("c", 2, "10s"),
        pods("c-more", 1, |name| pod(name, "gpu: 2").in_queue("c").at("11s")),
    ]
    .concat();
    let lent = simulate_until("19s", &objects);
    assert_eq!(split(&lent, ["a", "c"]), [12, 2]);
    lent.assert_waits("c-more-0", &["lendingLimit of queue \"b\"", "0 more"]);
    let end = simulate(&objects);
    assert_eq!((split(&end, ["a", "b", "c"]), end.evicted().len()), ([10, 1, 2], 2));
}

#[test]
fn shares_go_by_each_queues_dominant_resource() {
    // The example of Ghodsi et al.: 9 CPUs and 18 GB.
    let asking =
        |queue, limits: &'static str| pods(queue, 9, move |name| pod(name, limits).in_queue(queue));
    let setup = vec![node("n", "cpu: 9, memory: 18Gi"), queue("a", ""), queue("b", "")];
    let pods = simulate(
        &[setup, asking("a", "cpu: 1, memory: 4Gi"), asking("b", "cpu: 3, memory: 1Gi")].concat(),
    );
    assert_eq!((split(&pods, ["a", "b"]), pods.evicted().len()), ([3, 2], 0));
}

#[test]
fn the_surplus_is_split_down_the_tree_and_what_one_does_not_want_goes_round() {
    let tree = vec![
        node("n", "gpu: 24"),
        guaranteed_queue("lab", "", "weight: 2"),
        guaranteed_queue("x", "", "parent: lab"),
        guaranteed_queue("y", "", "parent: lab, weight: 3"),
        guaranteed_queue("z", "", ""),
    ];
    let run = |y, at| {
        simulate(
            &[
                tree.clone(),
                one_gpu_pods("z", 24, "0s"),
                one_gpu_pods("x", 24, at),
                one_gpu_pods("y", y, at),
            ]
            .concat(),
        )
    };
    for at in ["0s", "5s"] {
        assert_eq!(split(&run(24, at), ["x", "y", "z"]), [4, 12, 8]);
        assert_eq!(split(&run(2, at), ["x", "y", "z"]), [14, 2, 8]);
    }
}

#[test]
fn a_parent_has_its_childrens_guarantees_and_lends_them_at_home_first() {
    let tree = vec![
        node("n", "gpu: 8"),
        guaranteed_queue("lab", "", ""),
        guaranteed_queue("x", "gpu: 2", "parent: lab"),
        guaranteed_queue("y", "gpu: 4", "parent: lab"),
        guaranteed_queue("z", "", "weight: 1000"),
    ];
    let pods = simulate(&[tree, one_gpu_pods("z", 8, "0s"), one_gpu_pods("x", 8, "1s")].concat());
    assert_eq!(split(&pods, ["x", "z"]), [6, 2]);
}

#[test]
fn a_parents_limit_binds_all_below_it_and_a_child_reclaims_within_it() {
    let tree = vec![
        node("n", "gpu: 16"),
        queue("lab", "gpu: 4"),
        guaranteed_queue("x", "", "parent: lab"),
        guaranteed_queue("y", "gpu: 3", "parent: lab"),
    ];
    let objects = [
        tree,
        one_gpu_pods("x", 6, "0s"),
        one_gpu_pods("y", 6, "10s"),
        one_gpu_pods("lab", 1, "20s"),
    ]
    .concat();
    simulate_until("1s", &objects)
        .assert_waits("x-4", &["queue \"lab\", above queue \"x\", is limited to 4"]);
    let end = simulate(&objects);
    assert_eq!((split(&end, ["x", "y", "lab"]), end.evicted().len()), ([1, 3, 0], 3));
}

#[test]
fn a_model_has_limits_and_guarantees_of_its_own() {
    let of_model = |name, model| node(name, "gpu: 4").label("nvidia.com/gpu.product", model);
    let setup = vec![
        of_model("big", "H100"),
        of_model("small", "T4"),
        queue("a", "gpu.berth.dev/H100: 3"),
        guaranteed_queue("b", "gpu.berth.dev/H100: 2", "weight: 0"),
    ];
    let objects = [setup, one_gpu_pods("a", 8, "0s"), one_gpu_pods("b", 4, "10s")].concat();
    let early = simulate_until("1s", &objects);
    assert_eq!(early.running().len(), 7);
    early.assert_waits("a-7", &["limited to 3 gpu.berth.dev/H100"]);
    let end = simulate(&objects);
    assert_eq!(
        (split(&end, ["a", "b"]), end.node("b-0"), end.node("b-1")),
        ([6, 2], Some("big"), Some("big"))
    );
}

#[test]
fn spare_quota_is_not_spent_twice() {
    let setup = ["a", "b", "c"].map(|name| guaranteed_queue(name, "gpu: 2", "")).to_vec();
    let both = ["a", "b"]
        .map(|queue| pod(&format!("{queue}-0"), "gpu: 2").in_queue(queue).at("5s"))
        .to_vec();
    let pods =
        simulate(&[vec![node("n", "gpu: 6")], setup, one_gpu_pods("c", 4, "0s"), both].concat());
    assert_eq!((split(&pods, ["a", "b", "c"]), pods.evicted().len()), ([1, 1, 2], 2));
}

#[test]
fn a_victim_is_not_readmitted_ahead_of_its_preemptor() {
    let setup = vec![
        node("n", "gpu: 6"),
        guaranteed_queue("a", "gpu: 3", ""),
        guaranteed_queue("b", "gpu: 3", ""),
        guaranteed_queue("e", "", ""),
    ];
    let borrowing = simulate(
        &[
            setup.clone(),
            one_gpu_pods("a", 5, "0s"),
            one_gpu_pods("e", 1, "0s"),
            vec![pod("a-more", "gpu: 1").in_queue("a").at("5s")],
        ]
        .concat(),
    );
    assert!(borrowing.evicted().is_empty());

    let slow = pods("e", 6, |name| pod(name, "gpu: 1").in_queue("e").grace(30));
    let entitled = simulate(&[setup, slow, one_gpu_pods("a", 1, "5s")].concat());
    assert_eq!((entitled.evicted().len(), entitled.placed_at("a-0")), (1, Some("35")));
}

#[test]
fn equals_never_evict_each_other_whatever_their_weight() {
    for weight in ["0", "1", "10000000"] {
        let queues =
            ["a", "b"].map(|name| guaranteed_queue(name, "", &format!("weight: {weight}")));
        let work =
            [pod("first", "cpu: 8").in_queue("a"), pod("second", "cpu: 8").in_queue("b").at("1s")];
        let pods = simulate(&[&[node("n", "cpu: 8")], &queues[..], &work].concat());
        assert_eq!((pods.running(), pods.evicted()), (vec!["first"], vec![]), "{weight}");
    }
    let odd = simulate(
        &[
            vec![node("n", "gpu: 3"), queue("a", ""), queue("b", "")],
            one_gpu_pods("a", 3, "0s"),
            one_gpu_pods("b", 3, "1s"),
        ]
        .concat(),
    );
    assert_eq!((split(&odd, ["a", "b"]), odd.evicted().len()), ([2, 1], 1));
}

#[test]
fn a_queue_of_weight_zero_has_only_what_nobody_wants() {
    let setup = vec![
        node("n", "gpu: 4"),
        guaranteed_queue("idle", "", "weight: 0"),
        guaranteed_queue("a", "", ""),
    ];
    assert_eq!(
        split(
            &simulate(&[setup, one_gpu_pods("idle", 4, "0s"), one_gpu_pods("a", 4, "1s")].concat()),
            ["idle", "a"]
        ),
        [0, 4]
    );
}

#[test]
fn a_queue_whose_first_pods_do_not_fit_keeps_its_turn() {
    let unfit = (0..40)
        .map(|size| pod(&format!("huge-{size}"), &format!("gpu: {}", 9 + size)).in_queue("a"))
        .collect();
    let pods = simulate(
        &[
            vec![node("n", "gpu: 8"), queue("a", ""), queue("b", "")],
            unfit,
            one_gpu_pods("b", 8, "0s"),
            one_gpu_pods("a", 8, "0s"),
        ]
        .concat(),
    );
    assert_eq!((split(&pods, ["a", "b"]), pods.evicted().len()), ([4, 4], 0));
}

#[test]
fn a_pod_that_is_not_preemptible_stays_out_of_others_guarantees() {
    let non_preemptible =
        one_gpu_pods("a", 8, "0s").into_iter().map(Edit::non_preemptible).collect();
    let objects = [
        vec![
            node("n", "gpu: 8"),
            guaranteed_queue("a", "gpu: 2", ""),
            guaranteed_queue("b", "gpu: 4", ""),
        ],
        non_preemptible,
        one_gpu_pods("b", 8, "10s"),
    ]
    .concat();
    simulate_until("1s", &objects)
        .assert_waits("a-4", &["not preemptible", "guaranteed to queue \"b\""]);
    let end = simulate(&objects);
    assert_eq!((split(&end, ["a", "b"]), end.evicted().len()), ([4, 4], 0));
}

#[test]
fn a_paused_queue_starts_nothing_and_a_draining_one_keeps_only_what_it_must() {
    let work = [
        pod("new", "").in_queue("x"),
        pod("old", "").in_queue("x").on("n"),
        pod("kept", "").in_queue("x").on("n").non_preemptible(),
    ];
    let run = |mode: &str| {
        simulate(
            &[
                &[
                    node("n", "cpu: 1"),
                    guaranteed_queue("lab", "", &format!("mode: {mode}")),
                    guaranteed_queue("x", "", "parent: lab"),
                ],
                &work[..],
            ]
            .concat(),
        )
    };
    assert_eq!(run("Paused").running(), ["kept", "old"]);
    let drained = run("Draining");
    assert_eq!(drained.running(), ["kept"]);
    drained.assert_waits("old", &["queue \"lab\", above queue \"x\", is draining"]);
}

#[test]
fn past_its_budget_a_queue_only_borrows_until_the_next_period() {
    let setup = vec![
        node("n", "gpu: 4"),
        guaranteed_queue("a", "gpu: 4", "weight: 0, budget: {gpuHours: 8, period: 1d}"),
        guaranteed_queue("b", "", ""),
    ];
    let objects = [setup, one_gpu_pods("a", 4, "0s"), one_gpu_pods("b", 4, "0s")].concat();
    let at = |time| split(&simulate_until(time, &objects), ["a", "b"]);
    assert_eq!(
        [at("119m"), at("2h"), at("23h"), at("24h"), at("26h")],
        [[4, 0], [0, 4], [0, 4], [4, 0], [0, 4]]
    );
    assert!(simulate(&objects).evicted().len() <= 8, "a run with no end must stop");
}

#[test]
fn a_tree_that_cannot_hold_is_refused() {
    let refused = |objects: &[Value], words| try_simulate(lines(objects), &[]).refused(words);
    refused(
        &[
            guaranteed_queue("x", "", "parent: y"),
            guaranteed_queue("y", "", "parent: x"),
            guaranteed_queue("z", "", "parent: x"),
        ],
        &["spec.parent", "x -> y -> x"],
    );
    refused(
        &[guaranteed_queue("x", "", "parent: nowhere")],
        &["Queue x", "\"nowhere\" does not exist"],
    );
    let children = [
        guaranteed_queue("mid", "", "parent: top"),
        guaranteed_queue("x", "gpu: 3", "parent: mid"),
        guaranteed_queue("y", "gpu: 2", "parent: top"),
    ];
    refused(
        &[&[guaranteed_queue("top", "gpu: 4", "")], &children[..]].concat(),
        &["Queue y", "spec.guaranteed", "5 nvidia.com/gpu", "guarantee of 4"],
    );
    refused(&[&[queue("top", "gpu: 4")], &children[..]].concat(), &["limit of 4"]);
    refused(
        &[guaranteed_queue("x", "cpu: 1", "lendingLimit: {nvidia.com/gpu: 1}")],
        &["spec.lendingLimit"],
    );
    refused(&[guaranteed_queue("x", "", "weight: '3'")], &["spec.weight", "must be a number"]);
    refused(&[guaranteed_queue("x", "", "mode: Pasued")], &["spec.mode", "Paused"]);
    refused(
        &[guaranteed_queue("x", "", "budget: {gpuHours: 1, period: 0s}")],
        &["spec.budget.period"],
    );
    refused(&[pod("p", "").label("berth.dev/preemptible", "no")], &["berth.dev/preemptible"]);
    refused(&[pod("p", "gpu.berth.dev/T4: 1")], &["is for queues"]);
}
