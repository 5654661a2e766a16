//! Node selectors, node affinity and tolerations.

use berth_model::constraints::{Constraints, NodeSelectorTerm, Operator, Requirement};
use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::taint::{Toleration, TolerationOperator};
use k8s_openapi::api::core::v1 as core;

use crate::syntax::{check_key, check_label_value, check_labels, check_name, one_of, quoted};

const REQUIRED: &str =
    "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
const PREFERRED: &str = "affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution";

/// Errors' paths are relative to a pod's spec, or to a rule's `scheduling`, which has the same
/// fields.
pub fn constraints(
    selector: &Option<Labels>,
    affinity: &Option<core::Affinity>,
    tolerations: &Option<Vec<core::Toleration>>,
) -> Result<Constraints, FieldError> {
    let selector = selector.clone().unwrap_or_default();
    check_labels("nodeSelector", &selector)?;
    let affinity = affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());

    let required = affinity
        .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    if required.is_some_and(|required| required.node_selector_terms.is_empty()) {
        return Err(FieldError::new(REQUIRED, "needs at least one term"));
    }
    let required = each(REQUIRED, required.map(|required| &required.node_selector_terms), term)?;

    let preferred = affinity.and_then(|affinity| {
        affinity.preferred_during_scheduling_ignored_during_execution.as_ref()
    });
    let preferred = each(PREFERRED, preferred, |preferred| match preferred.weight {
        1..=100 => Ok((
            preferred.weight as u32,
            term(&preferred.preference).map_err(|error| error.under("preference"))?,
        )),
        weight => Err(FieldError::new("weight", format!("is {weight}, not 1 to 100"))),
    })?;
    Ok(Constraints {
        selector,
        required,
        preferred,
        tolerations: each("tolerations", tolerations.as_ref(), toleration)?,
        ..Constraints::default()
    })
}

/// Converts each item of the list at `field`.
pub fn each<T, U>(
    field: &str,
    items: Option<&Vec<T>>,
    convert: impl Fn(&T) -> Result<U, FieldError>,
) -> Result<Vec<U>, FieldError> {
    let items = items.into_iter().flatten().enumerate();
    items
        .map(|(at, item)| convert(item).map_err(|error| error.under(&format!("{field}[{at}]"))))
        .collect()
}

pub fn label_requirement(given: &core::NodeSelectorRequirement) -> Result<Requirement, FieldError> {
    let wanted = requirement(given)?;
    check_key("key", &wanted.key)?;
    if matches!(wanted.operator, Operator::In | Operator::NotIn) {
        for value in &wanted.values {
            check_label_value(|| "values".into(), value)?;
        }
    }
    Ok(wanted)
}

pub fn terms_in(list: &serde_json::Value) -> Result<Vec<NodeSelectorTerm>, FieldError> {
    each("", crate::typed::typed::<Option<Vec<_>>>(list)?.0.as_ref(), term)
}

fn term(term: &core::NodeSelectorTerm) -> Result<NodeSelectorTerm, FieldError> {
    let on_labels = each("matchExpressions", term.match_expressions.as_ref(), label_requirement)?;
    let on_name = each("matchFields", term.match_fields.as_ref(), |given| {
        let wanted = requirement(given)?;
        if wanted.key != "metadata.name" {
            return Err(FieldError::new("key", "must be metadata.name"));
        }
        if !matches!(wanted.operator, Operator::In | Operator::NotIn) {
            return Err(FieldError::new("operator", "must be In or NotIn"));
        }
        for name in &wanted.values {
            check_name("values", name)?;
        }
        Ok(wanted)
    })?;
    Ok(NodeSelectorTerm { on_labels, on_name })
}

fn requirement(given: &core::NodeSelectorRequirement) -> Result<Requirement, FieldError> {
    let operator = one_of("operator", &given.operator)?;
    let values = given.values.clone().unwrap_or_default();
    let needs = match (operator, &values[..]) {
        (Operator::In | Operator::NotIn, []) => "at least one value",
        (Operator::Exists | Operator::DoesNotExist, [_, ..]) => "no values",
        (Operator::Gt | Operator::Lt, bound)
            if bound.len() != 1 || bound[0].parse::<i64>().is_err() =>
        {
            "one whole number"
        }
        _ => return Ok(Requirement { key: given.key.clone(), operator, values }),
    };
    Err(FieldError::new("values", format!("{operator:?} takes {needs}")))
}

pub fn toleration(given: &core::Toleration) -> Result<Toleration, FieldError> {
    let text = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
    let operator = text(&given.operator)
        .map_or(Ok(TolerationOperator::Equal), |word| one_of("operator", &word))?;
    let effect = text(&given.effect).map(|word| one_of("effect", &word)).transpose()?;
    let key = text(&given.key).unwrap_or_default();
    let value = text(&given.value).unwrap_or_default();
    match operator {
        TolerationOperator::Exists if !value.is_empty() => {
            return Err(FieldError::new("value", "must be empty with Exists"));
        }
        TolerationOperator::Exists if key.is_empty() => {}
        _ if key.is_empty() => {
            return Err(FieldError::new("operator", "must be Exists when there is no key"));
        }
        TolerationOperator::Gt | TolerationOperator::Lt if value.parse::<i64>().is_err() => {
            return Err(FieldError::new(
                "value",
                format!("{} is not a whole number", quoted(&value)),
            ));
        }
        _ => check_key("key", &key)?,
    }
    Ok(Toleration { key, operator, value, effect })
}
