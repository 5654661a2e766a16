//! The OpenAPI document, reduced to the names that a generated client depends on.

use std::collections::BTreeMap;

use serde_json::Value;

use super::assert_pinned;
use crate::support::cluster::Cluster;

/// Sorted. Empty if `object` is not an object.
fn fields(object: &Value) -> BTreeMap<&String, &Value> {
    object.as_object().into_iter().flatten().collect()
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn marked(name: &str, is_required: bool) -> String {
    format!("{name}{}", if is_required { "" } else { "?" })
}

fn outline(schema: &Value) -> String {
    let joined = |key: &str, separator: &str| {
        Vec::from_iter(items(&schema[key]).map(outline)).join(separator)
    };
    if let Some(reference) = schema["$ref"].as_str() {
        reference.rsplit('/').next().unwrap().to_owned()
    } else if schema["oneOf"].is_array() {
        joined("oneOf", " | ")
    } else if schema["allOf"].is_array() {
        joined("allOf", " & ")
    } else if schema["properties"].is_object() {
        let properties = fields(&schema["properties"])
            .into_keys()
            .map(|name| marked(name, items(&schema["required"]).any(|required| required == name)));
        format!("{{{}}}", Vec::from_iter(properties).join(", "))
    } else if schema["enum"].is_array() {
        schema["enum"].to_string()
    } else if schema["items"].is_object() {
        format!("list of {}", outline(&schema["items"]))
    } else {
        schema["type"].as_str().unwrap_or("any").to_owned()
    }
}

/// `label`, followed by each media type of a request or a response with its schema.
fn with_content(label: &str, message: &Value) -> String {
    let mut line = format!("  {label}");
    for (media_type, content) in fields(&message["content"]) {
        line += &format!(" {media_type}: {};", outline(&content["schema"]));
    }
    line
}

fn route_lines(route: String, operation: &Value) -> Vec<String> {
    let mut lines = vec![route];
    for parameter in items(&operation["parameters"]) {
        let name = marked(parameter["name"].as_str().unwrap(), parameter["required"] == true);
        lines.push(format!("  {} {name}", parameter["in"].as_str().unwrap()));
    }
    if operation["requestBody"].is_object() {
        lines.push(with_content("body", &operation["requestBody"]));
    }
    for (status, response) in fields(&operation["responses"]) {
        lines.push(with_content(status, response));
    }
    lines
}

#[test]
fn routes_and_schemas() {
    let document = Cluster::start().request("GET /openapi.json", &[], "").json();
    let mut lines = vec!["A name with ? is optional.".to_owned()];
    for (path, methods) in fields(&document["paths"]) {
        for (method, operation) in fields(methods) {
            lines.extend(route_lines(format!("{} {path}", method.to_uppercase()), operation));
        }
    }
    for (name, schema) in fields(&document["components"]["schemas"]) {
        lines.push(format!("{name} = {}", outline(schema)));
    }
    assert_pinned("openapi", &lines.join("\n"));
}
