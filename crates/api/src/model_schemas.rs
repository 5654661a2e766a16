//! OpenAPI schemas for the three types of `berth_model` that bodies embed. That crate does not
//! depend on utoipa, so a test keeps each schema in step with its type.

#![allow(dead_code, reason = "these types are only described, never built")]

use utoipa::ToSchema;

/// A fault in one object of a call, or a warning about it.
#[derive(ToSchema)]
#[schema(as = Finding)]
pub struct RefusalSchema {
    /// The object's position in the call, from 0.
    index: usize,
    object: String,
    /// Such as `spec.containers[0].name`; empty for the object as a whole.
    field: String,
    cause: String,
    /// The object is sound, but this token may not write it.
    forbidden: Option<bool>,
}

#[derive(ToSchema)]
#[schema(rename_all = "lowercase", as = Role)]
pub enum TokenRoleSchema {
    Administrator,
    User,
    Viewer,
    Node,
}

#[derive(ToSchema)]
#[schema(as = Holder)]
pub struct CallerSchema {
    name: String,
    role: TokenRoleSchema,
    namespaces: Vec<String>,
    queues: Vec<String>,
    node: Option<String>,
    /// The Unix account that its plain processes run as.
    user: Option<String>,
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use berth_model::access::{Caller, TokenRole};
    use berth_model::error::FieldError;
    use serde_json::{Value, json};
    use utoipa::PartialSchema;

    use super::*;

    fn keys(object: &Value) -> BTreeSet<String> {
        object.as_object().unwrap().keys().cloned().collect()
    }

    #[test]
    fn each_schema_matches_the_json_of_its_type() {
        let refusal = FieldError::forbidden("spec", "no").in_object(0, "Pod a");
        assert_eq!(keys(&json!(RefusalSchema::schema())["properties"]), keys(&json!(refusal)));
        let caller = Caller::administrator("admin");
        assert_eq!(keys(&json!(CallerSchema::schema())["properties"]), keys(&json!(caller)));
        assert_eq!(json!(TokenRoleSchema::schema())["enum"], json!(TokenRole::ALL));
    }
}
