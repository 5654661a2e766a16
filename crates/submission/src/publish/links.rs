//! Ties a request's new pods and Jobs to the jobs that they wait for, their arrays and their attachments.
//!
//! This comes last, so that the objects of a request may name each other in any order.

use std::collections::{BTreeMap, BTreeSet};

use berth_ledger::{NewArray, NewDependency, Result, Transaction};
use berth_lifecycle::Delta;
use berth_lifecycle::pod::WorkloadId;
use berth_manifest::{ArrayPlace, array_place, labels_in};
use berth_model::error::{FieldError, Refusal};
use berth_model::gates::{Condition, Dependency};
use berth_model::object::{Kind, Object, ObjectKey, Spec};
use berth_model::pod::PodUid;
use berth_model::{HashMap, limits, names};
use serde_json::Value;
use uuid::Uuid;

/// A new pod or Job that refers to something.
pub struct Links {
    index: usize,
    key: ObjectKey,
    dependencies: Vec<Dependency>,
    attachments: Vec<Uuid>,
    array: Option<(String, ArrayPlace)>,
}

impl Links {
    pub fn of(object: &Object) -> Result<Option<Self>> {
        let Some((pod, _)) = object.pod() else { return Ok(None) };
        let mut array = None;
        if let (Spec::Pod(_), Some(name)) =
            (&object.spec, names::label(&pod.labels, names::ARRAY_LABEL))
        {
            let manifest: Value = serde_json::from_str(object.manifest.get())?;
            let place = array_place(&labels_in(&manifest["metadata"]["annotations"]));
            array = Some((name.to_owned(), place.map_err(|error| object.pod_error(error))?));
        }
        let gates = match &object.spec {
            Spec::Job(job) => &job.gates,
            _ => &pod.gates,
        };
        let has_links =
            !gates.dependencies.is_empty() || !pod.attachments.is_empty() || array.is_some();
        Ok(has_links.then(|| Self {
            index: object.index,
            key: object.key.clone(),
            dependencies: gates.dependencies.clone(),
            attachments: pod.attachments.clone(),
            array,
        }))
    }

    fn refuse(&self, field: &str, cause: String) -> Refusal {
        FieldError::new(field, cause).in_object(self.index, &self.key)
    }

    fn refuse_dependency(&self, dependency: &Dependency, cause: &str) -> Refusal {
        let field = format!("metadata.annotations[{}]", dependency.condition.annotation());
        self.refuse(&field, format!("{:?} {cause}", dependency.name))
    }
}

/// Gives each of `all` the id that its pod or Job got in `submitted`.
pub fn identify(all: Vec<Links>, submitted: &Delta) -> Vec<(WorkloadId, Links)> {
    if all.is_empty() {
        return Vec::new();
    }
    let mut ids = HashMap::default();
    for pod in submitted.new_pods.iter().map(|pod| &pod.row).filter(|pod| pod.job.is_none()) {
        ids.insert((Kind::Pod, &*pod.namespace, &*pod.name), WorkloadId::Pod(pod.uid));
    }
    for job in submitted.jobs.values().flatten() {
        let namespace = &*job.template.lane.namespace;
        ids.insert((Kind::Job, namespace, &*job.name), WorkloadId::Job(job.uid));
    }
    let with_id = |links: Links| {
        let ObjectKey { kind, namespace, name } = &links.key;
        (ids[&(*kind, namespace.as_str(), name.as_str())], links)
    };
    all.into_iter().map(with_id).collect()
}

pub struct Linker<'a> {
    pub tx: &'a mut Transaction,
    /// The name of the submitter's token.
    pub submitter: &'a str,
}

