//! A simulation's report, as text.

use berth_model::reason::counted;
use berth_planner::{GpuUsage, Policy};
use berth_simulator::{EstimateErrors, Report, Waits};

use crate::output::{number, percent, span, table};

const REASONS_SHOWN: usize = 5;

pub fn text(report: &Report, policy: Policy) -> String {
    let Report { running, waiting, finished, .. } = report;
    let mut sections = vec![format!(
        "Simulated {} on {} with the {} policy.\nAt the end, of {}: {running} running, {waiting} waiting, {finished} finished.",
        span(report.seconds),
        counted(report.nodes, "node"),
        policy.name(),
        counted(running + waiting + finished, "pod"),
    )];
    let evictions = counted(report.evictions, "eviction");
    sections[0] +=
        &format!("\n{evictions} cost {} GPU-hours of work.", number(report.gpu_hours_lost));
    if report.moves > 0 {
        sections[0] += &format!("\n{} made room for waiting pods.", counted(report.moves, "move"));
    }
    if report.gpu_hours_idle > 0.0 {
        sections[0] += &format!(
            "\nAllocated cards were idle for {} GPU-hours.",
            number(report.gpu_hours_idle)
        );
    }
    if !report.gpus.is_empty() {
        sections.push(gpus(report));
    }
    if !report.waits_by_queue.is_empty() {
        sections.push(format!("Waits by queue\n{}", waits("QUEUE", &report.waits_by_queue)));
        sections.push(format!("Waits by size\n{}", waits("SIZE", &report.waits_by_size)));
    }
    if !report.reasons.is_empty() {
        let rows = report.reasons.iter().take(REASONS_SHOWN).map(|reason| {
            [
                reason.cause.to_string(),
                reason.pods.to_string(),
                reason.still_waiting.to_string(),
                reason.example.clone(),
            ]
        });
        sections.push(format!(
            "Commonest reasons for waiting\n{}",
            table(&["REASON", "PODS", "STILL-WAITING", "EXAMPLE"], rows)
        ));
    }
    sections.join("\n\n")
}

fn gpus(report: &Report) -> String {
    let all = report.gpus.values().fold(GpuUsage::default(), |sum, model| GpuUsage {
        total: sum.total + model.total,
        idle: sum.idle + model.idle,
        stranded: sum.stranded + model.stranded,
    });
    let models = report
        .gpus
        .iter()
        .map(|(model, gpus)| (if model.is_empty() { "<none>" } else { model }, *gpus));
    let rows = models.chain((report.gpus.len() > 1).then_some(("all", all))).map(
        |(model, GpuUsage { total, idle, stranded })| {
            [
                model.to_owned(),
                number(total),
                number(total - idle),
                percent(total - idle, total),
                number(idle),
                number(stranded),
            ]
        },
    );
    let over_time = if report.seconds > 0.0 {
        format!(
            "\nAllocation was {} on average, and {} at the end.",
            percent(report.mean_allocated, all.total),
            percent(report.allocated_at_end, all.total)
        )
    } else {
        String::new()
    };
    format!(
        "GPU allocation at its peak ({})\n{}\nStranded is the part of idle that a typical GPU pod of this input could not use.{over_time}",
        span(report.peak_at),
        table(&["MODEL", "GPUS", "ALLOCATED", "SHARE", "IDLE", "STRANDED"], rows),
    )
}

fn waits(by: &str, groups: &[(String, Waits)]) -> String {
    let rows = groups.iter().map(
        |(
            name,
            Waits { pods, still_waiting, evictions, lost_gpu_hours, mean, median, p99, longest },
        )| {
            [
                name.clone(),
                pods.to_string(),
                still_waiting.to_string(),
                span(*mean),
                span(*median),
                span(*p99),
                span(*longest),
                evictions.to_string(),
                number(*lost_gpu_hours),
            ]
        },
    );
    table(
        &[
            by,
            "PODS",
            "STILL-WAITING",
            "MEAN",
            "MEDIAN",
            "P99",
            "LONGEST",
            "EVICTIONS",
            "LOST-GPU-HOURS",
        ],
        rows,
    )
}

pub fn estimate_errors(errors: &EstimateErrors) -> String {
    let rows = [
        ("Pods sampled as they began to wait:", errors.sampled.to_string()),
        ("Those that got an estimate, and started:", errors.estimated.to_string()),
        ("Their median wait:", span(errors.median_wait)),
        ("Median error:", span(errors.median_error)),
        ("90th percentile of the error:", span(errors.p90_error)),
        ("Within a factor of two, or a minute:", percent(errors.within_factor_of_two, 1.0)),
        ("Later than estimated:", percent(errors.late, 1.0)),
    ];
    table(&[], rows.map(|(label, figure)| [label.to_owned(), figure]))
}
