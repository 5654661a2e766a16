//! What a GPUManager's fields become, with no cluster.

use berth_kube::Resource;
use berth_manifest::{WorkloadKinds, items, text};
use berth_settings::Sources;
use serde_json::{Value, json};

use super::{SERVICES, SWEEP, manager, settings};
use crate::support::assert_mentions;
use crate::support::tools::project_file;

struct Install(Vec<Value>);

impl Install {
    async fn of(spec: &str) -> Self {
        Self(berth_operator::render(&manager("m", spec), &settings()).await.unwrap())
    }

    fn get(&self, kind: &str, name: &str) -> &Value {
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        self.0.iter().find(is_it).unwrap()
    }

    fn template(&self, name: &str) -> &Value {
        let kind = match name {
            "agent" => "DaemonSet",
            "postgres" => "StatefulSet",
            _ => "Deployment",
        };
        &self.get(kind, &format!("berth-{name}"))["spec"]["template"]
    }

    /// Null if the pod lacks the variable.
    fn variable(&self, pod: &str, name: &str) -> &Value {
        let variables = items(&self.template(pod)["spec"]["containers"][0]["env"]);
        let found = variables.iter().find(|variable| variable["name"] == name);
        found.map_or(&Value::Null, |variable| &variable["value"])
    }

    /// Sorted.
    fn bridges_verbs(&self, group: &str, resource: &str) -> Vec<&str> {
        let rules = items(&self.get("ClusterRole", "berth-kube-bridge")["rules"]).iter();
        let mut verbs: Vec<&str> = rules
            .filter(|rule| rule["apiGroups"] == json!([group]))
            .filter(|rule| items(&rule["resources"]).contains(&json!(resource)))
            .flat_map(|rule| items(&rule["verbs"]).iter().map(text))
            .collect();
        verbs.sort_unstable();
        verbs
    }
}

#[tokio::test]
async fn kube_bridge_reads_every_kind_of_workload_and_patches_only_those_that_it_suspends() {
    let install = Install::of("").await;
    for kind in WorkloadKinds::default().iter() {
        let verbs = install.bridges_verbs(Resource::from(kind).group(), &kind.resource);
        let expected = match (kind.watch == Some(false), kind.suspend.is_some()) {
            (true, _) => &["get"][..],
            (false, false) => &["get", "list", "watch"],
            (false, true) => &["get", "list", "patch", "watch"],
        };
        assert_eq!(verbs, expected, "{}", kind.kind);
    }
    assert_eq!(
        install.bridges_verbs("autoscaling.x-k8s.io", "provisioningrequests"),
        ["create", "delete", "list", "watch"]
    );
    assert_eq!(install.bridges_verbs("scheduling.volcano.sh", "podgroups/status"), ["patch"]);
}

#[tokio::test]
async fn an_added_kind_gets_its_rights_its_webhook_and_its_file() {
    let install =
        Install::of(&format!("workloadKinds: [{{{SWEEP}, suspend: /spec/paused}}]")).await;
    assert_eq!(install.bridges_verbs("example.com", "sweeps"), ["get", "list", "patch", "watch"]);
    assert_mentions(&install.get("MutatingWebhookConfiguration", "berth").to_string(), &["sweeps"]);
    let path = text(install.variable("kube-bridge", "BERTH_WORKLOAD_KINDS_FILE"));
    assert_eq!(install.variable("pod-assignment", "BERTH_WORKLOAD_KINDS_FILE"), path);
    let files = &install.get("ConfigMap", "berth-settings")["data"];
    let kinds = WorkloadKinds::with(text(&files[path.strip_prefix("/etc/berth/").unwrap()]));
    assert!(kinds.unwrap().find("example.com/v1", "Sweep").is_some());
}

