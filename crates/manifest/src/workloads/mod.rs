//! Workloads: the objects whose controllers create pods, read by a table of their kinds.

mod kinds;
mod pod_sets;
mod state;
mod train_job;

use std::borrow::Cow;
use std::collections::BTreeMap;

use berth_model::error::FieldError;
use berth_model::job::ImpliedBinding;
use berth_model::labels::Labels;
use berth_model::{limits, names};
use serde_json::{Value, json};

use self::kinds::GangPolicy;
pub use self::kinds::{WorkloadKind, WorkloadKinds};
pub use self::pod_sets::PodSet;
use self::pod_sets::Scope;
use crate::conventions::Metadata;
use crate::gang::{self, Gang, annotation_field};
use crate::json::{labels_in, text};
use crate::related::RelatedObjects;

const GANG_ANNOTATIONS: [&str; 4] =
    [names::MIN_MEMBER, names::REQUIRED_TOPOLOGY, names::PREFERRED_TOPOLOGY, names::REPLACE_WITHIN];

fn namespace_of(object: &Value) -> &str {
    let given = object["metadata"]["namespace"].as_str();
    given.filter(|namespace| !namespace.is_empty()).unwrap_or(names::DEFAULT_NAMESPACE)
}

/// What a workload is read from.
pub struct WorkloadSource<'a> {
    pub kind: &'a WorkloadKind,
    pub object: &'a Value,
    /// The object with the pod templates, which is nearly always the same.
    templates: Cow<'a, Value>,
    /// Room can be booked for the workload before it has pods.
    pub can_suspend: bool,
}

pub struct Workload<'a> {
    pub source: &'a WorkloadSource<'a>,
    pub pod_sets: Vec<PodSet<'a>>,
    /// What the pods inherit, with the queue resolved.
    pub metadata: Metadata,
    /// The workload or one of its templates names a queue.
    pub names_queue: bool,
    /// A template names a gang, so the workload's QueueBinding is not used.
    pub names_gang: bool,
    /// For each pod set, how many of its pods must start together.
    pub minimums: Vec<u32>,
    pub warnings: Vec<FieldError>,
    /// `None` if the pods have no QueueBinding.
    gang: Option<Gang>,
    /// Without this, any pods may make up the sum of `minimums`.
    has_role_minimums: bool,
}

impl<'a> WorkloadSource<'a> {
    /// `child` is the object of the row's `podSetsIn`, if it has been created.
    pub fn new(
        kind: &'a WorkloadKind,
        object: &'a Value,
        child: Option<&'a Value>,
        related: &RelatedObjects,
    ) -> Result<Self, FieldError> {
        let templates = match child {
            Some(child) => Cow::Borrowed(child),
            None if kind.kind == "TrainJob" => Cow::Owned(train_job::job_set(object, related)?),
            None => Cow::Borrowed(object),
        };
        let can_suspend = kind.can_suspend(object);
        Ok(Self { kind, object, templates, can_suspend })
    }

    /// For an owner whose kind has no row.
    pub fn unlisted(object: &'a Value) -> Self {
        Self {
            kind: WorkloadKind::unlisted(),
            object,
            templates: Cow::Borrowed(object),
            can_suspend: false,
        }
    }

    /// `above` is what the workload inherits from its own owners.
    pub fn read(
        &'a self,
        above: &Metadata,
        related: &RelatedObjects,
    ) -> Result<Workload<'a>, FieldError> {
        let mut metadata = self.metadata()?;
        let has_queue_itself = metadata.queue().is_some();
        let pod_sets = pod_sets::read(&self.kind.pod_sets, &self.templates)?;
        let of_sets = pod_sets.iter().flat_map(|set| [set.owner, set.template]);
        let templates: Vec<Metadata> =
            of_sets.filter_map(|object| Metadata::of(object).ok()).collect();

