//! A small cluster, whose usage and counts are recounted after every command.

use std::sync::Arc;
use std::time::Duration;

use berth_manifest::Intake;
use berth_model::allocation::{AllocationMeta, EvictionCause};
use berth_model::amounts::Amounts;
use berth_model::batch::{Member, Plan, PlannedGroup};
use berth_model::job::JobProgress;
use berth_model::names;
use berth_model::node_info::{DeviceInfo, NodeInfo};
use berth_model::object::{Object, Spec};
use berth_model::placement::Placement;
use berth_model::pod::{Outcome, PodPhase, PodUid};
use berth_model::queue::{Binding, BindingKey, BindingSpec, QueueSpec};
use berth_model::run::{Report, RunEvent, RunId};
use berth_model::time::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::allocation::AllocationState;
use crate::command::{PodExit, UsageUpdate, Workload};
use crate::job::JobRow;
use crate::journal::Counts;
use crate::memory::Applied;
use crate::pod::{JobUid, PodTemplate};
use crate::{Command, MemoryLedger, Rejection};

/// A node that is only described by a manifest, and one that has an agent. Each has four cards.
pub const PLAIN: &str = "plain";
pub const AGENT: &str = "agent";
pub const PROCESS: Uuid = Uuid::from_u128(10);
pub const JOB: JobUid = JobUid(Uuid::from_u128(1));

pub const SUCCEEDED: PodExit = PodExit::Finished(Outcome::Succeeded);
pub const FAILED: PodExit = PodExit::Finished(Outcome::Failed);

pub struct Cluster {
    pub ledger: MemoryLedger,
    pub now: Timestamp,
    waiting: i64,
    finished: i64,
}

/// A pod with one card, one CPU and a grace period of 30 s, with a JSON merge patch applied.
pub fn pod(name: &str, patch: Value) -> Value {
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"containers": [container("1")]},
    });
    json_patch::merge(&mut pod, &patch);
    pod
}

pub fn container(cpu: &str) -> Value {
    json!({"name": "main", "image": "x", "resources": {"limits": {"cpu": cpu, names::GPU: "1"}}})
}

pub fn in_gang() -> Value {
    json!({"metadata": {"labels": {names::BINDING_LABEL: "gang"}}})
}

pub fn admit(manifest: &Value) -> Object {
    Intake::default().admit(manifest.to_string().as_bytes()).unwrap().unwrap()
}

pub fn template(manifest: &Value) -> PodTemplate {
    let object = admit(manifest);
    let (draft, manifest) = object.pod().unwrap();
    PodTemplate::new(&object.key.namespace, draft, 0, manifest.get())
}

pub fn node_info() -> NodeInfo {
    let card =
        |slot| DeviceInfo { id: format!("gpu-{slot}"), memory_mib: 1000, ..Default::default() };
    NodeInfo {
        capacity: [(names::CPU, 8000)].into_iter().collect(),
        devices: [(names::GPU.to_owned(), (0..4).map(card).collect())].into(),
        ..NodeInfo::default()
    }
}

pub fn joining(machine: &str, instance_id: Uuid) -> Report {
    Report {
        instance_id,
        machine: Some(machine.into()),
        info: Some(node_info()),
        ..Report::default()
    }
}

impl Cluster {
    pub fn new() -> Self {
        let now = Timestamp::from_millis(1_000_000);
        let mut cluster = Self { ledger: MemoryLedger::default(), now, waiting: 0, finished: 0 };
        let inventory =
            berth_model::node::Inventory { device_topology: None, ..node_info().inventory() };
        cluster.run(Command::UpdateUsage(UsageUpdate {
            nodes: vec![(PLAIN.into(), Some(inventory))],
            queues: vec![(names::DEFAULT_QUEUE.into(), QueueSpec::default())],
            ..UsageUpdate::default()
        }));
        cluster.run(Command::ReportNode { node: AGENT, report: &joining("machine", PROCESS) });
        cluster
    }

    /// With one pod, `a`, placed on `node`.
    pub fn with_pod_on(node: &str, patch: Value) -> Self {
        let mut cluster = Self::new();
        cluster.submit("a", patch);
        cluster.place("a", node);
        cluster
    }

    /// With `a` on the agent's node and `b` on the plain one, both of one gang.
    pub fn with_gang(min_member: u32, replace_within: Option<Duration>) -> Self {
        let mut cluster = Self::new();
        cluster.bind_gang(min_member, replace_within);
        cluster.submit("a", in_gang());
        cluster.submit("b", in_gang());
        let group = cluster.group(&[("a", AGENT), ("b", PLAIN)]);
        assert_eq!(cluster.commit(vec![group]), [true]);
        cluster
    }

    pub fn try_run(&mut self, command: Command) -> Result<Applied, Rejection> {
        let applied = self.ledger.run(command, self.now)?;
        self.recount(applied.journal.counts);
        Ok(applied)
    }

    pub fn run(&mut self, command: Command) -> Applied {
        self.try_run(command).unwrap()
    }

