//! The message that carries any JSON value.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use utoipa::openapi::schema::{ObjectBuilder, SchemaType};
use utoipa::openapi::{RefOr, Schema};

use crate::{Failure, pb};

impl pb::Json {
    /// Parses the text. A failure names `field`.
    pub fn value(&self, field: &str) -> Result<Value, Failure> {
        serde_json::from_str(&self.text)
            .map_err(|error| Failure::invalid(format!("{field}: is not JSON: {error}")))
    }
}

impl From<&Value> for pb::Json {
    fn from(value: &Value) -> Self {
        Self { text: value.to_string() }
    }
}

impl Serialize for pb::Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value("").unwrap_or_default().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for pb::Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(|value| Self::from(&value))
    }
}

impl utoipa::PartialSchema for pb::Json {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new().schema_type(SchemaType::AnyValue).into()
    }
}

impl utoipa::ToSchema for pb::Json {}