        let named = [&metadata].into_iter().chain(&templates).chain([above]).find_map(|source| {
            related.cluster_queue(self.namespace(), source).or(source.queue().map(str::to_owned))
        });
        if let Some(queue) = &named {
            metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue.clone());
        }
        metadata.inherit(above);
        let names_gang =
            templates.iter().chain([&metadata]).any(|source| source.binding().is_some());
        let mut workload = Workload {
            source: self,
            minimums: Vec::new(),
            pod_sets,
            names_queue: named.is_some(),
            names_gang,
            warnings: std::mem::take(&mut metadata.warnings),
            metadata,
            gang: None,
            has_role_minimums: false,
        };
        workload.form_gang(has_queue_itself, &templates, related)?;
        Ok(workload)
    }

    fn metadata(&self) -> Result<Metadata, FieldError> {
        let scope = Scope::of(self.object);
        let mut metadata = Metadata::of(self.object)?;
        if let Some(queue) = scope.text(&self.kind.queue).filter(|_| metadata.queue().is_none()) {
            metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue.to_owned());
        }
        if let Some(class) = scope.text(&self.kind.priority_class_name) {
            metadata.priority_class.get_or_insert_with(|| (class.to_owned(), None));
        }
        metadata.unsupported.extend(scope.any(&self.kind.unsupported_if));
        metadata.is_service = self.kind.kind == "Deployment";
        Ok(metadata)
    }

    pub fn namespace(&self) -> &'a str {
        namespace_of(self.object)
    }

    pub fn name(&self) -> &'a str {
        text(&self.object["metadata"]["name"])
    }
}

