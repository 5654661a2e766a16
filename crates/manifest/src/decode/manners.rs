//! Host ports, pod affinity and topology spread.

use berth_model::cards::ContainerRole;
use berth_model::constraints::{Operator, Requirement};
use berth_model::error::FieldError;
use berth_model::inter_pod::{InterPodRules, PodAffinityTerm, Port, Selector, Spread};
use berth_model::labels::Labels;
use berth_model::names;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::Value;

use super::constraints::{each, label_requirement};
use super::resources::containers;
use super::syntax::{check_key, check_labels, one_of};
use super::typed::typed;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn selector(given: &Option<LabelSelector>) -> Result<Selector, FieldError> {
    let Some(given) = given else { return Ok(None) };
    let labels = given.match_labels.clone().unwrap_or_default();
    check_labels("matchLabels", &labels)?;
    let mut all = each("matchExpressions", given.match_expressions.as_ref(), |own| {
        let (key, operator, values) = (own.key.clone(), own.operator.clone(), own.values.clone());
        let wanted = label_requirement(&core::NodeSelectorRequirement { key, operator, values })?;
        match wanted.operator {
            Operator::Gt | Operator::Lt => {
                Err(FieldError::new("operator", "must be In, NotIn, Exists or DoesNotExist"))
            }
            _ => Ok(wanted),
        }
    })?;
    all.extend(labels.into_iter().map(|(key, value)| Requirement {
        key,
        operator: Operator::In,
        values: vec![value],
    }));
    Ok(Some(all))
}

pub fn selector_in(value: &Value) -> Result<Selector, FieldError> {
    selector(&typed(value)?.0)
}

/// The pod whose constraints these are.
struct Owner<'a> {
    namespace: &'a str,
    labels: &'a Labels,
}

impl Owner<'_> {
    /// Narrowed to the pods that have, or lack, this pod's values of some keys.
    fn selector(
        &self,
        given: &Option<LabelSelector>,
        keys: [&Option<Vec<String>>; 2],
    ) -> Result<Selector, FieldError> {
        let mut all = selector(given).map_err(|fault| fault.under("labelSelector"))?;
        for (keys, operator) in keys.into_iter().zip([Operator::In, Operator::NotIn]) {
            let own = keys.iter().flatten().filter_map(|key| self.labels.get_key_value(key));
            let own = own.map(|(key, value)| Requirement {
                key: key.clone(),
                operator,
                values: vec![value.clone()],
            });
            all.iter_mut().for_each(|all| all.extend(own.clone()));
        }
        Ok(all)
    }

    fn peers(&self, term: &core::PodAffinityTerm) -> Result<PodAffinityTerm, FieldError> {
        check_key("topologyKey", &term.topology_key)?;
        let namespace_selector =
            selector(&term.namespace_selector).map_err(|fault| fault.under("namespaceSelector"))?;
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        namespaces.extend(
            (namespaces.is_empty() && namespace_selector.is_none())
                .then(|| self.namespace.to_owned()),
        );
        let selector = self
            .selector(&term.label_selector, [&term.match_label_keys, &term.mismatch_label_keys])?;
        Ok(PodAffinityTerm { selector, namespaces, namespace_selector, topology: term.topology_key.clone() })
    }

    fn leaning(
        &self,
        given: &core::WeightedPodAffinityTerm,
        sign: i32,
    ) -> Result<(i32, PodAffinityTerm), FieldError> {
        if !(1..=100).contains(&given.weight) {
            return Err(FieldError::new("weight", format!("is {}, not 1 to 100", given.weight)));
        }
        Ok((
            sign * given.weight,
            self.peers(&given.pod_affinity_term).map_err(|fault| fault.under("podAffinityTerm"))?,
        ))
    }

    fn spread(&self, given: &core::TopologySpreadConstraint) -> Result<Spread, FieldError> {
        #[derive(Deserialize, PartialEq)]
        enum Unmet {
            DoNotSchedule,
            ScheduleAnyway,
        }
        #[derive(Deserialize, PartialEq)]
        enum Policy {
            Honor,
            Ignore,
        }
        let heeds = |field, word: &Option<String>, usual| {
            word.as_ref().map_or(Ok(usual), |word| {
                Ok::<_, FieldError>(one_of::<Policy>(field, word)? == Policy::Honor)
            })
        };
        check_key("topologyKey", &given.topology_key)?;
        for (field, number) in
            [("maxSkew", given.max_skew), ("minDomains", given.min_domains.unwrap_or(1))]
        {
            if number < 1 {
                return Err(FieldError::new(field, format!("is {number}, not 1 or more")));
            }
        }
        Ok(Spread {
            selector: self.selector(&given.label_selector, [&given.match_label_keys, &None])?,
            topology: given.topology_key.clone(),
            max_skew: given.max_skew.into(),
            min_domains: given.min_domains.unwrap_or(1) as usize,
            is_hard: one_of::<Unmet>("whenUnsatisfiable", &given.when_unsatisfiable)?
                == Unmet::DoNotSchedule,
            honors_node_affinity: heeds("nodeAffinityPolicy", &given.node_affinity_policy, true)?,
            honors_taints: heeds("nodeTaintsPolicy", &given.node_taints_policy, false)?,
        })
    }
}

