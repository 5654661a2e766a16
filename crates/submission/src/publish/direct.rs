//! Publishes one pod that was never staged, with the same checks as any other.

use berth_ledger::{Ledger, Result, SMALL_ATTACHMENT_BYTES};
use berth_model::access::Caller;
use berth_model::error::Refusal;
use berth_model::names;
use berth_model::object::{Object, Spec};
use berth_model::request::PublishResponse;
use futures_util::future::BoxFuture;
use uuid::Uuid;

use super::publisher::{Origin, Publisher};

pub struct DirectRequest<'a> {
    pub caller: &'a Caller,
    pub request_id: Uuid,
    pub object: Object,
    /// The id and the sealed bytes of each attachment that came with the request.
    pub attachments: &'a [(Uuid, &'a [u8])],
}

pub struct DirectResponse {
    pub published: PublishResponse,
    /// The pod's number, as a job.
    pub number: Option<i64>,
}

impl<'a> DirectRequest<'a> {
    /// Gangs, Jobs, arrays and dependencies need joins, whose plans must not be kept.
    fn is_small(&self) -> bool {
        let Spec::Pod(pod) = &self.object.spec else { return false };
        pod.binding().is_none()
            && pod.gates.dependencies.is_empty()
            && names::label(&pod.labels, names::ARRAY_LABEL).is_none()
            && self.attachments.iter().all(|(_, sealed)| sealed.len() <= SMALL_ATTACHMENT_BYTES)
    }

    /// `None`, with nothing changed, if the request must be staged: it is not small, or a rule may
    /// apply, or it is a repeat. No refusal is stored, so after any error it must be staged too.
    pub fn publish(self, ledger: &'a Ledger) -> BoxFuture<'a, Result<Option<DirectResponse>>> {
        Box::pin(async move {
            if !self.is_small() {
                return Ok(None);
            }
            let key = self.object.key.clone();
            let mut tx = ledger.begin_small().await?;
            if tx.has_rules_for(&key.namespace).await? {
                tx.rollback().await?;
                return Ok(None);
            }
            tx.store_small_attachments(&self.caller.name, self.attachments).await?;

            let catalog = tx.catalog().await?;
            let mut publisher = Publisher::new(&mut tx, Origin::of(self.caller, 1), catalog, 1);
            publisher.submit(vec![self.object]).await?;
            let published = publisher.finish().await?;

            let response = Ok::<_, Refusal>(&published);
            if !tx.store_first_response(self.request_id, &response).await? {
                tx.rollback().await?;
                return Ok(None);
            }
            let number = tx.number_of_pod(&key.namespace, &key.name).await?;
            tx.commit().await?;
            Ok(Some(DirectResponse { published, number }))
        })
    }
}