#[tokio::test]
async fn variables_annotations_classes_and_a_certificate_reach_their_pods() {
    let install = Install::of(
        "env: [{name: OTEL_SDK_DISABLED, value: 'true'}], podAnnotations: {a: b}, priorityClassName: high, \
         agent: {priorityClassName: higher}, tls: {secretName: own}, \
         settings: {admission_deadline: 1m, provisioning_class: none, resume_for_autoscaler: true}",
    )
    .await;
    for service in SERVICES {
        assert_eq!(install.variable(service, "OTEL_SDK_DISABLED"), "true");
        assert_eq!(install.template(service)["metadata"]["annotations"]["a"], "b");
    }
    let class = |pod| text(&install.template(pod)["spec"]["priorityClassName"]);
    assert_eq!(
        ["gateway", "postgres", "nats", "agent"].map(class),
        ["high", "high", "high", "higher"]
    );
    assert!(install.variable("agent", "OTEL_SDK_DISABLED").is_null());

    let own_secret = |pod| {
        let mut volumes = items(&install.template(pod)["spec"]["volumes"]).iter();
        &volumes.find(|volume| volume["secret"]["secretName"] == "own").unwrap()["secret"]
    };
    assert!(own_secret("gateway")["items"].is_null());
    assert_eq!(own_secret("agent")["items"], json!([{"key": "ca.crt", "path": "ca.crt"}]));
    assert_mentions(
        text(&install.get("ConfigMap", "berth-settings")["data"]["services.toml"]),
        &["admission_deadline", "provisioning_class", "resume_for_autoscaler"],
    );
}

#[tokio::test]
async fn a_row_or_a_variable_that_would_stop_a_service_is_refused() {
    for (spec, words) in [
        (&*format!("workloadKinds: [{{{SWEEP}, suspnd: /spec/paused}}]"), "suspnd"),
        (&format!("workloadKinds: [{{{}}}]", SWEEP.replace("sweeps", "'*'")), "resource"),
        ("env: [{name: BERTH_POLICY, value: spread}]", "use spec.settings"),
        ("env: [{name: PGSSLROOTCERT, value: /ca}]", "set by the operator"),
        ("env: [{name: A}, {name: A}]", "twice"),
    ] {
        let refused = berth_operator::render(&manager("m", spec), &settings()).await.unwrap_err();
        assert_mentions(&refused.to_string(), &[spec.split(':').next().unwrap(), words]);
    }
}

#[tokio::test]
async fn an_install_has_the_quota_and_the_port_that_gke_needs() {
    let install = Install::of("").await;
    let quota = &install.get("ResourceQuota", "berth-critical-pods")["spec"];
    let classes = items(&quota["scopeSelector"]["matchExpressions"][0]["values"]);
    for pod in SERVICES.into_iter().chain(["agent", "postgres", "nats"]) {
        assert!(classes.contains(&install.template(pod)["spec"]["priorityClassName"]), "{pod}");
    }
    assert_eq!(install.variable("pod-assignment", "BERTH_WEBHOOK_LISTEN"), "[::]:10250");
}

#[tokio::test]
async fn pods_listen_on_ipv6_and_an_agent_finds_its_kubelet_by_either_kind_of_address() {
    let install = Install::of("settings: {allow_plain_http: true}").await;
    assert!(!json!(install.0).to_string().contains("0.0.0.0"));
    let url = text(install.variable("agent", "BERTH_KUBELET_URL"));
    for (node, expected) in
        [("10.0.0.7", "https://10.0.0.7:10250"), ("fd00::7", "https://[fd00::7]:10250")]
    {
        let mut sources = Sources::default();
        sources.set("kubelet_url", url.replace("$(NODE_IP)", node), "the pod");
        assert_eq!(sources.settings_without_servers().unwrap().agent.kubelet_url, expected);
    }
}

#[test]
fn the_charts_values_allow_every_field_of_a_gpu_manager() {
    let file = std::fs::read_to_string(project_file("deploy/helm/berth/values.schema.json"));
    let values: Value = serde_json::from_str(&file.unwrap()).unwrap();
    let names = values.pointer("/properties/gpuManager/properties/spec/propertyNames/enum");
    let mut allowed: Vec<&str> = items(names.unwrap()).iter().map(text).collect();
    let crd = berth_kube::crd::definitions().pop().unwrap();
    let fields = crd.pointer("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties");
    let mut fields: Vec<&String> = fields.unwrap().as_object().unwrap().keys().collect();
    allowed.sort_unstable();
    fields.sort_unstable();
    assert_eq!(allowed, fields);
}
