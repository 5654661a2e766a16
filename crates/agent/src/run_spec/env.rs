//! A container's environment. Of the agent's environment, only PATH is passed on.

use std::collections::BTreeMap;

use berth_model::error::FieldError;
use berth_model::names;
use berth_model::placement::Grant;
use k8s_openapi::api::core::v1::EnvVar;
use serde_json::Value;

use super::{ContainerContext, Resolver, visible_ordinals};
use crate::gpus::amd;

/// Marks every process of a run, so that the processes can be found if the supervisor dies.
pub const RUN_ID: &str = "POD_RUN_ID";
pub const NVIDIA_VISIBLE_DEVICES: &str = names::NVIDIA_VISIBLE_DEVICES;
pub const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
pub const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";

type Env = BTreeMap<String, String>;

pub fn share_env(card: &Grant) -> [(&'static str, String); 2] {
    [
        ("BERTH_GPU_MILLI", card.milli.to_string()),
        ("BERTH_GPU_MEMORY_MIB", card.memory_mib.to_string()),
    ]
}

impl Resolver<'_> {
    /// The pod's variables win over its plugins', as with the kubelet, but cannot expose other cards.
    pub(super) fn env(
        &self,
        context: ContainerContext,
        of_plugins: &Env,
        has_image: bool,
    ) -> Result<Env, FieldError> {
        let mut all = Env::new();
        if !has_image {
            let path =
                std::env::var("PATH").unwrap_or_else(|_| "/usr/local/bin:/usr/bin:/bin".into());
            all.insert("PATH".into(), path);
            all.extend(self.inputs.environment.inherited.clone());
            if let Some(account) = &self.account {
                all.extend(["USER", "LOGNAME"].map(|name| (name.into(), account.name.clone())));
            }
            if let Some(dir) = &self.gpus.fake_dir {
                all.insert("BERTH_FAKE_GPU_DIR".into(), dir.display().to_string());
            }
        }
        all.extend(self.downward_env(context));
        all.extend(self.credential_env());
        all.extend(of_plugins.clone());
        all.extend(self.inputs.environment.named.clone());
        for (index, source) in context.container.env_from.iter().flatten().enumerate() {
            all.extend(
                self.env_from(source)
                    .map_err(|cause| FieldError::new(format!("envFrom[{index}]"), cause))?,
            );
        }
        for (index, given) in context.container.env.iter().flatten().enumerate() {
            let value = self
                .value_of(given, context, &all)
                .map_err(|cause| FieldError::new(format!("env[{index}]"), cause))?;
            all.extend(value.map(|value| (given.name.clone(), value)));
        }

        let cards = context.cards().map(|card| card.id).collect::<Vec<_>>().join(",");
        let visible = of_plugins
            .get(NVIDIA_VISIBLE_DEVICES)
            .cloned()
            .unwrap_or_else(|| if cards.is_empty() { "void".into() } else { cards.clone() });
        // A plugin may show devices that are not cards, such as MIG instances. A container with an
        // image sees only the plugin's devices anyway.
        let for_cuda = match of_plugins.get(NVIDIA_VISIBLE_DEVICES) {
            Some(_) if has_image => None,
            Some(_) if cards.is_empty() => Some(visible.clone()),
            // Only a privileged container is shown the cards of others.
            None if has_image && !self.security(context)?.is_privileged => {
                Some(visible_ordinals(context.cards().count()))
            }
            _ => Some(cards),
        };
        if let Some(ids) = of_plugins.get(CUDA_VISIBLE_DEVICES).cloned().or(for_cuda) {
            all.insert(CUDA_VISIBLE_DEVICES.to_owned(), ids);
        }
        all.extend([
            (NVIDIA_VISIBLE_DEVICES.to_owned(), visible),
            (RUN_ID.to_owned(), context.desired.id.to_string()),
        ]);
        self.set_amd_variables(context, has_image, &mut all)?;
        Ok(all)
    }

    fn set_amd_variables(
        &self,
        context: ContainerContext,
        has_image: bool,
        all: &mut Env,
    ) -> Result<(), FieldError> {
        let cards = self.amd_cards(context);
        // With no card, an empty `CUDA_VISIBLE_DEVICES` hides them all from HIP too.
        if cards.is_empty() {
            return Ok(());
        }
        let are_others_hidden = has_image && !self.security(context)?.is_privileged;
        all.insert(
            ROCR_VISIBLE_DEVICES.to_owned(),
            amd::visible_devices(&cards, are_others_hidden),
        );
        // ROCm filters those cards again by each of the variables below. Ray needs the first to be set.
        all.insert("HIP_VISIBLE_DEVICES".to_owned(), visible_ordinals(cards.len()));
        all.remove("GPU_DEVICE_ORDINAL");
        if self.nvidia_ids(context).is_empty() {
            all.remove(CUDA_VISIBLE_DEVICES);
        }
        Ok(())
    }

    /// With these, a command in the pod reaches the gateway as this agent does.
    fn credential_env(&self) -> Env {
        let Some(credential) = &self.inputs.credential else { return Env::new() };
        let trust = self.settings.trust_for_others();
        let variables = [
            ("BERTH_SERVER", Some(self.server.to_owned())),
            ("BERTH_TOKEN", Some(credential.clone())),
            ("BERTH_CA", trust.ca.map(String::from)),
            ("BERTH_CA_FILE", trust.ca_file.map(|file| file.display().to_string())),
            ("BERTH_ALLOW_PLAIN_HTTP", trust.allow_plain_http.then(|| true.to_string())),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    fn downward_env(&self, context: ContainerContext) -> Env {
        let metadata = &context.pod.metadata;
        let mut all = vec![
            ("POD_NAME", metadata.name.clone().unwrap_or_default()),
            ("POD_NAMESPACE", metadata.namespace.clone().unwrap_or_default()),
            ("NODE_NAME", self.node_name.to_owned()),
            ("POD_ATTEMPT", context.desired.id.attempt.to_string()),
        ];
        let index = metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get("batch.kubernetes.io/job-completion-index"));
        all.extend(index.map(|index| ("JOB_COMPLETION_INDEX", index.clone())));
        all.extend(context.cards().min_by_key(|card| card.memory_mib).iter().flat_map(share_env));
        let port = context.desired.gang.as_ref().map(|gang| gang.port).or(self.rendezvous_port);
        if let Some(port) = port {
            all.extend(["MASTER_PORT", "PET_MASTER_PORT"].map(|name| (name, port.to_string())));
        }
        if let Some(gang) = &context.desired.gang {
            // Accelerate trains alone without these. With several cards a launcher sets them, and
            // Lightning would start no workers if they were set already.
            if self.gpus_of(context).map(|devices| devices.ids.len()).sum::<usize>() == 1 {
                all.extend([("LOCAL_RANK", "0".to_owned()), ("LOCAL_WORLD_SIZE", "1".to_owned())]);
            }
            // On one host NCCL would open the other members' cards, which the fence refuses.
            all.push(("NCCL_HOSTID", context.desired.id.to_string()));
            // torchrun reads the PET_ names; a program started without torchrun reads the others.
            let named: [(&[&str], String); 3] = [
                (&["RANK", "NODE_RANK", "PET_NODE_RANK"], gang.rank.to_string()),
                (&["WORLD_SIZE", "NNODES", "PET_NNODES"], gang.size.to_string()),
                (&["MASTER_ADDR", "PET_MASTER_ADDR"], gang.address.clone()),
            ];
            all.extend(
                named
                    .iter()
                    .flat_map(|(names, value)| names.iter().map(|name| (*name, value.clone()))),
            );
        }
        all.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(of_resource_plugins(context))
            .collect()
    }

    /// `None` for an optional key that is missing.
    fn value_of(
        &self,
        given: &EnvVar,
        context: ContainerContext,
        so_far: &Env,
    ) -> Result<Option<String>, String> {
        let text = given.value.as_deref().unwrap_or_default();
        if given.name.is_empty() || given.name.contains(['=', '\0']) || text.contains('\0') {
            return Err("cannot be set: its name is empty or has '=', or it holds a NUL".into());
        }
        let Some(source) = &given.value_from else { return Ok(Some(expand(text, so_far))) };
        let Some(field) = &source.field_ref else { return self.value_from_data(source) };
        let path = &field.field_path;
        let metadata = &context.desired.pod["metadata"];
        let value =
            match path.strip_prefix("metadata.").map(|field| (field, field.split_once("['"))) {
                Some((_, Some((map, key)))) => {
                    Some(metadata[map][key.trim_end_matches("']")].as_str().unwrap_or_default())
                }
                Some((field, None)) => metadata[field].as_str(),
                None if path == "spec.nodeName" => Some(self.node_name),
                None => ["status.hostIP", "status.podIP"]
                    .contains(&path.as_str())
                    .then_some(self.address),
            };
        Ok(Some(value.ok_or("its fieldRef names a field that is not supported")?.to_owned()))
    }
}

/// Each plugin's parameters as JSON, and the variables that the parameters name under `env`.
fn of_resource_plugins(context: ContainerContext) -> Env {
    let text = context.desired.pod["metadata"]["annotations"][names::RESOURCE_PARAMS].as_str();
    let all: BTreeMap<String, Value> =
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut env = Env::new();
    for (plugin, params) in all {
        let given = params["env"].as_object().into_iter().flatten();
        let given = given.filter(|(name, _)| !name.is_empty() && !name.contains('='));
        env.extend(
            given.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))),
        );
        let name = plugin.to_uppercase().replace(['-', '.'], "_");
        env.insert(format!("BERTH_RESOURCE_{name}"), params.to_string());
    }
    env
}

/// As Kubernetes does: `$(NAME)` is replaced if it is set, and `$$` is one `$`.
pub fn expand(text: &str, env: &Env) -> String {
    // A few variables that each repeat the one before would otherwise fill the memory. Linux's
    // limit on one variable is lower than this.
    const BYTES_MAX: usize = 256 << 10;
    let mut done = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$').filter(|_| done.len() < BYTES_MAX) {
        let reference = after.strip_prefix('(').and_then(|inside| inside.split_once(')'));
        let found = reference.and_then(|(name, after)| Some((env.get(name)?.as_str(), after)));
        let (value, after) = found.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        done.extend([before, value]);
        rest = after;
    }
    done + rest
}