impl Workload<'_> {
    /// Decides whether the pods start together, and how many of each pod set.
    fn form_gang(
        &mut self,
        has_queue_itself: bool,
        templates: &[Metadata],
        related: &RelatedObjects,
    ) -> Result<(), FieldError> {
        let kind = self.source.kind;
        let scope = Scope::of(self.source.object);
        let mut annotations = self.metadata.annotations.clone();
        let is_listed = !kind.kind.is_empty();
        let (is_gang, is_whole) = match kind.gang {
            GangPolicy::Always => (true, true),
            GangPolicy::WithQueue => {
                (has_queue_itself, has_queue_itself && !self.metadata.has_independent_pods)
            }
            GangPolicy::WithMinimum => {
                let is_whole = !kind.gang_if.is_empty() && scope.all(&kind.gang_if);
                (is_whole || (is_listed && annotations.contains_key(names::MIN_MEMBER)), is_whole)
            }
        };
        let is_gang = is_gang || self.metadata.declares_gang;
        if is_gang {
            inherit_topology(&mut annotations, templates)?;
        } else {
            self.drop_gang_annotations(&mut annotations)?;
        }

        let counts = self.pod_sets.iter().map(|set| set.count);
        let pods = if is_listed { counts.fold(0, u32::saturating_add) } else { u32::MAX };
        let total = match annotations.get(names::MIN_MEMBER) {
            // A Deployment may be scaled below its minimum.
            Some(text) if kind.gang == GangPolicy::WithMinimum => {
                Some(gang::min_member(text, u32::MAX)?.min(pods))
            }
            Some(text) => Some(gang::min_member(text, pods)?),
            None if is_whole => scope.count(&kind.minimum)?,
            None => Some(1),
        };
        self.split_minimum(total);
        if !is_listed {
            self.minimums = vec![total.unwrap_or(1)];
        }
        let minimum = self.minimums.iter().copied().fold(0, u32::saturating_add);
        if minimum > limits::GANG_MEMBERS {
            let field = if kind.is_batch_job() { "spec.parallelism" } else { "spec" };
            let cause = format!(
                "makes a gang of {minimum}, and the limit is {}; set the annotation {}",
                limits::GANG_MEMBERS,
                names::MIN_MEMBER
            );
            return Err(FieldError::new(field, cause));
        }
        // Pods that start independently still get a QueueBinding for a strategy to count them by.
        if is_gang || annotations.keys().any(|key| key.starts_with(names::STRATEGY)) {
            let of_namespace = related.queue_of_namespace(self.source.namespace());
            let queue = self
                .metadata
                .queue()
                .or(of_namespace.as_deref())
                .or(related.default_queue.as_deref());
            self.gang =
                Some(Gang::new(queue.unwrap_or(names::DEFAULT_QUEUE), &annotations, related)?);
        }
        Ok(())
    }

    fn drop_gang_annotations(&mut self, annotations: &mut Labels) -> Result<(), FieldError> {
        let (remedy, rule) = match self.source.kind.gang {
            GangPolicy::WithQueue => (
                format!("label the Job with {}", names::QUEUE_LABEL),
                format!("only a Job with the label {} is a gang", names::QUEUE_LABEL),
            ),
            _ => (
                format!("set the annotation {}", names::MIN_MEMBER),
                "its pods are no gang".to_owned(),
            ),
        };
        for key in GANG_ANNOTATIONS {
            if annotations.remove(key).is_none() {
                continue;
            }
            // Running the pods anywhere would ignore a hard constraint.
            if key == names::REQUIRED_TOPOLOGY {
                return Err(FieldError::new(
                    annotation_field(key),
                    format!("needs a gang: {remedy}"),
                ));
            }
            self.warnings
                .push(FieldError::new(annotation_field(key), format!("has no effect: {rule}")));
        }
        Ok(())
    }

    /// As in Volcano, a `total` below the sum of the pod sets' minimums replaces them all.
    fn split_minimum(&mut self, total: Option<u32>) {
        let of_set = |set: &PodSet| set.minimum.unwrap_or(set.remaining).min(set.remaining);
        self.minimums = self.pod_sets.iter().map(of_set).collect();
        let sum = self.minimums.iter().copied().fold(0, u32::saturating_add);
        self.has_role_minimums = self.pod_sets.len() > 1 && total.is_none_or(|total| total >= sum);
        let Some(total) = total else { return };
        if total < sum {
            self.minimums.fill(0);
        }
        let mut left = if total < sum { total } else { total - sum };
        for (minimum, set) in self.minimums.iter_mut().zip(&self.pod_sets) {
            let more = left.min(set.remaining - *minimum);
            *minimum += more;
            left -= more;
        }
    }

    pub fn group_count(&self) -> Result<u32, FieldError> {
        let count = self.source.kind.groups.as_ref().map(|groups| &groups.count);
        Ok(Scope::of(self.source.object).count(count)?.unwrap_or(1))
    }

    /// The pod set of a pod with these labels. `None` for a helper, such as a RayJob's submitter.
    pub fn pod_set_of(&self, labels: &Value) -> Option<usize> {
        let Some(key) = &self.source.kind.role_label else { return Some(0) };
        let value = labels[key].as_str()?;
        let is_of =
            |set: &PodSet| set.role_value == "*" || set.role_value.eq_ignore_ascii_case(value);
        self.pod_sets.iter().position(is_of)
    }

    pub fn group_of<'l>(&self, labels: &'l Value) -> Option<&'l str> {
        labels[&self.source.kind.groups.as_ref()?.label].as_str()
    }

    /// The scheduler that each pod set asks for.
    pub fn scheduler_names(&self) -> impl Iterator<Item = &str> {
        let of_workload = Scope::of(self.source.object).text(&self.source.kind.scheduler_name);
        let of_sets =
            self.pod_sets.iter().map(|set| set.template["spec"]["schedulerName"].as_str());
        of_sets.map(move |name| name.or(of_workload).unwrap_or_default())
    }

    /// With no room booked for them, pods that start later are a gang of their own: the others
    /// would wait for them for ever.
    fn stands_apart(&self, position: usize) -> bool {
        !self.source.can_suspend && self.pod_sets.get(position).is_some_and(|set| set.starts_later)
    }

    /// The QueueBinding of the pods of one pod set, in one of the workload's groups.
    pub fn binding(&self, position: usize, group: Option<&str>) -> Option<ImpliedBinding> {
        let gang = self.gang.as_ref()?;
        let is_apart = self.stands_apart(position);
        let members = self.minimums.iter().enumerate();
        let members = members
            .filter(|(at, _)| if is_apart { *at == position } else { !self.stands_apart(*at) });
        let members: Vec<(usize, u32)> = members.map(|(at, minimum)| (at, *minimum)).collect();
        let mut min_per_role = BTreeMap::new();
        if self.has_role_minimums && members.len() > 1 {
            for (at, minimum) in &members {
                let set = &self.pod_sets[*at];
                let minimum = set.minimum.unwrap_or(*minimum).min(*minimum);
                if minimum > 0 {
                    *min_per_role.entry(set.role.clone()).or_default() += minimum;
                }
            }
        }
        let prefix = match self.source.kind {
            kind if kind.is_batch_job() || kind.kind.is_empty() => "queuebinding".to_owned(),
            kind => kind.kind.to_lowercase(),
        };
        let role = is_apart.then(|| self.pod_sets[position].role.as_str());
        let parts = [prefix.as_str(), self.source.name()].into_iter().chain(group).chain(role);
        let name = crate::conventions::gang_name(&Vec::from_iter(parts).join("-"));
        let min_member = members.iter().map(|(_, minimum)| minimum).sum::<u32>().max(1);
        Some(gang.binding(
            self.source.namespace(),
            name,
            min_member,
            min_per_role,
            Some(self.source.object),
        ))
    }

    /// What the pods of one pod set inherit, and their QueueBinding.
    pub fn membership(
        &self,
        position: Option<usize>,
        group: Option<&str>,
    ) -> (Metadata, Option<ImpliedBinding>) {
        let mut metadata = self.metadata.clone();
        let binding = position.and_then(|position| self.binding(position, group));
        if let Some(binding) = &binding {
            metadata.labels.entry(names::BINDING_LABEL.to_owned()).or_insert(binding.name.clone());
        }
        if let Some(set) =
            position.and_then(|at| self.pod_sets.get(at)).filter(|_| self.pod_sets.len() > 1)
        {
            metadata.labels.insert(names::ROLE_LABEL.to_owned(), set.role.clone());
        }
        (metadata, binding)
    }

    /// A pod as the controller would create it, as far as scheduling can tell.
    pub fn pod(&self, position: usize, name: &str) -> Result<Value, FieldError> {
        let kind = self.source.kind;
        let set = &self.pod_sets[position];
        if !set.template["spec"].is_object() {
            return Err(FieldError::new("spec", "is required").under(&set.field));
        }
        let given = |field: &str| {
            let mut all = labels_in(&set.template["metadata"][field]);
            let of_owner = labels_in(&set.owner["metadata"][field]).into_iter();
            for (key, value) in of_owner.filter(|(key, _)| key.starts_with("berth.dev/")) {
                all.entry(key).or_insert(value);
            }
            all
        };
        let mut labels = given("labels");
        if let Some(key) = &kind.name_label {
            labels.insert(key.clone(), self.source.name().to_owned());
        }
        if let Some(key) = kind.role_label.as_ref().filter(|_| set.role_value != "*") {
            labels.insert(key.clone(), set.role_value.clone());
        }
        let metadata = json!({
            "name": name,
            "namespace": self.source.namespace(),
            "labels": labels,
            "annotations": given("annotations"),
            "ownerReferences": gang::owned_by(self.source.object),
        });
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": set.template["spec"]});
        if let Some(scheduler) =
            self.scheduler_names().nth(position).filter(|name| !name.is_empty())
        {
            pod["spec"]["schedulerName"] = scheduler.into();
        }
        Ok(pod)
    }

    /// Attributes an error in [`Self::pod`] to the template that the pod came from.
    pub fn template_error(&self, position: usize, error: FieldError) -> FieldError {
        error.under(&self.pod_sets[position].field)
    }
}

/// A gang has one topology, so what any pod set asks for holds for them all.
fn inherit_topology(annotations: &mut Labels, templates: &[Metadata]) -> Result<(), FieldError> {
    for key in [names::REQUIRED_TOPOLOGY, names::PREFERRED_TOPOLOGY] {
        for value in templates.iter().filter_map(|template| template.annotations.get(key)) {
            let chosen = annotations.entry(key.to_owned()).or_insert(value.clone());
            if key == names::REQUIRED_TOPOLOGY && chosen != value {
                let cause = format!(
                    "requires both {chosen} and {value}, and a gang has one required topology"
                );
                return Err(FieldError::new("spec", cause));
            }
        }
    }
    Ok(())
}
