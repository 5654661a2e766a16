//! The short way for a job of one pod: the gateway publishes it, with no staging and no other service.

use berth_api::WriteResponse;
use berth_bus::Topic;
use berth_model::access::Caller;
use berth_submission::{DirectRequest, DirectResponse};
use uuid::Uuid;

use crate::fit::ShapesToCheck;
use crate::permission::Writer;
use crate::secrets::Sealed;
use crate::{Gateway, writes};

/// Each takes one of the gateway's connections to Postgres. Further requests are staged.
pub const CONCURRENT_MAX: usize = 2;

pub struct DirectWrite<'a> {
    pub caller: &'a Caller,
    pub request_id: Uuid,
    /// The objects, one a line.
    pub lines: &'a str,
    pub attachments: &'a [Sealed],
}

impl DirectWrite<'_> {
    /// Gives the response and the job's number, or `None` if the request must be staged. Whatever
    /// fails or is refused here is staged too, and gets its answer there. So does a commit whose
    /// outcome is unknown, since the request keeps its id.
    pub async fn publish(self, gateway: &Gateway) -> Option<(WriteResponse, Option<i64>)> {
        let Self { caller, request_id, lines, attachments } = self;
        if lines.lines().nth(1).is_some() {
            return None;
        }
        let permit = gateway.direct_writes.try_acquire().ok()?;
        let writer = Writer { caller, enforce_rules: gateway.enforce_rules };
        let mut intake = writes::intake_for(caller);
        let object = intake.admit(lines.trim_end().as_bytes()).ok()??;
        writer.check_object(&object).ok()?;
        let mut shapes = ShapesToCheck::default();
        shapes.add(&object);

        let attachments =
            &Vec::from_iter(attachments.iter().map(|sealed| (sealed.digest, &sealed.bytes[..])));
        let request = DirectRequest { caller, request_id, object, attachments };
        let response = request.publish(&gateway.ledger).await.inspect_err(|error| {
            tracing::debug!("a job is staged after all: {}", berth_runtime::describe(error));
        });
        let DirectResponse { mut published, number } = response.ok()??;
        drop(permit);
        gateway.bus.notify(Topic::Objects).await;
        published.warnings.append(&mut intake.warnings);
        published.warnings.extend(gateway.empty_nodes.warnings(shapes).await);
        Some((writes::write_response("applied", caller, published).0, number))
    }
}
