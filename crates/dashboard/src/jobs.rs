//! `/jobs`, and the report on one job.

use berth_api::{JobList, JobReport, JobSummary, PodReport};
use berth_model::workload::{WorkloadKind, WorkloadState};
use maud::{Markup, html};
use serde::Deserialize;

use crate::parts::*;
use crate::{Page, Section, Viewer};

pub const JOBS_SHOWN: u32 = 100;
const PODS_SHOWN: usize = 200;
const PLOTS_SHOWN: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JobsQuery {
    /// Empty for everyone's jobs. Absent, a user gets their own.
    pub owner: Option<String>,
    pub state: String,
    pub selector: String,
}

fn state(job: &JobSummary) -> Markup {
    let tone = match job.state {
        WorkloadState::Pending | WorkloadState::Held => Tone::Waiting,
        WorkloadState::Running => Tone::Good,
        WorkloadState::Failed | WorkloadState::Cancelled => Tone::Bad,
        WorkloadState::Succeeded => Tone::Plain,
    };
    badge(tone, &job.state.to_string())
}

fn or_dash<T>(value: Option<T>, format: impl FnOnce(T) -> String) -> String {
    value.map_or("–".to_owned(), format)
}

fn mebibytes(mib: u64) -> String {
    format!("{mib} MiB")
}

pub fn list(owner: &str, query: &JobsQuery, jobs: &JobList) -> Page {
    let rows = html! {
        @for job in jobs.items.iter().rev() {
            tr id={ "job-" (job.number) } {
                td.n { (job.number) }
                td { a href=(job_url(&job.namespace, &job.number.to_string())) { (job.namespace) "/" (job.name) } }
                td { (state(job)) }
                td { (job.owner.as_deref().unwrap_or_default()) }
                td { (queue_link(&job.queue)) }
                td.n { (number(job.gpus)) }
                td.n { (job.pod_counts.succeeded) "/" (job.pod_counts.total) }
                td.n { (or_dash(job.run_seconds, span)) }
                td { (utc(&job.submitted_at)) }
                td.why { (job.message.as_deref().unwrap_or_default()) }
            }
        }
    };
    let body = html! {
        h1 { "Jobs" }
        form.filter #filter action="/jobs" {
            label { "Owner" input name="owner" value=(owner) placeholder="anyone"; }
            label { "Label" input name="selector" value=(query.selector) placeholder="key=value"; }
            label {
                "State"
                select name="state" {
                    option value="" { "any" }
                    @for state in WorkloadState::ALL {
                        option selected[query.state.parse() == Ok(state)] { (state) }
                    }
                }
            }
            button { "Search" }
        }
        section #jobs {
            @if jobs.items.is_empty() {
                p { "No job matches. " a href="/jobs?owner=" { "Show everyone's" } }
            } @else {
                (table(&["#Number", "Job", "State", "Owner", "Queue", "#GPUs", "#Done", "#Ran for", "Submitted", "Why"], rows))
            }
            @if jobs.truncated { p.quiet { "These are the newest " (JOBS_SHOWN) ". " code { "berth jobs" } " gives all." } }
        }
    };
    Page::live(Section::Jobs, "Jobs", body)
}

fn plot(pod: &PodReport) -> Markup {
    let width = 1000.0 / pod.gpu_busy.len() as f64;
    let step = |busy: &u8| format!("V{:.1}h{width:.1}", 99.0 - 0.97 * f64::from(*busy));
    let line = format!("M0 99{}", pod.gpu_busy.iter().map(step).collect::<String>());
    let mean = number(pod.used.gpu_busy_percent.unwrap_or_default());
    html! {
        figure {
            figcaption { (pod.summary.name) span.quiet { "0 to 100% busy" } }
            svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img" aria-label={ "Its cards were " (mean) "% busy on average" } {
                path.area d={ (line) "V100H0Z" } {}
                path class="line s0" d=(line) {}
            }
            div.axis { span { "start" } span { (or_dash(pod.summary.run_seconds, span)) } }
        }
    }
}

