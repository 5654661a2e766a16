//! `berth shadow`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::anyhow;
use berth_kube_bridge::{ClusterSnapshot, Takeover};
use berth_manifest::Intake;
use berth_model::catalog::Catalog;
use berth_model::object::{Object, Spec};
use berth_model::queue::QueueSpec;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::records::PodRecord;
use berth_model::snapshot::Snapshot;
use berth_simulator::{Options, Scenario, World};
use serde::Serialize;

use super::JsonOutput;
use crate::{input, output};

/// Further pods are counted, and listed only as JSON.
const PODS_SHOWN: usize = 20;

/// Read a Kubernetes cluster, and report its stranded GPUs and what Berth would have done
///
/// It writes nothing to the cluster, needs only the right to list, and no other part of Berth.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth shadow
  berth shadow --kubeconfig prod.yaml -f queues.yaml -o json")]
pub struct Shadow {
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Queues to try, such as `berth import` prints
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    workload_kinds: input::WorkloadKindsFile,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
}

/// GPUs are counted in cards.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GpuSummary {
    gpus: f64,
    allocated: f64,
    stranded: f64,
    /// The nodes with a pod on any card.
    gpu_nodes_in_use: usize,
    waiting: usize,
}

#[derive(Serialize)]
struct Decision {
    pod: String,
    /// start, evict or wait.
    action: &'static str,
    /// The node, or the reason.
    detail: String,
}

#[derive(Serialize)]
struct GpuPod {
    pod: String,
    node: String,
    gpus: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Findings {
    today: GpuSummary,
    /// With the pods that run left where they are.
    from_now_on: GpuSummary,
    /// With every GPU pod placed by Berth, in the order of their creation.
    from_the_start: GpuSummary,
    decisions: Vec<Decision>,
    /// The pods that have GPUs today.
    #[serde(rename = "holders")]
    gpu_pods: Vec<GpuPod>,
    takeover: Takeover,
}

fn full_name(record: &PodRecord) -> String {
    let rendered = berth_manifest::render::pod(record);
    format!("{}/{}", berth_manifest::text(&rendered["metadata"]["namespace"]), record.name)
}

fn cards_of(record: &PodRecord) -> impl Iterator<Item = &berth_model::placement::Grant> {
    record.grants.iter().filter(|grant| grant.resource == berth_model::names::GPU)
}

fn gpu_pod(record: &PodRecord) -> Option<GpuPod> {
    let milli: u32 = cards_of(record).map(|grant| grant.milli).sum();
    let node = record.node.clone().filter(|_| milli > 0 && record.outcome.is_none())?;
    Some(GpuPod { pod: full_name(record), node, gpus: f64::from(milli) / 1000.0 })
}

/// Adds each queue that an object names and that is missing, and drops references to missing classes.
fn build_catalog(objects: &mut [Object]) -> anyhow::Result<Catalog> {
    let mut catalog = Catalog::default();
    let mut missing = BTreeSet::new();
    catalog.extend(objects)?;
    for object in objects {
        catalog.resolve_local_queue(object);
        let (queue, class) = match &mut object.spec {
            Spec::Pod(pod) => {
                pod.duration = None;
                (pod.queue().to_owned(), &mut pod.priority_class)
            }
            Spec::Binding(binding) => (binding.queue.clone(), &mut binding.priority_class),
            _ => continue,
        };
        class.take_if(|name| !catalog.classes.contains_key(name));
        if !catalog.queues.contains_key(&queue) {
            missing.insert(queue);
        }
    }
    for queue in missing {
        output::note(format_args!(
            "note: queue {queue:?} is not one of Berth's, and is taken to have no limit; pass it with -f"
        ));
        catalog.queues.insert(queue, QueueSpec::default());
    }
    Ok(catalog)
}

fn simulate(
    catalog: &Catalog,
    objects: Vec<Object>,
) -> anyhow::Result<(GpuSummary, Vec<PodRecord>)> {
    let scenario =
        Scenario::on(Snapshot { catalog: catalog.clone(), ..Snapshot::default() }, objects)?;
    let world = World::new(&scenario, Options::default()).run(None, |_| {});
    let report = world.report();
    let records: Vec<_> = world.records().collect();
    let in_use: BTreeSet<_> = records
        .iter()
        .filter(|pod| cards_of(pod).next().is_some() && pod.outcome.is_none())
        .map(|pod| &pod.node)
        .collect();
    let summary = GpuSummary {
        gpus: report.gpus.values().fold(0.0, |sum, model| sum + model.total),
        allocated: report.allocated_at_end,
        stranded: report.gpus.values().fold(0.0, |sum, model| sum + model.stranded),
        gpu_nodes_in_use: in_use.len(),
        waiting: report.waiting,
    };
    Ok((summary, records))
}

fn findings(
    ClusterSnapshot { mut objects, node_owned_pods, takeover, .. }: ClusterSnapshot,
) -> anyhow::Result<Findings> {
    let catalog = build_catalog(&mut objects)?;
    let is_pending = |object: &Object| {
        object.pod().is_some_and(|(pod, _)| pod.node.is_none() && pod.outcome.is_none())
    };
    let waiting: BTreeSet<String> = objects
        .iter()
        .filter(|object| is_pending(object))
        .map(|object| format!("{}/{}", object.key.namespace, object.key.name))
        .collect();
    // Pending pods stay in the workload, since what is stranded depends on what is asked for.
    let mut frozen = objects.clone();
    for pod in frozen.iter_mut().filter(|object| is_pending(object)).filter_map(Object::pod_mut) {
        std::sync::Arc::make_mut(&mut pod.shape).blocker =
            Some(Reason::new(Cause::SchedulingGated, ""));
    }
    let (today, records) = simulate(&catalog, frozen)?;
    let gpu_pods = records.iter().filter_map(gpu_pod).collect();
    let (from_now_on, records) = simulate(&catalog, objects.clone())?;
    for object in objects.iter_mut().filter(|object| !node_owned_pods.contains(&object.key)) {
        if let Some(pod) = object.pod_mut()
            && pod.shape.asks_for_gpus()
            && pod.outcome.is_none()
        {
            pod.node = None;
        }
    }
    let (from_the_start, _) = simulate(&catalog, objects)?;

    let decision = |record: PodRecord| {
        let pod = full_name(&record);
        let (action, detail) = match record.node {
            _ if !waiting.contains(&pod) => {
                (record.evictions > 0).then(|| ("evict", "to make room".to_owned()))?
            }
            Some(node) => ("start", format!("on node {node}")),
            None => ("wait", record.reason.map(|reason| reason.message).unwrap_or_default()),
        };
        Some(Decision { pod, action, detail })
    };
    let mut decisions: Vec<Decision> = records.into_iter().filter_map(decision).collect();
    decisions.sort_by_key(|decision| decision.action);
    Ok(Findings { today, from_now_on, from_the_start, decisions, gpu_pods, takeover })
}

fn print_takeover(takeover: &Takeover) -> anyhow::Result<()> {
    let settings = [
        ("route_schedulers", &takeover.route_schedulers),
        ("route_namespaces", &takeover.route_namespaces),
    ];
    for (setting, names) in settings.into_iter().filter(|(_, names)| !names.is_empty()) {
        let names = Vec::from_iter(names.iter().map(String::as_str)).join(",");
        output::print(format_args!(
            "To take this work over, Berth's {setting} must have: {names}"
        ))?;
    }
    if takeover.not_adopted.is_empty() {
        return Ok(());
    }
    let rows = takeover.not_adopted.iter().map(|left| [left.object.as_str(), &left.reason]);
    output::print(format_args!("\n{}", output::table(&["WOULD NOT BE ADOPTED", "WHY"], rows)))
}

impl Shadow {
    fn extra_objects(&self) -> anyhow::Result<Vec<Object>> {
        if self.files.is_empty() {
            return Ok(Vec::new());
        }
        let documents =
            self.workload_kinds.expand(input::read(&self.files, Default::default())?)?;
        let mut intake = Intake::default();
        let objects = documents
            .iter()
            .filter_map(|document| intake.admit(document.json.as_bytes()).transpose());
        objects
            .collect::<Result<_, _>>()
            .map_err(|refusal| anyhow!(input::locate(&documents, &refusal)))
    }

