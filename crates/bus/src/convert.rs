//! The messages that several services share, to and from the model.

use berth_model::access::{Caller, TokenRole};
use berth_model::error::{FieldError, Refusal};
use berth_model::request::{Publication, PublishResponse};
use uuid::Uuid;

use crate::{Failure, pb};

pub fn uuid_from(field: &str, bytes: &[u8]) -> Result<Uuid, Failure> {
    Uuid::from_slice(bytes)
        .map_err(|_| Failure::invalid(format!("{field}: must be 16 bytes, not {}", bytes.len())))
}

impl From<Refusal> for pb::Refusal {
    fn from(Refusal { index, object, error }: Refusal) -> Self {
        Self {
            index: index as u64,
            object,
            field: error.field,
            cause: error.cause,
            forbidden: error.forbidden,
        }
    }
}

impl From<pb::Refusal> for Refusal {
    fn from(refusal: pb::Refusal) -> Self {
        let pb::Refusal { index, object, field, cause, forbidden } = refusal;
        FieldError { field, cause, forbidden }.in_object(index as usize, object)
    }
}

impl From<Publication> for pb::Publication {
    fn from(
        Publication { caller, request_id, staging_id, parts, documents, is_dry_run }: Publication,
    ) -> Self {
        let caller = pb::Caller {
            administrator: caller.is_administrator(),
            name: caller.name,
            queues: caller.queues,
            account: caller.account.unwrap_or_default(),
        };
        Self {
            call: request_id.into(),
            stage: staging_id.into(),
            parts,
            documents: documents as u64,
            caller: Some(caller),
            dry_run: is_dry_run,
        }
    }
}

impl TryFrom<pb::Publication> for Publication {
    type Error = Failure;

    fn try_from(message: pb::Publication) -> Result<Self, Failure> {
        let documents = usize::try_from(message.documents)
            .ok()
            .filter(|count| *count <= berth_model::limits::OBJECTS);
        let caller = message.caller.ok_or_else(|| Failure::invalid("caller: is required"))?;
        let role = if caller.administrator { TokenRole::Administrator } else { TokenRole::User };
        Ok(Self {
            caller: Caller {
                queues: caller.queues,
                account: Some(caller.account).filter(|account| !account.is_empty()),
                ..Caller::new(&caller.name, role)
            },
            request_id: uuid_from("call", &message.call)?,
            staging_id: uuid_from("stage", &message.stage)?,
            parts: message.parts,
            is_dry_run: message.dry_run,
            documents: documents
                .ok_or_else(|| Failure::invalid(berth_model::limits::too_many_objects()))?,
        })
    }
}

impl From<Result<PublishResponse, Refusal>> for pb::Published {
    fn from(response: Result<PublishResponse, Refusal>) -> Self {
        match response {
            Ok(PublishResponse { results, warnings }) => Self {
                refusal: None,
                results,
                warnings: warnings.into_iter().map(Into::into).collect(),
            },
            Err(refusal) => Self { refusal: Some(refusal.into()), ..Self::default() },
        }
    }
}

impl From<pb::Published> for Result<PublishResponse, Refusal> {
    fn from(published: pb::Published) -> Self {
        let warnings = published.warnings.into_iter().map(Into::into).collect();
        published
            .refusal
            .map_or(Ok(PublishResponse { results: published.results, warnings }), |refusal| {
                Err(refusal.into())
            })
    }
}
