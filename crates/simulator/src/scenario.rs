//! A simulation's input, checked and with the rules applied, as an `apply` would leave it.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_lifecycle::pod::PodTemplate;
use berth_model::advance::AdvanceReservation;
use berth_model::calendar::Calendar;
use berth_model::changes::NodeState;
use berth_model::constraints::Platform;
use berth_model::dra::PodClaims;
use berth_model::error::{FieldError, Refusal, Warning};
use berth_model::job::JobProgress;
use berth_model::node::NodeId;
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::pod::{Lane, LaneCache, PodDraft};
use berth_model::queue::{Binding, BindingKey};
use berth_model::shape::Shape;
use berth_model::snapshot::{Snapshot, SnapshotNode, SnapshotPod};
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_model::{HashMap, HashSet, limits};
use berth_rules::RuleSet;

/// The most pods in one simulation, those of Jobs included. Every pod is kept, to be listed at the
/// end.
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

    pub fn template(&self) -> PodTemplate {
        PodTemplate::without_source(self.lane.clone(), self.pod(), self.priority)
    }
}

pub struct Scenario {
    pub warnings: Vec<Warning>,
    /// The starting cluster, with the input's queues and nodes applied. Its rules, bindings and
    /// Jobs have been moved out.
    pub(crate) start: Snapshot,
    pub(crate) bindings: BTreeMap<BindingKey, Binding>,
    /// The starting cluster's Jobs, and then the input's Pods and Jobs in order.
    pub(crate) arrivals: Vec<Arrival>,
    node_numbers: HashMap<String, usize>,
    lanes: LaneCache,
    estimated_claims: HashMap<Arc<PodClaims>, Arc<PodClaims>>,
    has_kubernetes_nodes: bool,
}

/// In thousandths of a GPU.
pub(crate) fn demand(shape: &Shape) -> u64 {
    shape.gpu_milli() as u64
}

/// Whether a pod is written for a scheduler on Kubernetes: Berth, or one that Berth stands in for.
fn names_scheduler(object: &Object) -> bool {
    let manifest = object.pod().map(|(_, manifest)| manifest.get()).unwrap_or_default();
    let manifest: serde_json::Value = serde_json::from_str(manifest).unwrap_or_default();
    !["", "default-scheduler"].contains(&berth_manifest::text(&manifest["spec"]["schedulerName"]))
}

impl Scenario {
    pub fn new(objects: Vec<Object>) -> Result<Self, Refusal> {
        Self::on(Snapshot::default(), objects)
    }

    /// Applies `objects` to a cluster. Pods and Jobs that the cluster has already are left
    /// unchanged.
    pub fn on(mut start: Snapshot, mut objects: Vec<Object>) -> Result<Self, Refusal> {
        start.catalog.extend(&objects)?;
        let new_rules = objects.iter().filter_map(|object| match &object.spec {
            Spec::Rule(rule) => Some(rule.clone()),
            _ => None,
        });
        let rules: BTreeMap<_, _> =
            start.rules.drain(..).chain(new_rules).map(|rule| (rule.reference(), rule)).collect();
        let rules = RuleSet::new(rules.into_values());
        let pod_key = |pod: &SnapshotPod| ObjectKey {
            kind: Kind::Pod,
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
        // A pod gets the defaults and flavors of its binding's queue, wherever the binding stands.
        // A reservation is checked against all the nodes.
        objects.sort_by_key(|object| {
            (object.key.kind != Kind::QueueBinding, object.key.kind == Kind::Reservation)
        });

        let jobs = std::mem::take(&mut start.jobs);
        let mut scenario = Self {
            warnings: Vec::new(),
            bindings: start
                .bindings
                .drain(..)
                .map(|binding| (binding.key.clone(), binding))
                .collect(),
            arrivals: Vec::new(),
            node_numbers: start
                .nodes
                .iter()
                .enumerate()
                .map(|(at, node)| (node.name.clone(), at))
                .collect(),
            lanes: LaneCache::default(),
            estimated_claims: HashMap::default(),
            has_kubernetes_nodes: (start.nodes.iter())
                .any(|node| node.spec.as_ref().is_some_and(|spec| spec.is_mirrored())),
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
                return Err(
                    FieldError::new("spec.completions", cause).in_object(object.index, &object.key)
                );
            }
            scenario.add(object, &rules)?;
        }
        Ok(scenario)
    }

