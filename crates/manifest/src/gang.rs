//! The QueueBindings that a workload, or a pod's annotations, imply.

use std::collections::BTreeMap;

use berth_model::error::FieldError;
use berth_model::job::ImpliedBinding;
use berth_model::labels::Labels;
use berth_model::queue::{BindingSpec, Topology};
use berth_model::strategy::{Strategy, StrategyKind};
use berth_model::{limits, names};
use serde_json::{Value, json};

use crate::conventions::Metadata;
use crate::json::raw;
use crate::related::RelatedObjects;
use crate::syntax::{check_key, duration_annotation, one_of, quoted};
use crate::typed::entry;

pub fn annotation_field(annotation: &str) -> String {
    entry("metadata.annotations", annotation)
}

pub fn owned_by(owner: &Value) -> Value {
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"], "controller": true}])
}

/// Reads the annotation that gives a gang's minimum.
pub fn min_member(text: &str, pod_count: u32) -> Result<u32, FieldError> {
    let most = pod_count.clamp(1, limits::GANG_MEMBERS);
    text.trim().parse().ok().filter(|n| (1..=most).contains(n)).ok_or_else(|| {
        let cause = format!(
            "{} is not a whole number from 1 to {most}, the most pods that can start together",
            quoted(text)
        );
        FieldError::new(annotation_field(names::MIN_MEMBER), cause)
    })
}

/// What annotations say of a gang, but for its size.
pub struct Gang {
    spec: BindingSpec,
    replace_within: Option<String>,
}

impl Gang {
    pub fn new(
        queue: &str,
        annotations: &Labels,
        related: &RelatedObjects,
    ) -> Result<Self, FieldError> {
        let given = |key| annotations.get(key).map(String::as_str);
        let preferred = given(names::PREFERRED_TOPOLOGY)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .collect();
        let mut spec = BindingSpec {
            queue: queue.to_owned(),
            topology: topology(
                (&annotation_field(names::REQUIRED_TOPOLOGY), given(names::REQUIRED_TOPOLOGY)),
                (&annotation_field(names::PREFERRED_TOPOLOGY), preferred),
            )?,
            replace_within: duration_annotation(annotations, names::REPLACE_WITHIN)?,
            strategy: strategy_of_job(annotations)?,
            ..BindingSpec::default()
        };
        related.resolve_level_aliases(&mut spec.topology);
        check_strategy_without_topology(&annotation_field(names::STRATEGY), &spec)?;
        Ok(Self { spec, replace_within: given(names::REPLACE_WITHIN).map(str::to_owned) })
    }

    pub fn binding(
        &self,
        namespace: &str,
        name: String,
        min_member: u32,
        min_per_role: BTreeMap<String, u32>,
        owner: Option<&Value>,
    ) -> ImpliedBinding {
        let spec = BindingSpec { min_member, min_per_role, ..self.spec.clone() };
        let mut manifest = json!({
            "apiVersion": names::API_VERSION,
            "kind": "QueueBinding",
            "metadata": {"name": name, "namespace": namespace},
            "spec": {"queue": spec.queue, "minMember": spec.min_member},
        });
        if let Some(owner) = owner {
            manifest["metadata"]["ownerReferences"] = owned_by(owner);
            manifest["spec"]["jobRef"] = json!({
                "apiVersion": owner["apiVersion"], "kind": owner["kind"], "namespace": namespace, "name": owner["metadata"]["name"],
            });
        }
        if !spec.min_per_role.is_empty() {
            manifest["spec"]["minPerRole"] = json!(spec.min_per_role);
        }
        if !spec.topology.is_empty() {
            manifest["spec"]["topology"] = json!(spec.topology);
        }
        if let Some(strategy) = spec.strategy {
            manifest["spec"]["strategy"] = json!(strategy);
        }
        if let Some(within) = &self.replace_within {
            manifest["spec"]["replaceWithin"] = within.as_str().into();
        }
        ImpliedBinding { name, spec, manifest: raw(&manifest) }
    }
}

