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

use crate::constraints::{each, label_requirement};
use crate::resources::containers;
use crate::syntax::{check_key, check_labels, one_of};
use crate::typed::typed;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn selector(given: &Option<LabelSelector>) -> Result<Selector, FieldError> {
    let Some(given) = given else { return Ok(None) };
    let labels = given.match_labels.clone().unwrap_or_default();
    check_labels("matchLabels", &labels)?;
    let mut all = each("matchExpressions", given.match_expressions.as_ref(), |expression| {
        let key = expression.key.clone();
        let operator = expression.operator.clone();
        let values = expression.values.clone();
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

/// The pod whose rules are being decoded.
struct Subject<'a> {
    namespace: &'a str,
    labels: &'a Labels,
}

impl Subject<'_> {
    /// Narrows a selector by `matchLabelKeys` and `mismatchLabelKeys`, using this pod's labels.
    fn selector(
        &self,
        given: &Option<LabelSelector>,
        keys: [&Option<Vec<String>>; 2],
    ) -> Result<Selector, FieldError> {
        let mut all = selector(given).map_err(|error| error.under("labelSelector"))?;
        for (keys, operator) in keys.into_iter().zip([Operator::In, Operator::NotIn]) {
            let Some(all) = &mut all else { break };
            for (key, value) in
                keys.iter().flatten().filter_map(|key| self.labels.get_key_value(key))
            {
                all.push(Requirement { key: key.clone(), operator, values: vec![value.clone()] });
            }
        }
        Ok(all)
    }

    fn term(&self, term: &core::PodAffinityTerm) -> Result<PodAffinityTerm, FieldError> {
        check_key("topologyKey", &term.topology_key)?;
        let namespace_selector =
            selector(&term.namespace_selector).map_err(|error| error.under("namespaceSelector"))?;
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && namespace_selector.is_none() {
            namespaces.push(self.namespace.to_owned());
        }
        let selector = self
            .selector(&term.label_selector, [&term.match_label_keys, &term.mismatch_label_keys])?;
        Ok(PodAffinityTerm {
            selector,
            namespaces,
            namespace_selector,
            topology: term.topology_key.clone(),
        })
    }

    fn weighted_term(
        &self,
        given: &core::WeightedPodAffinityTerm,
        sign: i32,
    ) -> Result<(i32, PodAffinityTerm), FieldError> {
        if !(1..=100).contains(&given.weight) {
            return Err(FieldError::new("weight", format!("is {}, not 1 to 100", given.weight)));
        }
        Ok((
            sign * given.weight,
            self.term(&given.pod_affinity_term).map_err(|error| error.under("podAffinityTerm"))?,
        ))
    }

    fn spread(&self, given: &core::TopologySpreadConstraint) -> Result<Spread, FieldError> {
        #[derive(Deserialize, PartialEq)]
        enum WhenUnsatisfiable {
            DoNotSchedule,
            ScheduleAnyway,
        }
        #[derive(Deserialize, PartialEq)]
        enum Policy {
            Honor,
            Ignore,
        }
        let honors = |field, word: &Option<String>, default| {
            word.as_ref().map_or(Ok(default), |word| {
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
            is_hard: one_of::<WhenUnsatisfiable>("whenUnsatisfiable", &given.when_unsatisfiable)?
                == WhenUnsatisfiable::DoNotSchedule,
            honors_node_affinity: honors("nodeAffinityPolicy", &given.node_affinity_policy, true)?,
            honors_taints: honors("nodeTaintsPolicy", &given.node_taints_policy, false)?,
        })
    }
}

/// A plain init container has ended before its port could matter.
fn ports(spec: &core::PodSpec) -> Vec<Port> {
    let long_running = containers(spec).filter(|(.., role)| *role != ContainerRole::Init);
    let port = |given: &core::ContainerPort| {
        let on_host_network = (spec.host_network == Some(true)).then_some(given.container_port);
        Some(Port {
            number: given.host_port.filter(|number| *number > 0).or(on_host_network)?,
            protocol: given
                .protocol
                .clone()
                .filter(|protocol| !protocol.is_empty())
                .unwrap_or_else(|| "TCP".into()),
            address: given
                .host_ip
                .clone()
                .filter(|address| !["", "0.0.0.0"].contains(&address.as_str())),
        })
    };
    long_running
        .flat_map(|(_, container, _)| container.ports.iter().flatten())
        .filter_map(port)
        .collect()
}

/// Errors' paths are relative to the pod's spec.
pub fn inter_pod(
    spec: &core::PodSpec,
    namespace: &str,
    labels: &Labels,
) -> Result<InterPodRules, FieldError> {
    let subject = Subject { namespace, labels };
    let mut inter_pod = InterPodRules { ports: ports(spec), ..InterPodRules::default() };
    if let Some(rules) = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref())
    {
        let required = &rules.required_during_scheduling_ignored_during_execution;
        let preferred = &rules.preferred_during_scheduling_ignored_during_execution;
        inter_pod.affinity =
            each(&format!("affinity.podAffinity.{REQUIRED}"), required.as_ref(), |term| {
                subject.term(term)
            })?;
        inter_pod.preferred =
            each(&format!("affinity.podAffinity.{PREFERRED}"), preferred.as_ref(), |term| {
                subject.weighted_term(term, 1)
            })?;
    }
    if let Some(rules) =
        spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref())
    {
        let required = &rules.required_during_scheduling_ignored_during_execution;
        let preferred = &rules.preferred_during_scheduling_ignored_during_execution;
        inter_pod.anti_affinity =
            each(&format!("affinity.podAntiAffinity.{REQUIRED}"), required.as_ref(), |term| {
                subject.term(term)
            })?;
        inter_pod.preferred.extend(each(
            &format!("affinity.podAntiAffinity.{PREFERRED}"),
            preferred.as_ref(),
            |term| subject.weighted_term(term, -1),
        )?);
    }
    inter_pod.spreads =
        each("topologySpreadConstraints", spec.topology_spread_constraints.as_ref(), |spread| {
            subject.spread(spread)
        })?;
    Ok(inter_pod)
}

/// Drops hard requirements on the completion index, the one label that Berth does not keep, and
/// returns whether there were any. A running pod's anti-affinity then matches more pods, never
/// fewer.
pub fn forget_completion_index(inter_pod: &mut InterPodRules) -> bool {
    let terms = inter_pod
        .affinity
        .iter_mut()
        .chain(&mut inter_pod.anti_affinity)
        .map(|term| &mut term.selector);
    let spreads = inter_pod
        .spreads
        .iter_mut()
        .filter(|spread| spread.is_hard)
        .map(|spread| &mut spread.selector);
    let dropped = terms.chain(spreads).flatten().map(|all| {
        all.extract_if(.., |requirement| requirement.key == names::COMPLETION_INDEX).count()
    });
    dropped.sum::<usize>() > 0
}
