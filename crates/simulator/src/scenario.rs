//! A simulation's input, checked and with the rules run, as an `apply` would have it.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::changes::NodeState;
use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::job::JobProgress;
use berth_model::node::NodeId;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::pod::{Lane, PodDraft};
use berth_model::queue::{Binding, BindingKey};
use berth_model::snapshot::{Snapshot, SnapshotNode};
use berth_model::usage::NodeUsage;
use berth_model::{HashMap, HashSet, limits};
use berth_rules::RuleSet;

/// Over its whole length, the pods of Jobs included. Each is kept, to be listed at the end.
const PODS_MAX: u64 = 2_000_000;

/// A Pod or a Job.
pub(crate) struct Arrival {
    pub object: Object,
    pub priority: i32,
    pub lane: Arc<Lane>,
    /// Set for a Job that is under way at the start.
    pub progress: Option<JobProgress>,
}

impl Arrival {
    pub fn pod(&self) -> &PodDraft {
        self.object.pod().expect("only pods and jobs arrive").0
    }
}

pub struct Scenario {
    pub warnings: Vec<Warning>,
    /// With the input's queues and nodes in place of its own. Its rules, bindings and Jobs are taken out.
    pub(crate) start: Snapshot,
    pub(crate) bindings: BTreeMap<BindingKey, Binding>,
    /// The Jobs of the start, and then the input in order.
    pub(crate) arrivals: Vec<Arrival>,
    node_numbers: HashMap<String, usize>,
    lanes: HashMap<berth_model::pod::LaneId, Arc<Lane>>,
}

impl Scenario {
    pub fn new(objects: Vec<Object>) -> Result<Self, Refusal> {
        Self::on(Snapshot::default(), objects)
    }

    /// `objects` as if applied to a cluster. Pods and Jobs that it has already are left as they are.
    pub fn on(mut start: Snapshot, mut objects: Vec<Object>) -> Result<Self, Refusal> {
        start.catalog.extend(&objects)?;
        let new_rules = objects.iter().filter_map(|object| match &object.spec {
            Spec::Rule(rule) => Some(rule.clone()),
            _ => None,
        });
        let rules: BTreeMap<_, _> =
            start.rules.drain(..).chain(new_rules).map(|rule| (rule.reference(), rule)).collect();
        let rules = RuleSet::new(rules.into_values());
        let pod_key = |pod: &berth_model::snapshot::SnapshotPod| ObjectKey {
            kind: berth_model::object::Kind::Pod,
            namespace: start.lanes[pod.lane].namespace.clone(),
            name: pod.name.clone(),
        };
        let known: HashSet<ObjectKey> = start
            .pods
            .iter()
            .map(pod_key)
            .chain(start.jobs.iter().map(|job| job.key.clone()))
            .collect();
        objects.retain(|object| !known.contains(&object.key));

        let jobs = std::mem::take(&mut start.jobs);
        let mut scenario = Self {
            warnings: Vec::new(),
            bindings: start.bindings.drain(..).map(|own| (own.key.clone(), own)).collect(),
            arrivals: Vec::new(),
            node_numbers: start
                .nodes
                .iter()
                .enumerate()
                .map(|(at, node)| (node.name.clone(), at))
                .collect(),
            lanes: HashMap::default(),
            start,
        };
        for job in jobs {
            let manifest = job.spec.pod_manifest.clone();
            let object = Object { index: 0, key: job.key, manifest, spec: Spec::Job(job.spec) };
            scenario.arrive(object, job.priority, Some(job.progress));
        }
        let mut pods = 0;
        for object in objects {
            pods += match &object.spec {
                Spec::Job(job) => u64::from(job.completions),
                _ => u64::from(object.pod().is_some()),
            };
            if pods > PODS_MAX {
                let cause = format!("takes the simulation past its limit of {PODS_MAX} pods");
                return Err(FieldError::new("spec.completions", cause).of(object.index, &object.key));
            }
            scenario.add(object, &rules)?;
        }
        Ok(scenario)
    }

    fn add(&mut self, mut object: Object, rules: &RuleSet) -> Result<(), Refusal> {
        self.start.catalog.settle(&mut object);
        let refuse = |fault: FieldError| fault.of(object.index, &object.key);
        match &object.spec {
            Spec::Node(node) => {
                let (name, nodes) = (node.spec.name.clone(), &mut self.start.nodes);
                let at = *self.node_numbers.entry(name.clone()).or_insert_with(|| {
                    nodes.push(SnapshotNode { name, spec: None, book: NodeUsage::default() });
                    nodes.len() - 1
                });
                nodes[at].spec = Some(Arc::new(node.spec.clone()));
                nodes[at].book.restate(&node.inventory());
            }
            Spec::Binding(spec) => {
                let key = BindingKey::new(&object.key.namespace, &object.key.name);
                let priority = self.start.catalog.binding_priority(spec).map_err(refuse)?;
                let binding = self.bindings.entry(key.clone()).or_insert(Binding::new(
                    key,
                    spec.clone(),
                    None,
                ));
                (binding.spec, binding.priority) = (spec.clone(), priority);
            }
            Spec::Job(job) => {
                if let Some(binding) = &job.binding {
                    self.start.catalog.check_job_binding(&binding.spec).map_err(refuse)?;
                    let key = BindingKey::new(&object.key.namespace, &binding.name);
                    let made = Binding::new(key.clone(), binding.spec.clone(), None);
                    self.bindings.entry(key).or_insert(made);
                }
            }
            Spec::Pod(_) | Spec::Queue(_) | Spec::PriorityClass(_) | Spec::Rule(_) => {}
        }

        let Some((pod, _)) = object.pod() else { return Ok(()) };
        let priority =
            self.start.catalog.pod_priority(pod).map_err(|fault| object.pod_error(fault))?;
        let doubt = self
            .start
            .catalog
            .warning_for(&object.key.namespace, pod)
            .filter(|_| self.warnings.len() < limits::WARNINGS);
        self.warnings.extend(doubt.map(|doubt| object.pod_error(doubt)));
        if let Some((assigned, pod)) = berth_rules::assign(rules, &object)?.zip(object.pod_mut()) {
            assigned.apply_to(pod);
        }
        // The rules have made the shape anew.
        self.start.catalog.settle(&mut object);
        self.arrive(object, priority, None);
        Ok(())
    }

    fn arrive(&mut self, object: Object, priority: i32, progress: Option<JobProgress>) {
        let lane = object.pod().expect("only pods and jobs arrive").0.lane(&object.key.namespace);
        let lane = self.lanes.entry(lane.id).or_insert_with(|| Arc::new(lane)).clone();
        self.arrivals.push(Arrival { object, priority, lane, progress });
    }

    /// Those that pods can be placed on, with nothing on them.
    pub(crate) fn empty_nodes(&self) -> Vec<NodeState> {
        let state = |(at, node): (usize, &SnapshotNode)| {
            Some(NodeState {
                id: NodeId(at as i64),
                spec: node.spec.clone()?,
                book: node.book.without_pods(),
            })
        };
        self.start.nodes.iter().enumerate().filter_map(state).collect()
    }

    /// How many pods there will be if every Job runs to its end.
    pub fn pods(&self) -> u64 {
        let pods = |arrival: &Arrival| match &arrival.object.spec {
            Spec::Job(job) if job.width() == 0 => 0,
            Spec::Job(job) => job.completions.into(),
            _ => 1,
        };
        self.arrivals.iter().map(pods).sum::<u64>() + self.start.pods.len() as u64
    }
}
