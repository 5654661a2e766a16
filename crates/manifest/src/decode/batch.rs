//! What makes work run unattended: dependencies, holds, retries, and a Job's policy for failures.

use berth_model::error::FieldError;
use berth_model::gates::{Dependency, Gates};
use berth_model::indexes::Indexes;
use berth_model::inputs::Attachment;
use berth_model::labels::Labels;
use berth_model::retries::{FailureAction, FailureRule, Requeue, RetryPolicy};
use berth_model::signals::WarningSignal;
use berth_model::{limits, names};
use k8s_openapi::api::batch::v1::{JobSpec, PodFailurePolicyRule};
use serde::Deserialize;
use std::time::Duration;
use uuid::Uuid;

use super::Warnings;
use crate::syntax::{check_name, one_of, quoted};
use crate::typed::entry;

/// The annotations that a pod's gates come from.
pub const GATE_ANNOTATIONS: [&str; 3] = [names::AFTER, names::AFTER_ANY, names::HOLD];

fn field(annotation: &str) -> String {
    entry("metadata.annotations", annotation)
}

fn parsed<T, E: ToString>(
    annotations: &Labels,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, FieldError> {
    let Some(text) = annotations.get(key) else { return Ok(None) };
    let refuse =
        |cause: E| FieldError::new(field(key), format!("{}: {}", quoted(text), cause.to_string()));
    parse(text.trim()).map(Some).map_err(refuse)
}

fn flag(annotations: &Labels, key: &str) -> Result<Option<bool>, FieldError> {
    parsed(annotations, key, |text| text.parse().or(Err("write \"true\" or \"false\"")))
}

pub fn gates(annotations: &Labels) -> Result<Gates, FieldError> {
    let mut dependencies = Vec::new();
    for (key, needs_success) in [(names::AFTER, true), (names::AFTER_ANY, false)] {
        let listed = annotations.get(key).into_iter().flat_map(|list| list.split(','));
        for name in listed.map(str::trim) {
            check_name(&field(key), name)?;
            dependencies.push(Dependency { name: name.to_owned(), needs_success });
        }
        if dependencies.len() > limits::DEPENDENCIES {
            let cause = format!("names more than {} jobs", limits::DEPENDENCIES);
            return Err(FieldError::new(field(key), cause));
        }
    }
    let is_held = flag(annotations, names::HOLD)? == Some(true);
    Ok(Gates { dependencies, is_held, retry_at: None })
}

pub fn retry_policy(annotations: &Labels) -> Result<RetryPolicy, FieldError> {
    let retries = parsed(annotations, names::RETRIES, |text| {
        text.parse::<u16>().or(Err("write a whole number from 0 to 65535"))
    })?;
    let requeue = match flag(annotations, names::REQUEUE)? {
        Some(true) => Requeue::OnEvictionOrTimeLimit,
        Some(false) => Requeue::Never,
        None => Requeue::OnEviction,
    };
    Ok(RetryPolicy { retries: retries.unwrap_or(0).into(), requeue })
}

pub fn warning_signal(annotations: &Labels) -> Result<Option<WarningSignal>, FieldError> {
    parsed(annotations, names::SIGNAL, str::parse)
}

pub fn attachments(annotations: &Labels) -> Result<Vec<Uuid>, FieldError> {
    let id = |kind: Attachment| {
        parsed(annotations, kind.annotation(), |text| text.parse().or(Err("is no attachment's id")))
    };
    Attachment::ALL.into_iter().filter_map(|kind| id(kind).transpose()).collect()
}

pub fn indexes(annotations: &Labels) -> Result<Indexes, FieldError> {
    Ok(parsed(annotations, names::INDEXES, str::parse)?.unwrap_or_default())
}

pub fn failure_rules(
    job: &JobSpec,
    warnings: &mut Warnings,
) -> Result<Vec<FailureRule>, FieldError> {
    let given = job.pod_failure_policy.iter().flat_map(|policy| &policy.rules);
    let mut rules = Vec::new();
    for (position, rule) in given.enumerate() {
        let path = format!("spec.podFailurePolicy.rules[{position}]");
        match failure_rule(job, rule).map_err(|error| error.under(&path))? {
            Some(rule) => rules.push(rule),
            None if rule.action == "Ignore" => {}
            None => warnings.warn(
                &format!("{path}.onPodConditions"),
                "never matches outside Kubernetes, where an evicted pod is requeued and does not fail",
            ),
        }
    }
    Ok(rules)
}

/// `None` for a rule on a pod's conditions.
fn failure_rule(
    job: &JobSpec,
    rule: &PodFailurePolicyRule,
) -> Result<Option<FailureRule>, FieldError> {
    #[derive(Deserialize, PartialEq)]
    enum Operator {
        In,
        NotIn,
    }

    let action = one_of("action", &rule.action)?;
    if action == FailureAction::FailIndex && job.backoff_limit_per_index.is_none() {
        return Err(FieldError::new("action", "FailIndex needs spec.backoffLimitPerIndex"));
    }
    let has_conditions = rule.on_pod_conditions.as_ref().is_some_and(|all| !all.is_empty());
    let codes = match (&rule.on_exit_codes, has_conditions) {
        (Some(codes), false) => codes,
        (None, true) => return Ok(None),
        _ => return Err(FieldError::new("", "needs either onExitCodes or onPodConditions")),
    };
    let mut containers = job.template.spec.iter().flat_map(crate::resources::containers);
    if let Some(name) = &codes.container_name
        && !containers.any(|(_, container, _)| container.name == *name)
    {
        return Err(FieldError::new(
            "onExitCodes.containerName",
            "is no container of the template",
        ));
    }
    Ok(Some(FailureRule {
        action,
        container: codes.container_name.clone(),
        exit_codes: codes.values.clone(),
        is_negated: one_of::<Operator>("onExitCodes.operator", &codes.operator)? == Operator::NotIn,
    }))
}

pub fn deadline(seconds: i64) -> Result<Duration, FieldError> {
    let span = u64::try_from(seconds).ok().map(Duration::from_secs);
    span.filter(|span| *span <= limits::DURATION).ok_or_else(|| {
        FieldError::new("spec.activeDeadlineSeconds", format!("is {seconds}, not 0 to 100 years"))
    })
}
