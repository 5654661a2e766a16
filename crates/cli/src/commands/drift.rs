//! `berth drift`.

use berth_api::Resource;
use berth_manifest::{items, labels_in, text};
use berth_model::names;
use berth_model::object::Spec;
use berth_rules::RuleSet;
use serde_json::Value;

use super::JsonOutput;
use crate::connection::Connection;
use crate::output;

/// List the running pods that no longer match their rules
///
/// Rules run once, when a pod is created. These pods would differ if they were created now.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth drift
  berth drift -n ml -o json")]
pub struct Drift {
    /// Only this namespace's pods [default: all that the token may see]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<JsonOutput>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Drifted {
    namespace: String,
    name: String,
    /// Rules that would change the pod now.
    not_applied: Vec<String>,
    /// Rules that changed the pod, and are gone or no longer match.
    no_longer_matching: Vec<String>,
}

fn drift_of(rules: &RuleSet, mut pod: Value) -> Option<Drifted> {
    // Kubernetes adds these tolerations to every pod, whatever a rule says.
    if let Some(tolerations) = pod["spec"]["tolerations"].as_array_mut() {
        tolerations.retain(|toleration| {
            !(toleration["tolerationSeconds"].is_number()
                && text(&toleration["key"]).starts_with("node.kubernetes.io/"))
        });
    }
    let metadata = &pod["metadata"];
    let namespace = text(&metadata["namespace"]);
    let labels = labels_in(&metadata["labels"]);
    let patched = rules.patch(namespace, &labels, &pod);
    let matching = rules.matching_references(namespace, &labels);
    let applied =
        text(&metadata["annotations"][names::APPLIED_RULES]).split(',').map(str::to_owned);
    let drifted = Drifted {
        namespace: namespace.to_owned(),
        name: text(&metadata["name"]).to_owned(),
        not_applied: if patched.patch.is_empty() { Vec::new() } else { patched.applied },
        no_longer_matching: applied
            .filter(|rule| !rule.is_empty() && !matching.contains(rule))
            .collect(),
    };
    let is_exempt = items(&metadata["ownerReferences"])
        .iter()
        .any(|owner| ["DaemonSet", "Node"].contains(&text(&owner["kind"])));
    let is_same = drifted.not_applied.is_empty() && drifted.no_longer_matching.is_empty();
    (pod["status"]["phase"] == "Running" && !is_exempt && !is_same).then_some(drifted)
}

impl Drift {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let query: Vec<_> =
            self.namespace.iter().map(|namespace| ("namespace", namespace.as_str())).collect();
        let list = |resource| -> anyhow::Result<Vec<Value>> {
            Ok(serde_json::from_slice::<berth_api::List>(&client.list(resource, &query)?)?.items)
        };
        let mut rules = Vec::new();
        for rule in list(Resource::Rules)? {
            if let Spec::Rule(rule) =
                berth_manifest::decode(0, rule, &Default::default(), |_| {})?.object.spec
            {
                rules.push(rule);
            }
        }
        let rules = RuleSet::new(rules);
        let drifted: Vec<Drifted> =
            list(Resource::Pods)?.into_iter().filter_map(|pod| drift_of(&rules, pod)).collect();
        if self.output.is_some() {
            return output::print_json(&drifted);
        }
        if drifted.is_empty() {
            return output::print("Every running pod matches its rules.");
        }
        let listed =
            |rules: Vec<String>| if rules.is_empty() { "-".to_owned() } else { rules.join(",") };
        let rows = drifted.into_iter().map(|pod| {
            [pod.namespace, pod.name, listed(pod.not_applied), listed(pod.no_longer_matching)]
        });
        output::print(output::table(
            &["NAMESPACE", "NAME", "NOT APPLIED", "NO LONGER MATCHING"],
            rows,
        ))
    }
}