fn asked_and_used(JobReport { summary, requested, used, .. }: &JobReport) -> Markup {
    let cores =
        used.cpu_seconds.zip(summary.run_seconds).filter(|_| summary.kind == WorkloadKind::Pod);
    let rows = [
        (
            "GPUs",
            number(requested.gpus),
            or_dash(used.gpu_busy_percent, |busy| format!("{}% busy", number(busy))),
        ),
        (
            "GPU memory",
            or_dash(requested.gpu_memory_mib, mebibytes),
            or_dash(used.peak_gpu_memory_mib, mebibytes),
        ),
        (
            "Memory",
            or_dash(requested.memory_mib, mebibytes),
            or_dash(used.peak_memory_mib, mebibytes),
        ),
        (
            "CPU cores",
            or_dash(requested.cpu, number),
            or_dash(cores, |(cpu, run)| number(cpu / run.max(1.0))),
        ),
        (
            "Time",
            or_dash(requested.time_limit_seconds, |limit| span(limit as f64)),
            or_dash(summary.run_seconds, span),
        ),
    ];
    let rows = html! {
        @for (what, asked, used) in rows { tr { th scope="row" { (what) } td.n { (asked) } td.n { (used) } } }
    };
    table(&["Resource", "#Asked, for each pod", "#Used; of memory, the peak"], rows)
}

pub fn report(viewer: &Viewer, report: &JobReport) -> Page {
    let job = &report.summary;
    let title = format!("{}/{}", job.namespace, job.name);
    let may_cancel = viewer.caller.is_administrator()
        || (viewer.may_write() && job.owner.as_ref() == Some(&viewer.caller.name));
    let plotted =
        Vec::from_iter(report.pods.iter().filter(|pod| !pod.gpu_busy.is_empty()).take(PLOTS_SHOWN));
    let pods = html! {
        @for PodReport { summary, runs, used, .. } in report.pods.iter().take(PODS_SHOWN) {
            tr {
                td { (pod_link(Some(&format!("{}/{}", summary.namespace, summary.name)))) }
                td { (state(summary)) }
                td { @if let Some(node) = &summary.node { (node_link(node)) } }
                td.n { (runs) }
                td.n { (or_dash(summary.run_seconds, span)) }
                td.n { (or_dash(used.peak_memory_mib, mebibytes)) }
                td.why { (summary.message.as_deref().unwrap_or_default()) }
            }
        }
    };
    let body = html! {
        div.heading { h1 { (title) " " (state(job)) } }
        @if let Some(message) = &job.message { p.lead #cause { (message) } }
        section id="facts" {
            dl {
                dt { "Number" } dd { (job.number) }
                dt { "Command" } dd { code { (command_line(&report.command)) } }
                dt { "Owner" } dd { (job.owner.as_deref().unwrap_or_default()) }
                dt { "Queue" } dd { (queue_link(&job.queue)) }
                dt { "Submitted" } dd { (utc(&job.submitted_at)) }
                dt { "GPU-hours" } dd { (number(report.used.gpu_hours)) }
                @if let Some(code) = job.exit_code { dt { "Exit code" } dd { (code) } }
                @if may_cancel && !job.state.has_ended() {
                    dt { "To stop it" } dd { code { "berth cancel -n " (job.namespace) " " (job.name) } }
                }
            }
        }
        section #use { h2 { "What it asked for, and used" } (asked_and_used(report)) }
        @if job.gpus > 0.0 {
            section #gpu-use {
                h2 { "GPU use" }
                @if plotted.is_empty() { p.quiet { "Nothing has been measured. Pretend cards report no use." } }
                div.charts { @for pod in &plotted { (plot(pod)) } }
            }
        }
        section #pods {
            h2 { "Pods" }
            (table(&["Pod", "State", "Node", "#Runs", "#Ran for", "#Peak memory", "Why"], pods))
            @if report.pods.len() > PODS_SHOWN { p.quiet { "These are the first " (PODS_SHOWN) ". " code { "berth report" } " gives all." } }
        }
    };
    Page::live(Section::Jobs, title, body)
}
