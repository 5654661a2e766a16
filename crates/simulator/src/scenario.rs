//! A simulation's input, checked and with the rules run, as an `apply` would have it.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::{
    Binding, BindingKey, Catalog, Fault, NodeBook, NodeId, NodeState, Object, PodDraft, Refusal,
    Spec, Warning, limits,
};
use berth_rules::RuleSet;

/// Over its whole length, the pods of Jobs included. Each is kept, to be listed at the end.
const PODS_MAX: u64 = 2_000_000;

/// A Pod or a Job.
pub(crate) struct Arrival {
    pub object: Object,
    pub priority: i32,
}

impl Arrival {
    pub fn pod(&self) -> &PodDraft {
        self.object.pod().expect("only pods and jobs arrive").0
    }
}

pub struct Scenario {
    pub warnings: Vec<Warning>,
    pub(crate) catalog: Catalog,
    pub(crate) nodes: Vec<NodeState>,
    pub(crate) bindings: BTreeMap<BindingKey, Binding>,
    /// In the order of the input.
    pub(crate) arrivals: Vec<Arrival>,
}

impl Scenario {
    pub fn new(objects: Vec<Object>) -> Result<Self, Refusal> {
        let mut catalog = Catalog::default();
        catalog.extend(&objects)?;
        let rules = RuleSet::new(objects.iter().filter_map(|object| match &object.spec {
            Spec::Rule(rule) => Some(rule.clone()),
            _ => None,
        }));
        let mut scenario = Self {
            warnings: Vec::new(),
            catalog,
            nodes: Vec::new(),
            bindings: BTreeMap::new(),
            arrivals: Vec::new(),
        };
        let mut pods = 0;
        for object in objects {
            pods += match &object.spec {
                Spec::Job(job) => u64::from(job.completions),
                _ => u64::from(object.pod().is_some()),
            };
            if pods > PODS_MAX {
                let cause = format!("takes the simulation past its limit of {PODS_MAX} pods");
                return Err(Fault::new("spec.completions", cause).of(object.index, &object.key));
            }
            scenario.add(object, &rules)?;
        }
        Ok(scenario)
    }

    fn add(&mut self, mut object: Object, rules: &RuleSet) -> Result<(), Refusal> {
        let refuse = |fault: Fault| fault.of(object.index, &object.key);
        match &object.spec {
            Spec::Node(node) => {
                let mut book = NodeBook::default();
                book.restate(&node.inventory());
                self.nodes.push(NodeState {
                    id: NodeId(self.nodes.len() as i64),
                    spec: Arc::new(node.spec.clone()),
                    book,
                });
            }
            Spec::Binding(spec) => {
                let key = BindingKey::new(&object.key.namespace, &object.key.name);
                let priority = self.catalog.binding_priority(spec).map_err(refuse)?;
                self.bindings.insert(
                    key.clone(),
                    Binding { key, spec: spec.clone(), priority, job_succeeded: 0 },
                );
            }
            Spec::Job(job) => {
                if let Some(binding) = &job.binding {
                    self.catalog.check_job_binding(&binding.spec).map_err(refuse)?;
                    let key = BindingKey::new(&object.key.namespace, &binding.name);
                    let made = Binding {
                        key: key.clone(),
                        spec: binding.spec.clone(),
                        priority: None,
                        job_succeeded: 0,
                    };
                    self.bindings.entry(key).or_insert(made);
                }
            }
            Spec::Pod(_) | Spec::Queue(_) | Spec::PriorityClass(_) | Spec::Rule(_) => {}
        }

        let Some((pod, _)) = object.pod() else { return Ok(()) };
        let priority = self.catalog.pod_priority(pod).map_err(|fault| object.pod_fault(fault))?;
        let doubt = self
            .catalog
            .doubt_about(&object.key.namespace, pod)
            .filter(|_| self.warnings.len() < limits::WARNINGS);
        self.warnings.extend(doubt.map(|doubt| object.pod_fault(doubt)));
        if let Some((assigned, pod)) =
            berth_pod_assignment::assign(rules, &object)?.zip(object.pod_mut())
        {
            assigned.apply_to(pod);
        }
        self.arrivals.push(Arrival { object, priority });
        Ok(())
    }

    /// How many pods there will be if every Job runs to its end.
    pub fn pods(&self) -> u64 {
        let pods = |arrival: &Arrival| match &arrival.object.spec {
            Spec::Job(job) if job.width() == 0 => 0,
            Spec::Job(job) => job.completions.into(),
            _ => 1,
        };
        self.arrivals.iter().map(pods).sum()
    }
}
