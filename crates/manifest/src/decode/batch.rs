//! What makes work run unattended: dependencies, holds, retries, and a Job's policy for failures.

use berth_model::error::FieldError;
use berth_model::gates::{Condition, Dependency, Gates};
use berth_model::indexes::Indexes;
use berth_model::inputs::Attachment;
use berth_model::labels::Labels;
use berth_model::retries::{FailureAction, FailureRule, Requeue, RetryPolicy};
use berth_model::signals::WarningSignal;
use berth_model::time::Timestamp;
use berth_model::{HashSet, limits, names};
use k8s_openapi::api::batch::v1::{JobSpec, PodFailurePolicyRule};
use serde::Deserialize;
use std::time::{Duration, UNIX_EPOCH};
use uuid::Uuid;

use super::Warnings;
use crate::syntax::{check_name, one_of, quoted};
use crate::typed::entry;

/// The annotations that a pod's gates come from.
pub const GATE_ANNOTATIONS: [&str; 6] = [
    names::AFTER,
    names::AFTER_ANY,
    names::AFTER_FAILURE,
    names::AFTER_START,
    names::HOLD,
    names::BEGIN,
];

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
    for condition in Condition::ALL {
        let key = condition.annotation();
        let listed = annotations.get(key).into_iter().flat_map(|list| list.split(','));
        for name in listed.map(str::trim) {
            check_name(&field(key), name)?;
            dependencies.push(Dependency { name: name.to_owned(), condition });
        }
        if dependencies.len() > limits::DEPENDENCIES {
            let cause = format!("names more than {} jobs", limits::DEPENDENCIES);
            return Err(FieldError::new(field(key), cause));
        }
    }
    let needs_any = flag(annotations, names::ANY_DEPENDENCY)? == Some(true);
    drop_implied(&mut dependencies, needs_any);
    let begin_at = parsed(annotations, names::BEGIN, |text| {
        let time = humantime::parse_rfc3339(text).ok();
        let since_1970 = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        since_1970
            .map(|span| Timestamp::ZERO + span)
            .ok_or("write a time such as 2027-01-11T09:00:00Z")
    })?;
    Ok(Gates {
        dependencies,
        needs_any,
        keeps_waiting: flag(annotations, names::KEEP_WAITING)? == Some(true),
        is_held: flag(annotations, names::HOLD)? == Some(true),
        begin_at,
        ..Gates::default()
    })
}

/// A job's end implies its start, so of the two dependencies on one job, one says nothing more.
fn drop_implied(dependencies: &mut Vec<Dependency>, needs_any: bool) {
    let is_needed =
        |dependency: &Dependency| (dependency.condition == Condition::Start) == needs_any;
    let needed = dependencies.iter().filter(|dependency| is_needed(dependency));
    let needed: HashSet<String> = needed.map(|dependency| dependency.name.clone()).collect();
    dependencies.retain(|dependency| is_needed(dependency) || !needed.contains(&dependency.name));
}

/// A pod's place in an array whose tasks are jobs of their own.
#[derive(Clone, Copy)]
pub struct ArrayPlace {
    pub index: i32,
    pub throttle: Option<i32>,
}

pub fn array_place(annotations: &Labels) -> Result<ArrayPlace, FieldError> {
    let number = |key: &str, least: i32| {
        parsed(annotations, key, |text| {
            let number = text.parse().ok().filter(|number| *number >= least);
            number.ok_or(format!("write a whole number from {least}"))
        })
    };
    let missing = FieldError::new(field(names::ARRAY_INDEX), "is needed for a pod of an array");
    Ok(ArrayPlace {
        index: number(names::ARRAY_INDEX, 0)?.ok_or(missing)?,
        throttle: number(names::ARRAY_THROTTLE, 1)?,
    })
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
    Ok(RetryPolicy {
        retries: retries.unwrap_or(0).into(),
        requeue,
        leads_gang: flag(annotations, names::GANG_LEADER)? == Some(true),
    })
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
