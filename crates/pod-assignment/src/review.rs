//! What the admission webhook makes of each object: it changes pods, suspends the workloads that
//! were written for Kueue, and refuses those of Berth's own objects that it could not take.

use std::time::Duration;

use berth_ledger::Ledger;
use berth_manifest::{
    Metadata, RelatedObjects, WorkloadKind, WorkloadKinds, WorkloadSource, decode, items, text,
};
use berth_model::error::FieldError;
use berth_model::object::Kind;
use berth_model::rule::Rule;
use berth_model::{HashMap, names};
use berth_rules::{Mutation, RuleSet, admit, revert_card_changes};
use berth_settings::{KubernetesSettings, PodRouting};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::timeout;

/// Well within the API server's timeout for a webhook.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Reviewer {
    ledger: Ledger,
    pod_routing: PodRouting,
    kinds: WorkloadKinds,
    /// The rules that were last read, by namespace. Cluster rules are under "".
    last_rules: Mutex<HashMap<String, Vec<Rule>>>,
}

impl Reviewer {
    pub async fn new(ledger: Ledger, settings: &KubernetesSettings) -> anyhow::Result<Self> {
        let reviewer = Self {
            ledger,
            pod_routing: settings.pod_routing.clone(),
            kinds: berth_kube::read_workload_kinds(settings.workload_kinds_file.as_deref())?,
            last_rules: Mutex::default(),
        };
        reviewer.rules("").await;
        Ok(reviewer)
    }

    /// Falls back to the rules that were last read while Postgres is down, since a pod must still
    /// be routed.
    async fn rules(&self, namespace: &str) -> RuleSet {
        let read = timeout(READ_TIMEOUT, self.ledger.rules(Some(&[namespace]), None)).await;
        let mut last_rules = self.last_rules.lock();
        if let Ok(Ok(rules)) = read {
            last_rules.remove("");
            last_rules.remove(namespace);
            for rule in rules {
                last_rules
                    .entry(rule.namespace.clone().unwrap_or_default())
                    .or_default()
                    .push(rule);
            }
        } else {
            tracing::warn!("the rules cannot be read, so a pod gets those that were last known");
        }
        let known = ["", namespace].into_iter().filter_map(|scope| last_rules.get(scope));
        RuleSet::new(known.flatten().cloned())
    }

    /// `is_labelled` says whether the namespace has the label that routes it. `None` for a request
    /// that is of no concern to Berth.
    pub async fn review(
        &self,
        request: &Value,
        is_labelled: bool,
    ) -> Option<Result<Mutation, FieldError>> {
        let object = &request["object"];
        let namespace = text(&request["namespace"]);
        let is_routed = |scheduler: &str| {
            self.pod_routing.is_routed_to_berth(namespace, is_labelled, scheduler)
        };
        if !request["subResource"].is_null() {
            return None;
        }
        if let Some(kind) = self.kinds.of(object).filter(|_| request["operation"] == "CREATE") {
            return self.suspend(kind, object, is_routed).map(Ok);
        }
        if object["apiVersion"] == names::API_VERSION
            && object["spec"] != request["oldObject"]["spec"]
        {
            return Some(self.check(object).await);
        }
        if request["kind"]["kind"] != "Pod" {
            return None;
        }
        if !(object["spec"].is_object() && object["metadata"].is_object()) {
            return Some(Err(FieldError::new(
                "request.object",
                "must be a Pod, with metadata and a spec",
            )));
        }
        match text(&request["operation"]) {
            "CREATE" => {
                let is_routed = is_routed(text(&object["spec"]["schedulerName"]));
                Some(admit(object, namespace, &self.rules(namespace).await, is_routed))
            }
            "UPDATE" => Some(Ok(revert_card_changes(object, &request["oldObject"]))),
            _ => None,
        }
    }

    /// Kueue suspends a new workload, so its users need not.
    fn suspend(
        &self,
        kind: &WorkloadKind,
        object: &Value,
        is_routed: impl Fn(&str) -> bool,
    ) -> Option<Mutation> {
        let owners = items(&object["metadata"]["ownerReferences"]);
        if !kind.can_suspend(object) || owners.iter().any(|owner| self.kinds.of(owner).is_some()) {
            return None;
        }
        let related = RelatedObjects::default();
        // A TrainJob's templates are in its runtime, which only kube-bridge knows.
        let is_ours = match WorkloadSource::new(kind, object, None, &related) {
            Ok(source) => {
                source.read(&Metadata::default(), &related).ok()?.scheduler_names().all(is_routed)
            }
            Err(_) => is_routed(""),
        };
        let mut suspended = object.clone();
        json_patch::merge(&mut suspended, &kind.suspend_patch(true));
        // A copy of a workload that has run would otherwise count as suspended by its user.
        if let Some(Value::Object(annotations)) = suspended.pointer_mut("/metadata/annotations") {
            annotations.remove(names::RESUMED);
        }
        is_ours
            .then(|| Mutation { patch: json_patch::diff(object, &suspended), warnings: Vec::new() })
    }

    /// What only the tree of queues forbids is a warning, since the edit that mends it may come next.
    async fn check(&self, object: &Value) -> Result<Mutation, FieldError> {
        let mut object = object.clone();
        if !object["metadata"]["name"].is_string() {
            object["metadata"]["name"] = "generated".into();
        }
        let decoded = decode(0, object, &RelatedObjects::default(), |_| {})
            .map_err(|refusal| refusal.error)?;
        let mut warnings: Vec<String> = decoded.warnings.iter().map(ToString::to_string).collect();
        if decoded.object.key.kind == Kind::Queue
            && let Ok(Ok(mut catalog)) = timeout(READ_TIMEOUT, self.ledger.catalog()).await
            && let Err(refusal) = catalog.extend(&[decoded.object])
        {
            warnings.push(format!("{}; it takes effect only once that is mended", refusal.error));
        }
        Ok(Mutation { warnings, ..Mutation::default() })
    }
}
