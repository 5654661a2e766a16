//! The settings of kube-bridge and of the admission webhook.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use berth_model::names;

use crate::{SettingsError, Sources};

#[derive(Clone, Debug)]
pub struct KubernetesSettings {
    pub kubeconfig: Option<PathBuf>,
    pub bind_deadline: Duration,
    pub admission_deadline: Duration,
    pub workload_kinds_file: Option<PathBuf>,
    pub provisioning_class: Option<String>,
    pub resume_for_autoscaler: bool,
    pub status_writes_per_second: NonZeroU32,
    pub pod_routing: PodRouting,
    pub webhook: Option<WebhookSettings>,
}

#[derive(Clone, Debug)]
pub struct WebhookSettings {
    pub listen: SocketAddr,
    pub cert_dir: PathBuf,
}

/// The pods that the webhook gives to Berth.
#[derive(Clone, Debug, Default)]
pub struct PodRouting {
    pub namespaces: Vec<String>,
    pub schedulers: Vec<String>,
}

impl PodRouting {
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty() && self.schedulers.is_empty()
    }

    /// `is_labelled` says whether the namespace has [`names::ROUTE_LABEL`].
    pub fn is_routed_to_berth(&self, namespace: &str, is_labelled: bool, scheduler: &str) -> bool {
        let is_default = ["", "default-scheduler"].contains(&scheduler);
        scheduler == names::SCHEDULER
            || self.schedulers.iter().any(|routed| routed == scheduler)
            || (is_default
                && (is_labelled || self.namespaces.iter().any(|routed| routed == namespace)))
    }
}

impl Sources {
    pub(crate) fn kubernetes_settings(&self) -> Result<KubernetesSettings, SettingsError> {
        Ok(KubernetesSettings {
            kubeconfig: self.optional("kubeconfig")?,
            bind_deadline: self.duration("bind_deadline")?,
            admission_deadline: self.duration("admission_deadline")?,
            workload_kinds_file: self.optional("workload_kinds_file")?,
            provisioning_class: Some(self.get("provisioning_class")?)
                .filter(|class| class != "none"),
            resume_for_autoscaler: self.get("resume_for_autoscaler")?,
            status_writes_per_second: self.get("status_writes_per_second")?,
            pod_routing: PodRouting {
                namespaces: self.list("route_namespaces")?,
                schedulers: self.list("route_schedulers")?,
            },
            webhook: match (self.optional("webhook_listen")?, self.optional("webhook_cert_dir")?) {
                (Some(_), None) => {
                    return Err(self.invalid("webhook_cert_dir", "is required with webhook_listen"));
                }
                (Some(listen), Some(cert_dir)) => Some(WebhookSettings { listen, cert_dir }),
                (None, _) => None,
            },
        })
    }
}
