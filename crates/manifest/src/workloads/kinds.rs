//! The table of workload kinds. Each row says where a kind keeps its pod sets, its minimum and its
//! suspend field.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use berth_model::error::FieldError;
use serde::Deserialize;
use serde_json::Value;

use crate::json::text;
use crate::syntax::{check_key, check_name};
use crate::typed::typed;

static BUILT_IN: LazyLock<Vec<WorkloadKind>> =
    LazyLock::new(|| parse(include_str!("kinds.yaml")).expect("the built-in table is valid"));

/// A JSON pointer into the workload. Without the leading slash, it starts at a pod set's item.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Pointer(pub String);

/// The value that each field must have. `*` stands for any.
pub type Conditions = BTreeMap<String, Value>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadKind {
    pub kind: String,
    pub api_version: String,
    pub resource: String,
    pub watch: Option<bool>,
    pub gang: GangPolicy,
    pub gang_if: Conditions,
    pub suspend: Option<Pointer>,
    pub suspend_if: Conditions,
    pub ends_if: Conditions,
    pub unsupported_if: Conditions,
    pub queue: Option<Pointer>,
    pub priority_class_name: Option<Pointer>,
    pub scheduler_name: Option<Pointer>,
    pub minimum: Vec<Pointer>,
    pub groups: Option<Groups>,
    pub name_label: Option<String>,
    pub role_label: Option<String>,
    /// The pod sets are read from the object of this kind that the workload controls.
    pub pod_sets_in: Option<String>,
    pub pod_sets: Vec<PodSetFields>,
}

/// When a workload's pods start together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum GangPolicy {
    #[default]
    Always,
    WithQueue,
    WithMinimum,
}

/// A workload that is several like gangs.
#[derive(Clone, Debug, Deserialize)]
pub struct Groups {
    pub count: Pointer,
    /// The label with a pod's group, counted from 0.
    pub label: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSetFields {
    /// A list or a map with one pod set in each item.
    pub each: Option<Pointer>,
    pub name: Option<String>,
    pub role: Option<Pointer>,
    pub role_value: Option<String>,
    /// An object between the workload and the pods, whose metadata they inherit.
    pub owner: Option<Pointer>,
    pub template: Pointer,
    pub default_template: Option<Pointer>,
    pub count: Vec<Pointer>,
    pub at_most: Option<Pointer>,
    pub completed: Option<Pointer>,
    pub less: u32,
    pub times: Option<Pointer>,
    pub minimum: Option<Pointer>,
    pub minimum_if: Conditions,
    pub skip_if: Conditions,
    pub starts_later_if: Conditions,
}

/// The built-in rows, after an administrator's.
#[derive(Clone, Debug, Default)]
pub struct WorkloadKinds {
    added: Vec<WorkloadKind>,
}

fn parse(yaml: &str) -> Result<Vec<WorkloadKind>, FieldError> {
    let rows: Value = serde_saphyr::from_str(yaml.trim_start_matches('\u{feff}'))
        .map_err(|error| FieldError::new("", error.to_string()))?;
    let (rows, unknown) = typed::<Option<Vec<WorkloadKind>>>(&rows)?;
    if let Some(first) = unknown.into_iter().next() {
        return Err(first);
    }
    let rows = rows.unwrap_or_default();
    for (at, row) in rows.iter().enumerate() {
        row.check().map_err(|error| error.under(&format!("[{at}]")))?;
    }
    Ok(rows)
}

pub(super) fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl WorkloadKind {
    fn check(&self) -> Result<(), FieldError> {
        if self.kind.is_empty() || !self.kind.chars().all(|letter| letter.is_ascii_alphanumeric()) {
            return Err(FieldError::new("kind", "must be a kind's name, such as JobSet"));
        }
        let Some((group, version)) = self.api_version.split_once('/') else {
            return Err(FieldError::new("apiVersion", "must be GROUP/VERSION"));
        };
        check_name("apiVersion", group)?;
        check_name("apiVersion", version)?;
        check_name("resource", &self.resource)?;
        if self.suspend.as_ref().is_some_and(|Pointer(path)| !path.starts_with("/spec/")) {
            return Err(FieldError::new("suspend", "must begin with /spec/"));
        }
        if self.suspend.is_some() && self.groups.is_some() {
            return Err(FieldError::new(
                "suspend",
                "cannot be combined with groups, which start apart",
            ));
        }
        for (field, label) in [("nameLabel", &self.name_label), ("roleLabel", &self.role_label)] {
            label.as_ref().map_or(Ok(()), |label| check_key(field, label))?;
        }
        if self.pod_sets.is_empty() {
            return Err(FieldError::new("podSets", "needs at least one"));
        }
        let has_roles = self.pod_sets.len() > 1 || self.pod_sets[0].each.is_some();
        if has_roles && self.role_label.is_none() {
            return Err(FieldError::new(
                "roleLabel",
                "is needed, to tell which pod set a pod is of",
            ));
        }
        match self.pod_sets.iter().position(|set| set.template.0.is_empty()) {
            Some(at) => Err(FieldError::new(format!("podSets[{at}].template"), "is required")),
            None => Ok(()),
        }
    }

    pub fn is_batch_job(&self) -> bool {
        self.kind == "Job" && self.api_version == "batch/v1"
    }

    /// The row for an owner that has none: one template, and no count.
    pub(crate) fn unlisted() -> &'static Self {
        static UNLISTED: LazyLock<WorkloadKind> = LazyLock::new(|| WorkloadKind {
            gang: GangPolicy::WithMinimum,
            pod_sets: vec![PodSetFields {
                template: Pointer("/spec/template".into()),
                ..PodSetFields::default()
            }],
            ..WorkloadKind::default()
        });
        &UNLISTED
    }

    pub(crate) fn batch_job() -> &'static Self {
        BUILT_IN.iter().find(|row| row.is_batch_job()).expect("the table has a row for Jobs")
    }
}

impl WorkloadKinds {
    /// `yaml` is a list of rows. One replaces the built-in row of its kind and version.
    pub fn with(yaml: &str) -> Result<Self, FieldError> {
        Ok(Self { added: parse(yaml)? })
    }

    pub fn iter(&self) -> impl Iterator<Item = &WorkloadKind> {
        let is_replaced = |row: &WorkloadKind| {
            self.added
                .iter()
                .any(|added| added.kind == row.kind && added.api_version == row.api_version)
        };
        self.added.iter().chain(BUILT_IN.iter().filter(move |row| !is_replaced(row)))
    }

    /// The row of that version, or else of another version in the same group.
    pub fn find(&self, api_version: &str, kind: &str) -> Option<&WorkloadKind> {
        let of_group = |row: &&WorkloadKind| {
            row.kind == kind && group_of(&row.api_version) == group_of(api_version)
        };
        self.iter().filter(of_group).min_by_key(|row| row.api_version != api_version)
    }

    pub fn of(&self, object: &Value) -> Option<&WorkloadKind> {
        self.find(text(&object["apiVersion"]), text(&object["kind"]))
    }
}
