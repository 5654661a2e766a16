//! Berth's CustomResourceDefinitions, derived from typed specs.
//!
//! In the submodules, a doc comment on a spec type or field becomes the description that
//! `kubectl explain` prints. Notes for maintainers are plain comments.

#![allow(clippy::duplicated_attributes, reason = "printer columns share their `type_`")]

pub mod common;
pub mod gpu_manager;
pub mod node_group;
pub mod queue;
pub mod queue_binding;
pub mod reservation;
pub mod rule;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

const HEADER: &str = "\
# Berth's CustomResourceDefinitions. `berth crds` prints this file.
# Generated from crates/kube/src/crd by `UPDATE_CRDS=1 cargo test -p berth-kube`.
";

/// The CRDs as YAML documents.
pub fn crds() -> String {
    let mut text = HEADER.to_owned();
    for definition in definitions() {
        text.push_str("---\n");
        text.push_str(&serde_saphyr::to_string(&definition).expect("JSON can be written as YAML"));
    }
    text
}

pub fn definitions() -> Vec<Value> {
    let mut node_group = finish(node_group::NodeAssignmentGroup::crd());
    // A group's name becomes part of a label's key.
    root_schema(&mut node_group)["properties"]["metadata"] =
        json!({"type": "object", "properties": {"name": {"type": "string", "maxLength": 63}}});
    vec![
        finish(queue::Queue::crd()),
        finish(queue_binding::QueueBinding::crd()),
        finish(rule::PodAssignmentRule::crd()),
        finish(rule::ClusterPodAssignmentRule::crd()),
        finish(reservation::Reservation::crd()),
        node_group,
        finish(gpu_manager::GpuManager::crd()),
    ]
}

fn root_schema(definition: &mut Value) -> &mut Value {
    &mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
}

/// Makes `spec` optional, which the derive cannot express, and simplifies the schema.
fn finish(definition: CustomResourceDefinition) -> Value {
    let mut definition = json!(definition);
    let schema = root_schema(&mut definition);
    schema["properties"]["spec"]["default"] = json!({});
    if let Some(keywords) = schema.as_object_mut() {
        keywords.remove("required");
    }
    simplify(schema);
    definition
}

/// Removes what schemars infers from Rust's types. With `nullable`, the API server would store a
/// null, where it should drop the field or apply the default.
fn simplify(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, value| match keyword.as_str() {
        "nullable" | "title" => false,
        "format" => value != "int64" && value != "double",
        _ => true,
    });
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("enum", Value::Array(variants)) => variants.retain(|variant| !variant.is_null()),
            ("items" | "additionalProperties", child) => simplify(child),
            ("properties", Value::Object(properties)) => {
                for child in properties.values_mut() {
                    simplify(child);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_has_the_generated_crds() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/berth/crds/berth.yaml");
        if std::env::var_os("UPDATE_CRDS").is_some() {
            std::fs::write(path, crds()).unwrap();
        }
        let in_chart = std::fs::read_to_string(path).unwrap();
        assert!(in_chart == crds(), "{path} is stale; run this test with UPDATE_CRDS=1");
    }

    #[test]
    fn the_yaml_parses_back_to_the_definitions() {
        let parsed: Vec<Value> = serde_saphyr::from_multiple(&crds()).unwrap();
        assert_eq!(parsed, definitions());
    }
}