pub fn of_pod(namespace: &str, metadata: &Metadata) -> Result<Option<ImpliedBinding>, FieldError> {
    let size = metadata.annotations.get(names::MIN_MEMBER).filter(|_| metadata.declares_gang);
    let Some((name, size)) = metadata.binding().zip(size) else { return Ok(None) };
    let queue = metadata.queue().unwrap_or(names::DEFAULT_QUEUE);
    let gang = Gang::new(queue, &metadata.annotations, &RelatedObjects::default())?;
    Ok(Some(gang.binding(
        namespace,
        name.to_owned(),
        min_member(size, u32::MAX)?,
        BTreeMap::new(),
        None,
    )))
}

pub fn check_strategy_without_topology(field: &str, spec: &BindingSpec) -> Result<(), FieldError> {
    if spec.strategy.is_some() && !spec.topology.is_empty() {
        return Err(FieldError::new(
            field,
            "cannot be combined with a topology, which also chooses the nodes",
        ));
    }
    Ok(())
}

/// Each argument is paired with the path of its field, for errors. Empty keys are skipped.
pub fn topology(
    (required_field, required): (&str, Option<&str>),
    (preferred_field, preferred): (&str, Vec<&str>),
) -> Result<Topology, FieldError> {
    let key = |field: &str, key: &str| check_key(field, key).map(|()| key.to_owned());
    if preferred.len() > limits::TOPOLOGY_LEVELS {
        return Err(FieldError::new(
            preferred_field,
            format!("has more than {} levels", limits::TOPOLOGY_LEVELS),
        ));
    }
    let levels = preferred.into_iter().filter(|level| !level.is_empty());
    Ok(Topology {
        required: required
            .filter(|level| !level.is_empty())
            .map(|level| key(required_field, level))
            .transpose()?,
        preferred: levels.map(|level| key(preferred_field, level)).collect::<Result<_, _>>()?,
    })
}

/// Each value is paired with the path of its field, for errors. `counts` are `perNode` and `nodes`.
pub fn strategy(
    kind: (&str, Option<&str>),
    counts: [(&str, Option<String>); 2],
) -> Result<Option<Strategy>, FieldError> {
    let Some(name) = kind.1 else {
        let given = counts.iter().find(|(_, text)| text.is_some());
        return given.map_or(Ok(None), |(field, _)| {
            Err(FieldError::new(*field, format!("needs {}", kind.0)))
        });
    };
    let kind: StrategyKind = one_of(kind.0, name)?;
    let by_node = matches!(kind, StrategyKind::Each | StrategyKind::Fill);
    let count = |(field, text): &(&str, Option<String>), is_taken: bool| {
        let Some(text) = text else { return Ok(None) };
        let most = limits::JOB_PARALLELISM;
        match text.trim().parse().ok().filter(|count| (1..=most).contains(count)) {
            _ if !is_taken => Err(FieldError::new(*field, format!("has no meaning for {kind}"))),
            None => Err(FieldError::new(
                *field,
                format!("{} is not a whole number from 1 to {most}", quoted(text)),
            )),
            count => Ok(count),
        }
    };
    let per_node = count(&counts[0], by_node || kind == StrategyKind::Auto)?;
    Ok(Some(Strategy { kind, per_node, nodes: count(&counts[1], by_node)? }))
}

fn strategy_of_job(annotations: &Labels) -> Result<Option<Strategy>, FieldError> {
    let keys = [names::STRATEGY, names::STRATEGY_PER_NODE, names::STRATEGY_NODES];
    let fields = keys.map(annotation_field);
    let text = |at: usize| annotations.get(keys[at]);
    let counts = [1, 2].map(|at| (fields[at].as_str(), text(at).cloned()));
    strategy((&fields[0], text(0).map(String::as_str)), counts)
}
