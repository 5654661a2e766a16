//! `berth logs`.

use anyhow::ensure;
use berth_api::Resource;
use berth_manifest::containers_of;
use berth_model::workload::WorkloadKind;
use serde_json::Value;

use crate::follow::{LogOptions, Outcome, follow_members, log_of};
use crate::job::{Job, Notes, Scope};
use crate::kinds::Target;

/// Show what a job has printed, on the streams that it printed it to
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth logs train --tail 20
  berth logs -f train-0 -n vision")]
pub struct Logs {
    /// A pod, a gang or a Job, by name or number
    #[arg(value_name = "NAME")]
    name: String,
    #[command(flatten)]
    options: LogOptions,
    #[command(flatten)]
    scope: Scope,
}

fn check_has_container(
    Job { client, namespace, name }: &Job,
    container: &str,
) -> anyhow::Result<()> {
    for pod in Target::of(Resource::Pods).fetch(client, Some(namespace), Some(name))? {
        let pod: Value = serde_json::from_str(pod.get())?;
        ensure!(
            containers_of(&pod).any(|candidate| candidate["name"] == container),
            "pod {name:?} has no container {container:?}"
        );
    }
    Ok(())
}

impl Logs {
    pub fn run(self) -> anyhow::Result<()> {
        let job = self.scope.job(&self.name)?;
        let report = job.report()?;
        if let Some((container, pod)) = self.options.container.as_ref().zip(report.pods.first()) {
            check_has_container(&job.pod(&pod.summary.name), container)?;
        }
        if report.summary.kind != WorkloadKind::Pod {
            if self.options.follow && !report.summary.state.has_ended() {
                return follow_members(&job, &self.options).map(drop);
            }
            Notes::about("job", &job.name).add_why_it_waits(&report.summary);
        }
        for pod in report
            .pods
            .iter()
            .filter(|pod| pod.runs > 0 || report.summary.kind == WorkloadKind::Pod)
        {
            if let Outcome::BrokenPipe =
                log_of(&job, &report, pod, &self.options).show(|| Ok(()))?
            {
                break;
            }
        }
        Ok(())
    }
}
