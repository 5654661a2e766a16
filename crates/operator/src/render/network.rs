//! Services, NetworkPolicies and the webhook's configuration.

use k8s_openapi::api::admissionregistration::v1::{ServiceReference, WebhookClientConfig};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    LabelSelector, LabelSelectorRequirement, ObjectMeta,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::pod::{
    GATEWAY_PORT, GATEWAY_TLS_PORT, METRICS_LABEL, MONITOR_PORT, component_labels, selector,
};
use super::{Renderer, string_map, strings};
use crate::names::{APP_LABEL, COMPONENT_LABEL, GATEWAY, NATS, POSTGRES, WEBHOOK};

const WEBHOOK_SERVICE_PORT: i32 = 443;

/// Targets the pods' port of the same name.
fn service_port(name: &str, port: i32) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port,
        target_port: Some(IntOrString::String(name.into())),
        ..ServicePort::default()
    }
}

impl Renderer<'_> {
    pub(super) fn service(&self, name: &str, component: &str, ports: &[(&str, i32)]) -> Value {
        let spec = ServiceSpec {
            selector: Some(component_labels(component)),
            ports: Some(ports.iter().map(|(name, port)| service_port(name, *port)).collect()),
            ..ServiceSpec::default()
        };
        self.namespaced(name, Service { spec: Some(spec), ..Service::default() })
    }

    pub(super) fn service_objects(&self) -> [Value; 3] {
        [
            self.service(
                GATEWAY,
                "gateway",
                &[("http", GATEWAY_PORT), ("https", GATEWAY_TLS_PORT)],
            ),
            self.service(WEBHOOK, "pod-assignment", &[("webhook", WEBHOOK_SERVICE_PORT)]),
            self.metrics_service(),
        ]
    }

    fn metrics_service(&self) -> Value {
        let annotations = string_map(&[
            ("prometheus.io/scrape", "true"),
            ("prometheus.io/port", &MONITOR_PORT.to_string()),
        ]);
        let service = Service {
            metadata: ObjectMeta { annotations: Some(annotations), ..ObjectMeta::default() },
            spec: Some(ServiceSpec {
                cluster_ip: Some("None".into()),
                publish_not_ready_addresses: Some(true),
                selector: Some(string_map(&[(APP_LABEL, "berth"), (METRICS_LABEL, "true")])),
                ports: Some(vec![service_port("metrics", MONITOR_PORT)]),
                ..ServiceSpec::default()
            }),
            status: None,
        };
        self.namespaced("berth-metrics", service)
    }

    /// Only Berth's pods may reach Postgres and NATS. Agents may not: they run beside users' work.
    pub(super) fn network_policies(&self) -> [Value; 2] {
        let clients = LabelSelector {
            match_labels: Some(string_map(&[(APP_LABEL, "berth")])),
            match_expressions: Some(vec![LabelSelectorRequirement {
                key: COMPONENT_LABEL.into(),
                operator: "NotIn".into(),
                values: strings(&["agent"]),
            }]),
        };
        let peer = NetworkPolicyPeer { pod_selector: Some(clients), ..Default::default() };
        let ingress = NetworkPolicyIngressRule { from: Some(vec![peer]), ports: None };
        [(POSTGRES, "postgres"), (NATS, "nats")].map(|(name, component)| {
            let spec = NetworkPolicySpec {
                pod_selector: Some(selector(component)),
                policy_types: strings(&["Ingress"]),
                ingress: Some(vec![ingress.clone()]),
                egress: None,
            };
            self.namespaced(name, NetworkPolicy { spec: Some(spec), ..NetworkPolicy::default() })
        })
    }

    pub(super) fn webhook(&self) -> Value {
        let namespace = &self.manager.namespace;
        let service = ServiceReference {
            namespace: namespace.clone(),
            name: WEBHOOK.into(),
            port: Some(WEBHOOK_SERVICE_PORT),
            path: Some("/mutate".into()),
        };
        let configuration = berth_kube::webhook_configuration(
            json!(WebhookClientConfig { service: Some(service), ..Default::default() }),
            self.secrets.webhook_tls.get("ca.crt").map_or("", String::as_str),
            Some(namespace),
            &self.manager.pod_routing(),
            &self.workload_kinds(),
        );
        self.finish(berth_kube::WEBHOOK_NAME, configuration)
    }
}
