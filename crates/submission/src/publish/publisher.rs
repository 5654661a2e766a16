//! One request that is being published: whose it is, and what has become of its objects so far.

use std::sync::Arc;

use berth_ledger::{AuditEvent, Result, Transaction};
use berth_lifecycle::Command;
use berth_lifecycle::pod::{PodTemplate, WorkloadId};
use berth_model::access::Caller;
use berth_model::catalog::Catalog;
use berth_model::error::{FieldError, Warning};
use berth_model::limits;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::pod::{LaneCache, PodDraft};
use berth_model::request::{Change, PublishResponse};
use berth_runtime::trace::Span;

use super::links::{Linker, Links, identify};
use crate::{advance_reservations, to_json};

/// Whose request this is, and which of its pods are followed in its trace.
pub struct Origin {
    pub caller: Caller,
    pub is_kubernetes: bool,
    traceparent: Option<String>,
    /// One object in this many is followed.
    stride: usize,
}

impl Origin {
    /// The current span becomes the parent of whatever happens to the pods later.
    pub fn of(caller: &Caller, documents: usize) -> Self {
        let span = Span::current();
        Self {
            caller: caller.clone(),
            is_kubernetes: false,
            traceparent: span.traceparent().filter(|_| span.is_exported()),
            stride: documents.div_ceil(limits::PODS_TRACED).max(1),
        }
    }

    pub fn of_kubernetes() -> Self {
        let caller = Caller::administrator("kubernetes");
        Self { caller, is_kubernetes: true, traceparent: None, stride: 1 }
    }

    pub fn trace_of(&self, object: &Object) -> Option<String> {
        self.traceparent.as_ref().filter(|_| object.index.is_multiple_of(self.stride)).cloned()
    }
}

pub struct Publisher<'t> {
    pub tx: &'t mut Transaction,
    pub origin: Origin,
    pub catalog: Catalog,
    /// They are checked last, against the nodes and pods of the same request too.
    pub changed_reservations: Vec<Object>,
    /// Of the current part only, so that a request of unlike pods does not keep every shape.
    lanes: LaneCache,
    events: Vec<AuditEvent>,
    results: Vec<Change>,
    warnings: Vec<Warning>,
    added_bytes: usize,
    /// Of the current part, whose pods have no UIDs yet.
    new_links: Vec<Links>,
    links: Vec<(WorkloadId, Links)>,
}

impl<'t> Publisher<'t> {
    pub fn new(
        tx: &'t mut Transaction,
        origin: Origin,
        catalog: Catalog,
        documents: usize,
    ) -> Self {
        Self {
            tx,
            origin,
            catalog,
            changed_reservations: Vec::new(),
            lanes: LaneCache::default(),
            events: Vec::new(),
            results: vec![Change::Unchanged; documents],
            warnings: Vec::new(),
            added_bytes: 0,
            new_links: Vec::new(),
            links: Vec::new(),
        }
    }

    pub fn record(&mut self, index: usize, key: &ObjectKey, change: Change) {
        if !matches!(change, Change::Unchanged | Change::NotFound) {
            self.events.push(AuditEvent::new(
                change.word(),
                key.kind.name(),
                &key.namespace,
                &key.name,
            ));
        }
        if let Some(result) = self.results.get_mut(index) {
            *result = change;
        }
    }

    pub fn warn(&mut self, warning: Warning) {
        if self.warnings.len() < limits::WARNINGS {
            self.warnings.push(warning);
        }
    }

    /// Pods and Jobs, which arrive in the order given.
    pub async fn submit(&mut self, mut objects: Vec<Object>) -> Result<()> {
        self.lanes = LaneCache::default();
        for object in &mut objects {
            self.catalog.resolve_local_queue(object);
            self.catalog.apply_preemption_policy(object);
            self.set_submitter(object);
        }
        self.check_queues(&objects).await?;
        self.apply_queue_defaults(&mut objects).await?;
        for object in &objects {
            self.count_growth(object)?;
        }
        let mut workloads = self.submit_pods(&objects).await?;
        workloads.extend(self.submit_jobs(&objects).await?);
        workloads.sort_by_key(|(index, _)| *index);
        let workloads = workloads.into_iter().map(|(_, workload)| workload).collect();
        let submitted = self.tx.run(Command::Submit(workloads)).await?;
        self.links.extend(identify(std::mem::take(&mut self.new_links), &submitted));
        Ok(())
    }

    /// The template of a new Pod or Job, with the priority that it is granted.
    pub fn admit(
        &mut self,
        object: &Object,
        pod: &PodDraft,
        manifest: &str,
    ) -> Result<Arc<PodTemplate>> {
        let priority = self.admit_priority(object, pod)?;
        let lane = self.lanes.lane_of(&object.key.namespace, pod);
        let mut template = PodTemplate::in_lane(lane, pod, priority, manifest);
        template.source.submitted_by = Some(self.origin.caller.name.clone());
        self.record(object.index, &object.key, Change::Created);
        self.new_links.extend(Links::of(object)?);
        Ok(Arc::new(template))
    }

    /// The gateway has bounded what was sent, but rules add to each pod, and a Job repeats its pod.
    fn count_growth(&mut self, object: &Object) -> Result<()> {
        self.added_bytes += match &object.spec {
            Spec::Pod(pod) => pod.assignment.bytes(),
            Spec::Job(job) => {
                let each =
                    job.pod.assignment.bytes() + to_json(&(&job.pod.shape, &job.pod.labels)).len();
                job.parallelism.min(job.completions) as usize * each
            }
            _ => 0,
        };
        if self.added_bytes > limits::EXPANDED_BYTES {
            return Err(FieldError::new("", limits::too_much_growth())
                .in_object(object.index, &object.key)
                .into());
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<PublishResponse> {
        Linker { tx: self.tx, submitter: &self.origin.caller.name }.link(&self.links).await?;
        self.tx.log_changes(&self.origin.caller.name, &self.events).await?;
        self.tx.finish().await?;
        let refusals =
            advance_reservations::refusals(self.tx, &self.catalog, &self.changed_reservations)
                .await?;
        if let Some((object, error)) = refusals.into_iter().next() {
            return Err(error.in_object(object.index, &object.key).into());
        }
        let results = self.results.into_iter().map(|change| char::from(change as u8)).collect();
        Ok(PublishResponse { results, warnings: self.warnings })
    }
}

pub fn name_of(key: &ObjectKey) -> (&str, &str) {
    (&key.namespace, &key.name)
}
