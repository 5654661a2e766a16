//! The pages of jobs.

use axum::extract::{Path, Query, State};
use berth_dashboard::jobs::{self, JOBS_SHOWN, JobsQuery};
use berth_model::access::TokenRole;

use super::{PageRequest, PageResult};
use crate::GatewayState;
use crate::jobs::reports::JobQuery;

pub async fn list(
    State(gateway): GatewayState,
    request: PageRequest,
    Query(query): Query<JobsQuery>,
) -> PageResult {
    let caller = request.auth.caller();
    let viewer = (caller.role == TokenRole::User).then_some(caller.name.as_str());
    let owner = query.owner.as_deref().or(viewer).unwrap_or_default().trim();
    let non_empty = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
    let wanted = JobQuery {
        owner: non_empty(owner),
        state: non_empty(&query.state),
        selector: non_empty(&query.selector),
        limit: Some(JOBS_SHOWN),
        ..JobQuery::default()
    };
    let found = gateway.list_jobs(&request.auth, wanted).await?;
    request.show(jobs::list(owner, &query, &found))
}

pub async fn report(
    State(gateway): GatewayState,
    request: PageRequest,
    Path((namespace, name)): Path<(String, String)>,
) -> PageResult {
    let report = gateway.job_report(&request.auth, &namespace, &name).await?;
    request.show(jobs::report(&request.viewer, &report))
}
