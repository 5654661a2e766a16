//! The resource interface: each operation over CPU, memory, devices and plugins together.

mod adjust;
mod capacity;
mod metrics;
mod nodes;
mod resize;

use std::sync::Arc;

use berth_bus::{Failure, Server};
use berth_ledger::{NodePage, RequestId};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::service::Service;

type Reply<T> = Result<T, Failure>;

pub async fn serve(server: &mut Server, service: &Arc<Service>) -> anyhow::Result<()> {
    server.serve(service.clone(), capacity::deploy_capacity).await?;
    server.serve(service.clone(), resize::resize).await?;
    server.serve(service.clone(), resize::roll_back).await?;
    server.serve(service.clone(), adjust::set_capacity).await?;
    server.serve(service.clone(), adjust::set_usage).await?;
    server.serve(service.clone(), nodes::resources).await?;
    server.serve(service.clone(), nodes::remap).await?;
    server.serve(service.clone(), nodes::most_idle).await?;
    server.serve(service.clone(), metrics::descriptions).await?;
    server.serve(service.clone(), metrics::of_nodes).await?;
    Ok(())
}

fn check_name(field: &str, name: &str) -> Reply<()> {
    berth_manifest::check_name(field, name).map_err(Failure::invalid)
}

fn page<'a>(names: &'a [String], after: &'a str, limit: u32) -> Reply<NodePage<'a>> {
    for name in names {
        check_name("nodes", name)?;
    }
    if !after.is_empty() {
        check_name("after", after)?;
    }
    Ok(NodePage { names, after, limit })
}

/// Where the next page begins, if `page` is full.
fn next_after<'a>(page: NodePage, names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let is_full = names.len() == page.limit as usize;
    names.last().filter(|_| is_full).cloned().unwrap_or_default()
}

/// Identifies a request by its digest, so that a repeat with the same `call` is recognised. A
/// relative change must have a `call`, since applying it twice would add up.
fn request_id<'a, C: berth_bus::Call>(
    request: &C,
    actor: &'a str,
    call: &str,
    is_relative: bool,
) -> Reply<RequestId<'a>> {
    if is_relative && call.is_empty() {
        return Err(Failure::invalid(
            "call: is required for a relative change, so that a retry is not applied twice",
        ));
    }
    let digest =
        Sha256::new().chain_update(C::SUBJECT).chain_update(request.encode_to_vec()).finalize();
    let id = Uuid::from_slice(&digest[..16]).ok();
    Ok(RequestId {
        actor: if actor.is_empty() { "(bus)" } else { actor },
        id: id.filter(|_| !call.is_empty()),
    })
}

fn has_sign(amounts: &std::collections::BTreeMap<String, String>) -> bool {
    amounts.values().any(|text| text.trim().starts_with(['+', '-']))
}

fn plugin_request(field: &str, json: Option<&berth_bus::pb::Json>) -> Reply<serde_json::Value> {
    let request = json.map(|json| json.value(field)).transpose()?.unwrap_or_default();
    berth_manifest::plugin_request(field, &request).map(|_| request).map_err(Failure::invalid)
}
