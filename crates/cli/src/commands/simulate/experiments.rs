//! Runs the experiment that `--protocol` names for each policy and seed, and prints the means.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use berth_model::reason::counted;
use berth_planner::Policy;
use berth_simulator::{Experiment, Figure, QueueFigures, QueueTrial, Trial, Workload};
use serde::Serialize;

use crate::output;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Mean {
    policy: &'static str,
    demand_percent: u64,
    allocated_percent: f64,
    idle_gpus: f64,
    idle_gpus_by_seed: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    moves_per_pod: Option<f64>,
}

pub fn compare(
    workload: &Workload,
    experiment: Experiment,
    moves_shares: bool,
    policies: &[Policy],
    seeds: u64,
    as_json: bool,
) -> anyhow::Result<()> {
    let trials = policies.iter().flat_map(|&policy| {
        (1..=seeds).map(move |seed| Trial { experiment, policy, seed, moves_shares })
    });
    let figures = run_all(&trials.collect::<Vec<_>>(), |trial| workload.run(trial));

    let gpus = workload.gpus() as f64;
    let mut means = Vec::new();
    for (point, Figure { demand_percent, .. }) in figures[0].iter().enumerate() {
        for (policy, by_seed) in policies.iter().zip(figures.chunks(seeds as usize)) {
            let idle_gpus_by_seed: Vec<f64> =
                by_seed.iter().map(|figures| gpus - figures[point].allocated_gpus).collect();
            let idle_gpus = idle_gpus_by_seed.iter().sum::<f64>() / seeds as f64;
            let allocated_percent = 100.0 * (1.0 - idle_gpus / gpus);
            means.push(Mean {
                policy: policy.name(),
                demand_percent: *demand_percent,
                allocated_percent,
                idle_gpus,
                idle_gpus_by_seed,
                moves_per_pod: moves_shares.then(|| {
                    by_seed.iter().map(|figures| figures[point].moves_per_pod).sum::<f64>()
                        / seeds as f64
                }),
            });
        }
    }

    let name = experiment.name();
    if as_json {
        return output::print_json(
            &serde_json::json!({"protocol": name, "gpus": workload.gpus(), "seeds": seeds, "results": means}),
        );
    }
    let rows = means.iter().map(|mean| {
        let (least, most) = mean
            .idle_gpus_by_seed
            .iter()
            .fold((f64::MAX, 0.0_f64), |(least, most), idle| (least.min(*idle), most.max(*idle)));
        [
            format!("{}%", mean.demand_percent),
            mean.policy.to_owned(),
            format!("{:.2}%", mean.allocated_percent),
            format!("{:.1}", mean.idle_gpus),
            format!("{least:.1} to {most:.1}"),
        ]
        .into_iter()
        .chain(mean.moves_per_pod.map(|moves| format!("{moves:.3}")))
        .collect::<Vec<_>>()
    });
    let header = ["DEMAND", "POLICY", "ALLOCATED", "IDLE-GPUS", "BY-SEED"]
        .into_iter()
        .chain(moves_shares.then_some("MOVES-PER-POD"));
    let table = output::table(&Vec::from_iter(header), rows);
    output::print(format_args!(
        "The {name} protocol on {}, as the mean of {}.\n\n{table}",
        counted(gpus, "GPU"),
        counted(seeds, "seed")
    ))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct QueueMean {
    policy: &'static str,
    #[serde(rename = "holdPercent")]
    reservation_percent: f64,
    allocated_percent: f64,
    mean_wait_seconds: f64,
    /// The 99th percentile of the waits of the jobs that ask for the most GPUs.
    #[serde(rename = "largestP99WaitSeconds")]
    largest_jobs_p99_wait_seconds: f64,
}

/// Runs each of `variants`, which share a load and differ in their options, with each seed.
pub fn compare_queueing(
    workload: &Workload,
    variants: &[QueueTrial],
    seeds: u64,
    as_json: bool,
) -> anyhow::Result<()> {
    workload.check_queue_length(variants[0].load)?;
    let trials =
        variants.iter().flat_map(|variant| (1..=seeds).map(|seed| QueueTrial { seed, ..*variant }));
    let figures = run_all(&trials.collect::<Vec<_>>(), |trial| workload.run_queue(trial));
    let means = variants.iter().zip(figures.chunks(seeds as usize)).map(|(variant, by_seed)| {
        let mean = |figure: fn(&QueueFigures) -> f64| {
            by_seed.iter().map(figure).sum::<f64>() / seeds as f64
        };
        QueueMean {
            policy: variant.options.policy.name(),
            reservation_percent: variant.options.reservation_percent,
            allocated_percent: 100.0 * mean(|trial| trial.allocated_gpus) / workload.gpus() as f64,
            mean_wait_seconds: mean(|trial| trial.mean_wait),
            largest_jobs_p99_wait_seconds: mean(|trial| trial.largest_p99_wait),
        }
    });
    let means: Vec<_> = means.collect();
    let largest = &figures[0].largest_size;
    if as_json {
        return output::print_json(&serde_json::json!({
            "protocol": "queue", "gpus": workload.gpus(), "seeds": seeds, "largest": largest, "results": means,
        }));
    }
    let rows = means.iter().map(|mean| {
        [
            mean.policy.to_owned(),
            format!("{}%", mean.reservation_percent),
            format!("{:.2}%", mean.allocated_percent),
            format!("{:.1}s", mean.mean_wait_seconds),
            format!("{:.0}s", mean.largest_jobs_p99_wait_seconds),
        ]
    });
    output::print(format_args!(
        "The queue protocol on {} at {:.0}% load, as the mean of {}. The largest pods take {largest}.\n\n{}",
        counted(workload.gpus(), "GPU"),
        variants[0].load * 100.0,
        counted(seeds, "seed"),
        output::table(
            &["POLICY", "HELD-AT-MOST", "ALLOCATED", "MEAN-WAIT", "P99-WAIT-OF-LARGEST"],
            rows
        ),
    ))
}

/// Runs the trials on every core. The results are in the order of `trials`.
fn run_all<T: Copy + Sync, R: Clone + Send + Sync>(
    trials: &[T],
    run: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let bar = output::progress("simulating", trials.len() as u64);
    let next = AtomicUsize::new(0);
    let results = vec![OnceLock::new(); trials.len()];
    let work = || {
        while let Some((trial, result)) =
            trials.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed))
        {
            result.get_or_init(|| run(*trial));
            bar.inc(1);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(trials.len());
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(work);
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
