//! The queues, classes and rules in force, which pods and placeholders are parsed with.

use berth_model::catalog::Catalog;
use berth_model::object::{Kind, Spec};
use berth_model::rule::Rule;
use berth_rules::RuleSet;

use super::View;

#[derive(Default)]
pub struct Policies {
    pub catalog: Catalog,
    pub rules: RuleSet,
    listed_rules: Vec<Rule>,
}

/// The parts of a catalog that a pod's shape or queue depends on.
fn affecting_pods(catalog: &Catalog) -> impl PartialEq {
    let queues = catalog
        .queues
        .iter()
        .filter(|(_, spec)| !(spec.flavors.is_empty() && spec.local_queues.is_empty()));
    (
        Vec::from_iter(queues.map(|(name, spec)| (name, &spec.flavors, &spec.local_queues))),
        &catalog.classes,
    )
}

impl View {
    /// Whether Kubernetes has a queue, a class or a rule that the ledger has yet to get.
    pub fn has_new_policies(&self) -> bool {
        self.catalog.changed.iter().any(|key| key.kind != Kind::QueueBinding)
    }

    /// Takes the ledger's, with Kubernetes' changes that are about to be stored. Running pods are
    /// stored first, and must already be charged to the right queues.
    pub fn set_policies(&mut self, mut catalog: Catalog, mut rules: Vec<Rule>) {
        for object in self.catalog.changed.iter().filter_map(|key| self.catalog.object(key)) {
            let name = object.key.name.clone();
            match &object.spec {
                Spec::Queue(queue) => drop(catalog.queues.insert(name, queue.clone())),
                Spec::PriorityClass(class) => drop(catalog.classes.insert(name, *class)),
                Spec::Rule(rule) => rules.push(rule.clone()),
                _ => {}
            }
        }
        if affecting_pods(&catalog) != affecting_pods(&self.policies.catalog) {
            let unfinished = self.pods.iter().filter(|(_, pod)| pod.outcome.is_none());
            self.changed.pods.extend(unfinished.map(|(uid, _)| *uid));
            let gangs = self.catalog.keys().filter(|key| key.kind == Kind::QueueBinding);
            self.catalog.changed.extend(gangs.cloned().collect::<Vec<_>>());
        }
        if rules != self.policies.listed_rules {
            self.owners.make_all_due();
        }
        self.policies =
            Policies { catalog, rules: RuleSet::new(rules.clone()), listed_rules: rules };
    }
}
