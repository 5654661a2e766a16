//! Tells the pods and Jobs that wait for other jobs when those have ended.

use berth_lifecycle::Command;
use berth_lifecycle::command::EndedDependency;
use berth_lifecycle::pod::WorkloadId;
use berth_model::HashMap;
use berth_model::gates::Gates;
use berth_model::object::Spec;
use berth_model::pod::Outcome;

use super::World;
use crate::scenario::Scenario;

/// A namespace, and the name of a pod, a Job or a gang.
type JobName = (String, String);

/// A job that others wait for.
#[derive(Default)]
struct Target {
    /// How many of the scenario's arrivals belong to it, and have yet to end.
    unfinished: usize,
    /// Set once one of them has ended.
    outcome: Option<Outcome>,
    dependents: Vec<WorkloadId>,
}

#[derive(Default)]
pub struct Dependencies {
    targets: HashMap<JobName, Target>,
    /// By position in the scenario's arrivals.
    targets_of_arrivals: HashMap<usize, Vec<JobName>>,
    due: Vec<EndedDependency>,
}

impl Dependencies {
    pub fn new(scenario: &Scenario) -> Self {
        let mut all = Self::default();
        for arrival in &scenario.arrivals {
            let gates = match &arrival.object.spec {
                Spec::Job(job) => &job.gates,
                _ => &arrival.pod().gates,
            };
            for dependency in &gates.dependencies {
                let name = (arrival.object.key.namespace.clone(), dependency.name.clone());
                all.targets.entry(name).or_default();
            }
        }
        if all.targets.is_empty() {
            return all;
        }
        for (source, arrival) in scenario.arrivals.iter().enumerate() {
            let key = &arrival.object.key;
            let gang =
                arrival.pod().binding().filter(|_| matches!(arrival.object.spec, Spec::Pod(_)));
            for name in gang.into_iter().chain([key.name.as_str()]) {
                let name = (key.namespace.clone(), name.to_owned());
                if let Some(target) = all.targets.get_mut(&name) {
                    target.unfinished += 1;
                    all.targets_of_arrivals.entry(source).or_default().push(name);
                }
            }
        }
        all
    }

    pub fn record_submission(&mut self, dependent: WorkloadId, namespace: &str, gates: &Gates) {
        for dependency in &gates.dependencies {
            let name = (namespace.to_owned(), dependency.name.clone());
            self.targets.entry(name.clone()).or_default().dependents.push(dependent);
            self.release_if_ended(&name);
        }
    }

    pub fn record_end(&mut self, source: usize, outcome: Outcome) {
        for name in self.targets_of_arrivals.remove(&source).unwrap_or_default() {
            let target = self.targets.entry(name.clone()).or_default();
            target.unfinished -= 1;
            if target.outcome != Some(Outcome::Failed) {
                target.outcome = Some(outcome);
            }
            self.release_if_ended(&name);
        }
    }

    fn release_if_ended(&mut self, name: &JobName) {
        let Some(target) = self.targets.get_mut(name) else { return };
        if target.unfinished == 0 && target.outcome.is_some() {
            let outcome = target.outcome;
            let ended = |dependent| EndedDependency { dependent, name: name.1.clone(), outcome };
            self.due.extend(target.dependents.drain(..).map(ended));
        }
    }
}

impl World<'_> {
    /// A job that fails for a dependency may be the dependency of others.
    pub(super) fn end_due_dependencies(&mut self) {
        while !self.dependencies.due.is_empty() {
            let due = std::mem::take(&mut self.dependencies.due);
            let deltas = self.apply(Command::EndDependencies(due));
            self.record_deltas(deltas, Vec::new());
        }
    }
}