    fn add(&mut self, mut object: Object, rules: &RuleSet) -> Result<(), Refusal> {
        self.start.catalog.resolve_local_queue(&mut object);
        self.start.catalog.apply_preemption_policy(&mut object);
        let refuse = |error: FieldError| error.in_object(object.index, &object.key);
        match &object.spec {
            Spec::Node(node) => {
                let name = node.spec.name.clone();
                let nodes = &mut self.start.nodes;
                let at = *self.node_numbers.entry(name.clone()).or_insert_with(|| {
                    nodes.push(SnapshotNode { name, spec: None, usage: NodeUsage::default() });
                    nodes.len() - 1
                });
                nodes[at].spec = Some(Arc::new(node.spec.clone()));
                nodes[at].usage.set_inventory(&node.inventory());
            }
            Spec::Reservation(reservation) => {
                let mut reservation = reservation.clone();
                if std::mem::take(&mut reservation.is_start_relative) {
                    reservation.start = self.start.now + reservation.start.since(Timestamp::ZERO);
                } else if self.start.now == Timestamp::ZERO {
                    return Err(refuse(FieldError::new(
                        "spec.start",
                        "is a date, and a simulation has no calendar; write how long after its start, such as 1h",
                    )));
                }
                self.book(reservation).map_err(refuse)?;
            }
            Spec::Binding(spec) => {
                let key = BindingKey::new(&object.key.namespace, &object.key.name);
                let priority = self.start.catalog.binding_priority(spec).map_err(refuse)?;
                let binding = self.bindings.entry(key.clone()).or_insert(Binding::new(
                    key,
                    spec.clone(),
                    None,
                ));
                binding.spec = spec.clone();
                binding.priority = priority;
            }
            Spec::Job(job) => {
                if let Some(binding) = &job.binding {
                    self.start.catalog.check_job_binding(&binding.spec).map_err(refuse)?;
                    let key = BindingKey::new(&object.key.namespace, &binding.name);
                    let made = Binding::new(key.clone(), binding.spec.clone(), None);
                    self.bindings.entry(key).or_insert(made);
                }
            }
            Spec::Pod(_)
            | Spec::Queue(_)
            | Spec::PriorityClass(_)
            | Spec::Rule(_)
            | Spec::Data(_) => {}
        }

        let Some((pod, _)) = object.pod() else { return Ok(()) };
        let priority =
            self.start.catalog.pod_priority(pod).map_err(|error| object.pod_error(error))?;
        let warning = self
            .start
            .catalog
            .warning_for(&object.key.namespace, pod)
            .filter(|_| self.warnings.len() < limits::WARNINGS);
        self.warnings.extend(warning.map(|warning| object.pod_error(warning)));
        if let Some((assigned, pod)) = berth_rules::assign(rules, &object)?.zip(object.pod_mut()) {
            assigned.apply_to(pod);
        }
        let queue = self.queue_of(&object).to_owned();
        berth_manifest::apply_queue_defaults(
            &mut object,
            &queue,
            self.start.catalog.pod_defaults(&queue),
        )?;
        let is_for_kubernetes = self.has_kubernetes_nodes && names_scheduler(&object);
        if let Some(pod) = object.pod_mut() {
            if is_for_kubernetes && let Some(claims) = pod.shape.claims.clone() {
                Arc::make_mut(&mut pod.shape).claims = Some(self.estimated(claims));
            }
            self.start.catalog.apply_flavors(&queue, pod);
            if is_for_kubernetes {
                let constraints = &mut Arc::make_mut(&mut pod.shape).constraints;
                Arc::make_mut(constraints).platform = Platform::Kubernetes;
            }
        }
        // A rule may have rebuilt the shape, without the priority class's policy.
        self.start.catalog.apply_preemption_policy(&mut object);
        self.arrive(object, priority, None);
        Ok(())
    }

    /// The input does not have the running cluster's devices, on which a claim's charge depends.
    fn estimated(&mut self, claims: Arc<PodClaims>) -> Arc<PodClaims> {
        let nodes = self.start.nodes.iter().filter_map(|node| node.usage.devices.as_deref());
        let known = self.estimated_claims.entry(claims);
        known.or_insert_with_key(|it| Arc::new(it.estimated_on(&Vec::from_iter(nodes)))).clone()
    }

    fn book(&mut self, reservation: AdvanceReservation) -> Result<(), FieldError> {
        self.start.advance_reservations.retain(|other| other.name != reservation.name);
        let nodes = self.empty_nodes();
        let start = &self.start;
        let allocations = start.pods.iter().filter_map(|pod| pod.allocation.as_deref());
        let calendar = Calendar::new(
            &nodes,
            allocations,
            start.reservations.iter().map(Arc::as_ref),
            start.now,
        );
        calendar.admit(&start.catalog, &start.advance_reservations, &reservation)?;
        self.start.advance_reservations.push(reservation);
        Ok(())
    }

    fn queue_of<'a>(&'a self, object: &'a Object) -> &'a str {
        let (pod, _) = object.pod().expect("only pods and jobs arrive");
        let binding = pod
            .binding()
            .and_then(|name| self.bindings.get(&BindingKey::new(&object.key.namespace, name)));
        binding.map_or(pod.queue(), |binding| &binding.spec.queue)
    }

    fn arrive(&mut self, object: Object, priority: i32, progress: Option<JobProgress>) {
        let (pod, _) = object.pod().expect("only pods and jobs arrive");
        let lane = self.lanes.lane_of(&object.key.namespace, pod);
        self.arrivals.push(Arrival { object, priority, lane, progress });
    }

    /// The nodes that pods can be placed on, with nothing allocated.
    pub(crate) fn empty_nodes(&self) -> Vec<NodeState> {
        let state = |(at, node): (usize, &SnapshotNode)| {
            Some(NodeState {
                id: NodeId(at as i64),
                spec: node.spec.clone()?,
                usage: node.usage.without_pods(),
            })
        };
        self.start.nodes.iter().enumerate().filter_map(state).collect()
    }

    /// How many pods there will be if every Job runs to its end.
    pub fn pods(&self) -> u64 {
        let pods = |arrival: &Arrival| match &arrival.object.spec {
            Spec::Job(job) if job.max_active() == 0 => 0,
            Spec::Job(job) => job.completions.into(),
            _ => 1,
        };
        self.arrivals.iter().map(pods).sum::<u64>() + self.start.pods.len() as u64
    }
}