impl Linker<'_> {
    pub async fn link(&mut self, all: &[(WorkloadId, Links)]) -> Result<()> {
        self.link_attachments(all).await?;
        self.link_dependencies(all).await?;
        // After the dependencies, so that no task can wait for its own array.
        self.link_arrays(all).await
    }

    async fn link_arrays(&mut self, all: &[(WorkloadId, Links)]) -> Result<()> {
        let mut arrays = BTreeMap::new();
        for (id, links) in all {
            let Some((name, place)) = &links.array else { continue };
            let namespace = links.key.namespace.as_str();
            let (_, array) = arrays.entry((namespace, name)).or_insert_with(|| {
                let submitted_by = self.submitter;
                let throttle = place.throttle;
                (links, NewArray { namespace, name, submitted_by, throttle, pods: Vec::new() })
            });
            array.pods.push((PodUid(id.uid()), place.index));
        }
        for (first, array) in arrays.values() {
            if !self.tx.add_array(array).await? {
                let field = format!("metadata.labels[{}]", names::ARRAY_LABEL);
                let cause = "names an array that exists; an array's pods must come in one request";
                return Err(first.refuse(&field, cause.to_owned()).into());
            }
        }
        Ok(())
    }

    async fn link_attachments(&mut self, all: &[(WorkloadId, Links)]) -> Result<()> {
        let uses = all.iter().flat_map(|(id, links)| {
            links.attachments.iter().map(|attachment| (*attachment, id.uid()))
        });
        let stored = self.tx.use_attachments(self.submitter, &Vec::from_iter(uses)).await?;
        for (_, links) in all {
            if let Some(missing) = links.attachments.iter().find(|id| !stored.contains(id)) {
                let cause = format!(
                    "name the attachment {missing}, which this token has not stored, or which has expired"
                );
                return Err(links.refuse("metadata.annotations", cause).into());
            }
        }
        Ok(())
    }

    async fn link_dependencies(&mut self, all: &[(WorkloadId, Links)]) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for (_, links) in all {
            let namespace = links.key.namespace.as_str();
            wanted.extend(
                links.dependencies.iter().map(|dependency| (namespace, dependency.name.as_str())),
            );
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let wanted = Vec::from_iter(wanted);
        let found = self.tx.find_workloads(&wanted).await?;
        let mut targets: HashMap<_, Vec<Uuid>> = HashMap::default();
        for (key @ (namespace, name), found) in wanted.into_iter().zip(found) {
            let uids = match found {
                Some(job) => job.parts.iter().map(|part| part.uid()).collect(),
                None => Vec::from_iter(
                    self.tx.find_array(namespace, name).await?.map(|array| array.uid),
                ),
            };
            targets.insert(key, uids);
        }

        let mut rows = Vec::new();
        for (id, links) in all {
            for dependency in &links.dependencies {
                let name = dependency.name.as_str();
                let targets = &targets[&(links.key.namespace.as_str(), name)];
                if targets.is_empty() {
                    return Err(links
                        .refuse_dependency(dependency, "is no pod, Job or gang of this namespace")
                        .into());
                }
                rows.extend(targets.iter().map(|target| NewDependency {
                    dependent: *id,
                    name,
                    target: *target,
                    awaits_start: dependency.condition == Condition::Start,
                }));
                if rows.len() > limits::DEPENDENCY_PAIRS {
                    let cause = format!(
                        "takes the call past {} dependencies; split it",
                        limits::DEPENDENCY_PAIRS
                    );
                    return Err(links.refuse_dependency(dependency, &cause).into());
                }
            }
        }
        if let Some(row) = dependency_in_cycle(&rows)
            && let Some((_, links)) = all.iter().find(|(id, _)| *id == row.dependent)
            && let Some(dependency) = links.dependencies.iter().find(|other| other.name == row.name)
        {
            return Err(links
                .refuse_dependency(
                    dependency,
                    "can never end, since jobs wait for each other in a circle",
                )
                .into());
        }
        self.tx.add_dependencies(&rows).await
    }
}

/// A dependency that can never end. Older jobs wait for none of these, so they close no circle.
fn dependency_in_cycle<'r, 'a>(rows: &'r [NewDependency<'a>]) -> Option<&'r NewDependency<'a>> {
    let mut awaited: HashMap<Uuid, usize> = HashMap::default();
    let mut dependents: HashMap<Uuid, Vec<Uuid>> = HashMap::default();
    for row in rows {
        *awaited.entry(row.dependent.uid()).or_default() += 1;
        dependents.entry(row.target).or_default().push(row.dependent.uid());
    }
    let mut can_end =
        Vec::from_iter(dependents.keys().copied().filter(|uid| !awaited.contains_key(uid)));
    while let Some(target) = can_end.pop() {
        for dependent in dependents.remove(&target).unwrap_or_default() {
            let count = awaited.entry(dependent).or_default();
            *count -= 1;
            if *count == 0 {
                can_end.push(dependent);
            }
        }
    }
    rows.iter().find(|row| dependents.contains_key(&row.target))
}
