//! A container's security fields. Each is honoured, or refused by name.

use berth_model::error::FieldError;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ContainerContext, Resolver, not_allowed};
use crate::host::accounts::Account;

/// These fields only say how other fields are applied, or are for another system.
const IGNORED_FIELDS: [&str; 3] = ["fsGroupChangePolicy", "seLinuxChangePolicy", "windowsOptions"];

/// The security settings of a container with an image.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Security {
    pub user: Option<i64>,
    pub group: Option<i64>,
    #[serde(rename = "more_groups")]
    pub supplemental_groups: Vec<i64>,
    pub must_not_be_root: bool,
    pub is_privileged: bool,
    pub may_escalate: bool,
    pub has_read_only_root: bool,
    pub shares_host_pids: bool,
    pub shares_host_ipc: bool,
    /// Docker's names of the confinements that are lifted.
    pub unconfined: Vec<String>,
    pub added_capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
}

fn is_set(value: &Value) -> bool {
    ![json!(null), json!(""), json!([]), json!({})].contains(value)
}

impl ContainerContext<'_> {
    /// The fields that are set, each with its path. A container's `securityContext` wins over its pod's.
    fn security_fields(self) -> Vec<(String, Value)> {
        let mut merged = Map::new();
        for given in [json!(self.spec.security_context), json!(self.container.security_context)] {
            merged.extend(given.as_object().cloned().unwrap_or_default());
        }
        merged.retain(|field, _| !IGNORED_FIELDS.contains(&field.as_str()));
        let of_pod = [
            ("hostPID", json!(self.spec.host_pid)),
            ("hostIPC", json!(self.spec.host_ipc)),
            ("hostUsers", json!(self.spec.host_users)),
            ("shareProcessNamespace", json!(self.spec.share_process_namespace)),
            ("runtimeClassName", json!(self.spec.runtime_class_name)),
        ];
        let merged =
            merged.into_iter().map(|(field, value)| (format!("securityContext.{field}"), value));
        let all = merged.chain(of_pod.map(|(field, value)| (field.to_owned(), value)));
        all.filter(|(_, value)| is_set(value)).collect()
    }
}

/// Whether the value is what applies anyway, to a process and a container alike.
fn is_default(field: &str, value: &Value) -> bool {
    match field {
        "hostUsers" => value == true,
        "runtimeClassName" => value == "nvidia",
        "supplementalGroupsPolicy" => value == "Merge",
        "procMount" => value == "Default",
        "capabilities" => !is_set(&value["add"]) && !is_set(&value["drop"]),
        _ => value == false,
    }
}

fn field_name(path: &str) -> &str {
    path.trim_start_matches("securityContext.")
}

pub(super) fn check_process(
    context: ContainerContext,
    account: &Account,
) -> Result<(), FieldError> {
    for (path, value) in context.security_fields() {
        let field = field_name(&path);
        let is_honoured = match field {
            "runAsUser" => value == account.uid,
            "runAsGroup" => value == account.gid,
            "runAsNonRoot" => value == false || account.uid != 0,
            "capabilities" => !is_set(&value["add"]) && account.uid != 0,
            "seccompProfile" | "appArmorProfile" => value["type"] == "Unconfined",
            "hostPID" | "hostIPC" | "shareProcessNamespace" => true,
            _ => is_default(field, &value),
        };
        if is_honoured {
            continue;
        }
        let cause = if field.starts_with("runAs") {
            let Account { name, uid, gid, .. } = account;
            format!("a plain process runs as its token's account, which is {name} ({uid}:{gid})")
        } else {
            "cannot be honoured for a plain process; give it an image".to_owned()
        };
        return Err(FieldError::new(path, cause));
    }
    Ok(())
}

/// What honouring a security field takes.
enum Support {
    Unprivileged,
    /// The node must allow privileged containers.
    Privileged,
    Unsupported,
}

impl Security {
    fn apply(&mut self, field: &str, value: &Value) -> Support {
        let words = |list: &Value| serde_json::from_value(list.clone()).unwrap_or_default();
        match field {
            _ if is_default(field, value) => {}
            "runAsUser" => self.user = value.as_i64(),
            "runAsGroup" => self.group = value.as_i64(),
            "fsGroup" => self.supplemental_groups.extend(value.as_i64()),
            "supplementalGroups" => self
                .supplemental_groups
                .extend(berth_manifest::items(value).iter().filter_map(Value::as_i64)),
            "runAsNonRoot" => self.must_not_be_root = true,
            "readOnlyRootFilesystem" => self.has_read_only_root = true,
            "capabilities" => {
                self.added_capabilities = words(&value["add"]);
                self.dropped_capabilities = words(&value["drop"]);
                if !self.added_capabilities.is_empty() {
                    return Support::Privileged;
                }
            }
            "seccompProfile" | "appArmorProfile" if value["type"] == "RuntimeDefault" => {}
            _ => return self.apply_privileged(field, value),
        }
        Support::Unprivileged
    }

    fn apply_privileged(&mut self, field: &str, value: &Value) -> Support {
        let is_unconfined = value["type"] == "Unconfined";
        match field {
            "privileged" => self.is_privileged = true,
            "allowPrivilegeEscalation" => self.may_escalate = true,
            "hostPID" => self.shares_host_pids = true,
            "hostIPC" => self.shares_host_ipc = true,
            "seccompProfile" if is_unconfined => self.unconfined.push("seccomp".into()),
            "appArmorProfile" if is_unconfined => self.unconfined.push("apparmor".into()),
            _ => return Support::Unsupported,
        }
        Support::Privileged
    }
}

impl Resolver<'_> {
    pub(super) fn security(&self, context: ContainerContext) -> Result<Security, FieldError> {
        let mut security = Security::default();
        for (path, value) in context.security_fields() {
            match security.apply(field_name(&path), &value) {
                Support::Unsupported => {
                    return Err(FieldError::new(path, "cannot be honoured off Kubernetes"));
                }
                Support::Privileged if !self.settings.allow.privileged => {
                    return Err(not_allowed(&path, "privileged containers", "allow_privileged"));
                }
                Support::Privileged | Support::Unprivileged => {}
            }
        }
        Ok(security)
    }
}
