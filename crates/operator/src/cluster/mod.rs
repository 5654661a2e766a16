//! All that the operator does to a cluster. An object is named by any JSON that has its
//! `apiVersion`, its `kind`, and the name and namespace in its `metadata`.

mod fake;

use async_trait::async_trait;
use berth_kube::resources::resource;
use berth_kube::{Api, ApiError, Call};
use berth_manifest::text;
pub use fake::FakeCluster;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};
use serde_json::Value;

use crate::names::OPERATOR;
use crate::object::metadata;

#[async_trait]
pub trait Cluster: Send + Sync {
    async fn get(&self, object: &Value) -> Result<Option<Value>, ApiError>;
    /// Fails with 409 if the object exists.
    async fn create(&self, object: &Value) -> Result<(), ApiError>;
    /// Server-side apply: sets the given fields, drops the fields that only the last apply had, and
    /// leaves all others.
    async fn apply(&self, object: &Value) -> Result<Value, ApiError>;
    /// Fails with 404 if the object is missing, and with 409 if the patch's `resourceVersion` is stale.
    async fn merge(&self, object: &Value, patch: Value) -> Result<(), ApiError>;
    /// Succeeds if the object is missing.
    async fn delete(&self, object: &Value) -> Result<(), ApiError>;
    /// Succeeds if the object is missing.
    async fn set_status(&self, object: &Value, status: Value) -> Result<(), ApiError>;
}

fn path(object: &Value, name: &Value) -> String {
    let plural = (text(&object["kind"]).to_lowercase() + "s").replace("policys", "policies");
    resource(text(&object["apiVersion"]), "", &plural)
        .path(text(&object["metadata"]["namespace"]), text(name))
}

fn path_of(object: &Value) -> String {
    path(object, &object["metadata"]["name"])
}

fn ignore_not_found(response: Result<Value, ApiError>) -> Result<(), ApiError> {
    response.map(drop).or_else(|error| if error.code == 404 { Ok(()) } else { Err(error) })
}

#[async_trait]
impl Cluster for Api {
    async fn get(&self, object: &Value) -> Result<Option<Value>, ApiError> {
        self.find(path_of(object)).await
    }

    async fn create(&self, object: &Value) -> Result<(), ApiError> {
        self.send(&Call::create(path(object, &Value::Null), object)).await.map(drop)
    }

    async fn apply(&self, object: &Value) -> Result<Value, ApiError> {
        self.send(&Call::apply(path_of(object), OPERATOR, object.clone())).await
    }

    async fn merge(&self, object: &Value, patch: Value) -> Result<(), ApiError> {
        self.send(&Call::merge(path_of(object), patch)).await.map(drop)
    }

    async fn delete(&self, object: &Value) -> Result<(), ApiError> {
        let options = DeleteOptions {
            propagation_policy: Some("Background".into()),
            preconditions: Some(Preconditions {
                uid: metadata(object).uid,
                resource_version: None,
            }),
            ..DeleteOptions::default()
        };
        ignore_not_found(self.send(&Call::delete(path_of(object), options)).await)
    }

    async fn set_status(&self, object: &Value, status: Value) -> Result<(), ApiError> {
        ignore_not_found(self.send(&Call::set_status(path_of(object), status)).await)
    }
}
