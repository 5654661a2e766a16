//! The credential with which a job calls the gateway itself.
//!
//! It stands for the submitter's token while the run has its allocation. The job's node sees it, so it
//! reaches only what a batch job needs. It lists what its submitter can, and acts on no other's job.

use axum::http::Method;
use berth_api as api;
use berth_ledger::{PlacedRun, Token};
use berth_model::names;

use crate::Gateway;
use crate::error::ApiError;

pub const SECRET_PREFIX: &str = "berth_job_";

const READS: [&str; 6] =
    [api::JOB_RECORDS, api::WHOAMI, api::EXPLAIN, "/v1/nodes", "/v1/queues", "/v1/priorityclasses"];

/// A token that has expired still lets its jobs go on, and requeue to save their work, but not submit.
pub fn check_route(token: &Token, method: &Method, path: &str) -> Result<(), ApiError> {
    let is_below = |route: &str| path.strip_prefix(route).is_some_and(|rest| rest.starts_with('/'));
    let is_allowed = match *method {
        Method::GET => {
            READS.contains(&path)
                || path == api::WORKLOADS
                || is_below(api::WORKLOADS)
                || is_below("/v1/streams")
        }
        Method::POST if path == api::WORKLOADS || path == api::JOB_EDITS => {
            if token.is_expired {
                return Err(ApiError::unauthorized(
                    "the token that submitted this job has expired",
                ));
            }
            true
        }
        Method::POST => path == api::JOB_STEPS || is_below(api::WORKLOADS),
        _ => false,
    };
    if !is_allowed {
        return Err(ApiError::forbidden(
            "a job's credential may only submit, list, control and enter its submitter's jobs",
        ));
    }
    Ok(())
}

impl Gateway {
    /// `None` unless the pod asks for one. Any earlier one of the pod ends.
    pub async fn make_job_credential(&self, run: &PlacedRun) -> Result<Option<String>, ApiError> {
        let is_wanted = run.manifest["metadata"]["annotations"][names::JOB_CREDENTIAL] == "true";
        if !is_wanted || run.submitted_by.is_none() {
            return Ok(None);
        }
        let secret = format!("{SECRET_PREFIX}{}", hex::encode(rand::random::<[u8; 32]>()));
        self.ledger.add_job_credential(run.id, &secret).await?;
        Ok(Some(secret))
    }
}