    pub fn recount(&mut self, counts: Counts) {
        self.waiting += counts.waiting;
        self.finished += counts.finished;
        let state = &self.ledger.state;
        let finished = state.pods().filter(|pod| pod.outcome.is_some()).count();
        let unplaced = state.pods().filter(|pod| state.allocation_of(pod.uid).is_none()).count();
        assert_eq!((self.waiting, self.finished), ((unplaced - finished) as i64, finished as i64));
        for (id, usage) in &state.usage.nodes {
            let mut counted = usage.without_pods();
            for allocation in state.allocations().filter(|row| row.placement.node == *id) {
                counted.add(&allocation.placement);
            }
            assert_eq!(counted, *usage);
        }
        for (name, usage) in &state.usage.queues {
            let mut counted = Amounts::default();
            for allocation in state.allocations().filter(|row| *row.queue == **name) {
                counted.add_all(&allocation.placement.charge(), 1);
            }
            assert_eq!(counted, usage.used, "queue {name}");
        }
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub fn set_queue(&mut self, name: &str, spec: QueueSpec) {
        let queues = vec![(name.to_owned(), spec)];
        self.run(Command::UpdateUsage(UsageUpdate { queues, ..UsageUpdate::default() }));
    }

    pub fn bind_gang(&mut self, min_member: u32, replace_within: Option<Duration>) {
        let queue = names::DEFAULT_QUEUE.to_owned();
        let spec = BindingSpec { queue, min_member, replace_within, ..BindingSpec::default() };
        self.ledger
            .insert_binding(Binding::new(BindingKey::new("default", "gang"), spec, None), None);
    }

    pub fn submit(&mut self, name: &str, patch: Value) {
        let template = Arc::new(template(&pod(name, patch)));
        self.run(Command::Submit(vec![Workload::Pod { name: name.into(), template, trace: None }]));
    }

    /// Submits the Job `j`, with these fields in its spec.
    pub fn submit_job(&mut self, mut spec: Value) {
        spec["template"] =
            json!({"spec": {"restartPolicy": "Never", "containers": [container("1")]}});
        let manifest = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec});
        let template = Arc::new(template(&manifest));
        let Spec::Job(spec) = admit(&manifest).spec else { unreachable!() };
        let progress = JobProgress::default();
        let job = JobRow {
            uid: JOB,
            name: "j".into(),
            spec: spec.into(),
            template,
            trace: None,
            progress,
        };
        self.run(Command::Submit(vec![Workload::Job(Box::new(job))]));
    }

    /// Finds a deleted pod too, while it has its allocation.
    pub fn run_of(&self, name: &str) -> RunId {
        let state = &self.ledger.state;
        if let Some(pod) = state.pods().find(|pod| pod.name == name) {
            return RunId { pod: pod.uid, attempt: pod.attempt };
        }
        let is_it = |state: &AllocationState| matches!(state, AllocationState::Deleted { name: Some(was), .. } if was == name);
        state.allocations().find(|allocation| is_it(&allocation.state)).expect(name).owner
    }

    pub fn uid(&self, name: &str) -> PodUid {
        self.run_of(name).pod
    }

    /// A plan for these pods on these nodes, made on the cluster as it is now.
    pub fn group(&self, pods: &[(&str, &str)]) -> PlannedGroup {
        let state = &self.ledger.state;
        let mut usage = state.usage.clone();
        let mut group = PlannedGroup::default();
        for (name, node) in pods {
            let uid = self.uid(name);
            let lane = &state.templates[&uid].lane;
            let node = state.node_ids[*node];
            let placement = Placement::on(node, &usage.nodes[&node], &lane.shape).unwrap();
            usage.record(&lane.queue, &placement);
            group.queue = lane.queue.as_str().into();
            group.meta = AllocationMeta { gang: lane.gang(), ..AllocationMeta::default() };
            let shape = lane.shape.clone();
            let member =
                Member { uid, lane: lane.id, shape, duration: None, evictions: 0, first_try: true };
            group.members.push((member, placement));
        }
        group
    }

    pub fn commit(&mut self, groups: Vec<PlannedGroup>) -> Vec<bool> {
        let state = &self.ledger.state;
        let known_pods = state.allocations().map(|allocation| allocation.owner.pod).collect();
        let plan = Plan { plan_version: state.plan_version, groups, known_pods, ..Plan::default() };
        self.run(Command::Commit(&plan)).accepted().to_vec()
    }

    pub fn place(&mut self, name: &str, node: &str) {
        assert_eq!(self.commit(vec![self.group(&[(name, node)])]), [true]);
    }

    pub fn evict(&mut self, name: &str) {
        self.run(Command::Evict {
            pods: vec![self.uid(name)],
            cause: EvictionCause::Returned,
            message: "",
        });
    }

    pub fn delete(&mut self, name: &str) {
        self.run(Command::Delete(vec![self.uid(name)]));
    }

    pub fn exit(&mut self, name: &str, exit: PodExit) -> Applied {
        self.run(Command::Exit(vec![(self.run_of(name), exit)]))
    }

    /// Gives whether the run should go on.
    pub fn report(&mut self, run: RunId, event: RunEvent) -> bool {
        self.run(Command::ReportRuns { node: AGENT, events: &[(run, event)] }).accepted()[0]
    }

    /// Each pod and its phase, by name. `#N` is its attempt, and a failure's reason is in brackets.
    pub fn pods(&self) -> String {
        let state = &self.ledger.state;
        let mut lines = Vec::new();
        for pod in state.pods() {
            let mut line = match state.phase_of(pod.uid).unwrap() {
                PodPhase::Finished(outcome) => format!("{} {outcome:?}", pod.name),
                phase => format!("{} {phase:?}", pod.name),
            };
            if pod.attempt > 0 {
                line += &format!(" #{}", pod.attempt);
            }
            if let Some((reason, _)) = &pod.failure {
                line += &format!(" ({reason})");
            }
            lines.push(line);
        }
        for allocation in state.allocations() {
            if let AllocationState::Deleted { name: Some(name), .. } = &allocation.state {
                lines.push(format!("{name} Deleted"));
            }
        }
        lines.sort();
        lines.join(", ")
    }
}
