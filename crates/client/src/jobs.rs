//! Submitting, listing and controlling jobs.

use std::io::{BufRead, BufReader};

use anyhow::Context;
use berth_api::{
    self as api, JobList, JobNames, JobReport, RunRequest, RunResponse, StoredAttachment,
};
use berth_model::job_record::JobStep;
use ureq::http::StatusCode;

use crate::client::{Client, RESPONSE_TIMEOUT};
use crate::failure::{Failure, body_of};
use crate::retry::{RETRY_TIMEOUT, retry, retry_write};

const READ_BYTES: usize = 64 << 10;

impl Client {
    /// Every retry has the same request id, so the gateway acts once.
    fn post_once(&self, path: &str, json: &[u8]) -> anyhow::Result<Vec<u8>> {
        let request_id = uuid::Uuid::now_v7().to_string();
        let result = retry_write(|| {
            let request = self.post_request(path).header(api::IDEMPOTENCY_KEY_HEADER, &request_id);
            body_of(request.content_type("application/json").send(json))
        });
        result.map_err(|failure| self.explain(failure))
    }

    pub fn submit(&self, request: &RunRequest) -> anyhow::Result<RunResponse> {
        self.parse(&self.post_once(api::WORKLOADS, &serde_json::to_vec(request)?)?)
    }

    /// Gives the attachment's id.
    pub fn store_attachment(&self, bytes: &[u8]) -> anyhow::Result<String> {
        let send = || {
            let request = self.post_request(api::ATTACHMENTS).header("expect", "100-continue");
            body_of(request.content_type("application/octet-stream").send(bytes))
        };
        let body = retry(RETRY_TIMEOUT, send).map_err(|failure| self.explain(failure))?;
        Ok(self.parse::<StoredAttachment>(&body)?.id)
    }

    /// `action` is `cancel`, `hold`, `release` or `requeue`. Gives, for each job, whether it was in a state for that.
    pub fn control_jobs(&self, action: &str, jobs: &JobNames) -> anyhow::Result<Vec<bool>> {
        self.parse(
            &self.post_once(&format!("{}/{action}", api::WORKLOADS), &serde_json::to_vec(jobs)?)?,
        )
    }

    pub fn jobs(&self, query: &[(&str, &str)]) -> anyhow::Result<JobList> {
        self.get_with(api::WORKLOADS, query)
    }

    /// `T` is made from each record as it is read, so that a long list is held only once.
    pub fn job_records<T: serde::de::DeserializeOwned>(
        &self,
        query: &[(&str, &str)],
    ) -> anyhow::Result<Vec<T>> {
        let read = || {
            let body = self.open_get(api::JOB_RECORDS, query, RESPONSE_TIMEOUT)?;
            let mut records = Vec::new();
            for line in BufReader::with_capacity(READ_BYTES, body.into_reader()).lines() {
                let line = line.map_err(|error| Failure::Transport(error.into()))?;
                match serde_json::from_str(&line) {
                    Ok(record) => records.push(record),
                    Err(error) => return Ok(Err(error)),
                }
            }
            Ok(Ok(records))
        };
        let records = retry(self.patience(), read).map_err(|failure| self.explain(failure))?;
        records.with_context(|| self.not_berth())
    }

    pub fn edit_jobs(&self, edit: &api::JobEdit) -> anyhow::Result<()> {
        self.post_once(api::JOB_EDITS, &serde_json::to_vec(edit)?).map(drop)
    }

    /// Only with a job's credential.
    pub fn report_steps(&self, steps: Vec<JobStep>) -> anyhow::Result<()> {
        self.post_once(api::JOB_STEPS, &serde_json::to_vec(&api::JobSteps { steps })?).map(drop)
    }

    /// `None` if there is no such job. `name` may be a number. The caller has checked the two names.
    pub fn job_report(&self, namespace: &str, name: &str) -> anyhow::Result<Option<JobReport>> {
        let path = format!("{}/{namespace}/{name}", api::WORKLOADS);
        match retry(self.patience(), || self.get_once(&path, &[], RESPONSE_TIMEOUT)) {
            Ok(body) => self.parse(&body).map(Some),
            Err(Failure::Response(StatusCode::NOT_FOUND, _)) => Ok(None),
            Err(failure) => Err(self.explain(failure)),
        }
    }
}