/// A plain init container has ended before its port could matter.
fn ports(spec: &core::PodSpec) -> Vec<Port> {
    let lasting = containers(spec).filter(|(.., role)| *role != ContainerRole::Init);
    let port = |given: &core::ContainerPort| {
        let on_host_network = (spec.host_network == Some(true)).then_some(given.container_port);
        Some(Port {
            number: given.host_port.filter(|number| *number > 0).or(on_host_network)?,
            protocol: given
                .protocol
                .clone()
                .filter(|own| !own.is_empty())
                .unwrap_or_else(|| "TCP".into()),
            address: given.host_ip.clone().filter(|own| !["", "0.0.0.0"].contains(&own.as_str())),
        })
    };
    lasting
        .flat_map(|(_, container, _)| container.ports.iter().flatten())
        .filter_map(port)
        .collect()
}

/// Faults are named from the spec.
pub fn inter_pod(spec: &core::PodSpec, namespace: &str, labels: &Labels) -> Result<InterPodRules, FieldError> {
    let (owner, mut inter_pod) =
        (Owner { namespace, labels }, InterPodRules { ports: ports(spec), ..InterPodRules::default() });
    if let Some(own) = spec.affinity.as_ref().and_then(|own| own.pod_affinity.as_ref()) {
        let (required, preferred) = (
            &own.required_during_scheduling_ignored_during_execution,
            &own.preferred_during_scheduling_ignored_during_execution,
        );
        inter_pod.seeks =
            each(&format!("affinity.podAffinity.{REQUIRED}"), required.as_ref(), |own| {
                owner.peers(own)
            })?;
        inter_pod.leanings =
            each(&format!("affinity.podAffinity.{PREFERRED}"), preferred.as_ref(), |own| {
                owner.leaning(own, 1)
            })?;
    }
    if let Some(own) = spec.affinity.as_ref().and_then(|own| own.pod_anti_affinity.as_ref()) {
        let (required, preferred) = (
            &own.required_during_scheduling_ignored_during_execution,
            &own.preferred_during_scheduling_ignored_during_execution,
        );
        inter_pod.shuns =
            each(&format!("affinity.podAntiAffinity.{REQUIRED}"), required.as_ref(), |own| {
                owner.peers(own)
            })?;
        inter_pod.leanings.extend(each(
            &format!("affinity.podAntiAffinity.{PREFERRED}"),
            preferred.as_ref(),
            |own| owner.leaning(own, -1),
        )?);
    }
    inter_pod.spreads =
        each("topologySpreadConstraints", spec.topology_spread_constraints.as_ref(), |own| {
            owner.spread(own)
        })?;
    Ok(inter_pod)
}

/// Whether a hard constraint selects on the one label that Berth does not keep. That part of it is
/// dropped, so that a pod that already runs shuns more pods, never fewer.
pub fn forget_completion_index(inter_pod: &mut InterPodRules) -> bool {
    let peers = inter_pod.seeks.iter_mut().chain(&mut inter_pod.shuns).map(|own| &mut own.selector);
    let spreads = inter_pod.spreads.iter_mut().filter(|own| own.is_hard).map(|own| &mut own.selector);
    let dropped = peers
        .chain(spreads)
        .flatten()
        .map(|all| all.extract_if(.., |own| own.key == names::COMPLETION_INDEX).count());
    dropped.sum::<usize>() > 0
}