    pub fn run(self) -> anyhow::Result<()> {
        let extra_objects = self.extra_objects()?;
        let kinds = Box::leak(Box::new(self.workload_kinds.read()?));
        let runtime = crate::current_thread_runtime()?;
        let mut snapshot = runtime.block_on(async {
            berth_kube_bridge::snapshot_cluster(
                &berth_kube::Api::connect(self.kubeconfig.as_deref()).await?,
                kinds,
            )
            .await
        })?;
        for note in &snapshot.notes {
            output::note(format_args!("note: {note}"));
        }
        snapshot.objects.extend(extra_objects);
        let findings = findings(snapshot)?;
        if self.output.is_some() {
            return output::print_json(&findings);
        }
        let rows = [
            ("today", &findings.today),
            ("Berth from now on", &findings.from_now_on),
            ("Berth from the start", &findings.from_the_start),
        ];
        let rows = rows.map(|(name, summary)| {
            [
                name.to_owned(),
                output::number(summary.gpus),
                output::number(summary.allocated),
                output::number(summary.stranded),
                summary.gpu_nodes_in_use.to_string(),
                summary.waiting.to_string(),
            ]
        });
        output::print(output::table(
            &["", "GPUS", "ALLOCATED", "STRANDED", "GPU NODES IN USE", "WAITING PODS"],
            rows,
        ))?;
        output::print(
            "\nA stranded GPU is idle, but out of reach of the kinds of pod that this cluster runs.",
        )?;
        output::print(format_args!(
            "GPUs are held by {}; -o json lists them.",
            counted(findings.gpu_pods.len(), "pod")
        ))?;
        print_takeover(&findings.takeover)?;
        if !findings.decisions.is_empty() {
            let rows = findings
                .decisions
                .iter()
                .take(PODS_SHOWN)
                .map(|decision| [decision.pod.as_str(), decision.action, &decision.detail]);
            output::print(format_args!(
                "\n{}",
                output::table(&["POD", "BERTH WOULD", "DETAIL"], rows)
            ))?;
        }
        match findings.decisions.len().saturating_sub(PODS_SHOWN) {
            0 => Ok(()),
            more => {
                output::print(format_args!("and {}; -o json lists all", counted(more, "more pod")))
            }
        }
    }
}
