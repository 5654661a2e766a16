//! Writes the status of Berth's custom resources.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berth_kube::Call;
use berth_ledger::{Filter, Key, Records, Result};
use berth_manifest::{render, text};
use berth_model::object::{Kind, ObjectKey, Spec};
use berth_model::time::Timestamp;
use berth_model::{HashMap, names};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::Leader;
use crate::conditions::{Condition, add_conditions};
use crate::finalizer::set_in_use;
use crate::view::{Declared, object_reference};

/// For a database whose clock is behind.
const CLOCK_MARGIN: Duration = Duration::from_secs(1);

/// By namespace and name.
type Statuses = HashMap<(String, String), Value>;

async fn statuses_of<T>(records: Records<T>, render: fn(&T) -> Value) -> Result<Statuses> {
    records
        .map_ok(|(Key(namespace, name), record)| {
            ((namespace, name), render(&record)["status"].take())
        })
        .try_collect()
        .await
}

impl Leader<'_> {
    pub(super) fn report_errors(&mut self) {
        for key in std::mem::take(&mut self.view.catalog.unreported_errors) {
            let Some(declared) = self.view.catalog.declared(&key) else { continue };
            let Some(error) = &declared.error else { continue };
            let object = object_reference(
                declared.resource,
                &key.namespace,
                &key.name,
                text(&declared.metadata["uid"]),
            );
            tracing::warn!("{key}: {error}");
            self.writer.record_warning(object, "Refused", error.to_string());
        }
    }

    /// Returns whether every queue's, rule's and Reservation's status was already current.
    pub(super) async fn report_policy_statuses(&mut self) -> Result<bool> {
        let mut are_current = true;
        for kind in [
            Kind::Queue,
            Kind::PodAssignmentRule,
            Kind::ClusterPodAssignmentRule,
            Kind::Reservation,
        ] {
            are_current &= self.report_statuses(kind).await?;
        }
        self.reports.next_reservation_change = self.next_reservation_change();
        Ok(are_current)
    }

    /// A Reservation starts and ends with no write to the ledger.
    fn next_reservation_change(&self) -> Option<SystemTime> {
        let catalog = &self.view.catalog;
        let keys = catalog.keys().filter(|key| key.kind == Kind::Reservation);
        let times = keys.filter_map(|key| match &catalog.object(key)?.spec {
            Spec::Reservation(it) => Some([it.start, it.end()]),
            _ => None,
        });
        let times =
            times.flatten().map(|time| UNIX_EPOCH + time.since(Timestamp::ZERO) + CLOCK_MARGIN);
        times.filter(|time| *time > SystemTime::now()).min()
    }

    pub(super) async fn report_gang_statuses(&mut self) -> Result<bool> {
        self.report_statuses(Kind::QueueBinding).await
    }

    async fn report_statuses(&mut self, kind: Kind) -> Result<bool> {
        let declared = self.view.catalog.all_declared();
        let objects: Vec<_> = declared
            .filter(|(key, declared)| key.kind == kind && declared.is_berth_crd())
            .collect();
        if objects.is_empty() {
            return Ok(true);
        }
        let ledger = &self.bridge.ledger;
        let all = Filter::default();
        let mut statuses = match kind {
            Kind::Queue => statuses_of(ledger.queues(&all).await?, render::queue).await?,
            Kind::Reservation => {
                statuses_of(ledger.reservation_records(&all).await?, render::reservation).await?
            }
            Kind::QueueBinding => statuses_of(ledger.bindings(&all, None), render::binding).await?,
            _ => statuses_of(ledger.rule_records(&all), render::rule).await?,
        };
        let offered = if kind == Kind::Queue { self.offered_resources() } else { BTreeSet::new() };
        let mut are_current = true;
        for (key, declared) in objects {
            let stored = statuses
                .remove(&(key.namespace.clone(), key.name.clone()))
                .unwrap_or_else(|| json!({}));
            let status = self.complete_status(key, declared, stored, &offered);
            let is_in_use = status["running"].as_i64() > Some(0);
            let mut calls = Vec::from_iter(
                set_in_use(&declared.metadata, is_in_use).filter(|_| kind == Kind::Queue),
            );
            // The status of an edit that has yet to be stored would claim the edit's generation.
            let is_stored = !self.view.catalog.changed.contains(key);
            let path = declared.resource.path(&key.namespace, &key.name);
            if status != declared.status && is_stored {
                calls.push(Call::set_status(path.clone(), status));
            }
            are_current &= calls.is_empty() && is_stored;
            if !calls.is_empty() {
                self.writer.try_send_all(path, calls);
            }
        }
        Ok(are_current)
    }

    /// Adds what the ledger does not know to the status that it gives.
    fn complete_status(
        &self,
        key: &ObjectKey,
        declared: &Declared,
        mut status: Value,
        offered: &BTreeSet<String>,
    ) -> Value {
        if let Some(error) = &declared.error {
            status["refused"] = error.to_string().into();
            // A Reservation whose edit is refused stays as it was.
            if key.kind == Kind::Queue
                || (key.kind == Kind::Reservation && status.get("state").is_none())
            {
                status["state"] = "Refused".into();
            }
        }
        let mut conditions = vec![Condition::ready(&status)];
        match key.kind {
            Kind::Queue => conditions.extend(self.resources_offered(key, offered)),
            Kind::QueueBinding => conditions.push(self.scheduled(key, &status)),
            _ => {}
        }
        add_conditions(&mut status, &declared.status, &declared.metadata["generation"], conditions);
        status
    }

    fn scheduled(&self, key: &ObjectKey, status: &Value) -> Condition {
        match self.reports.gangs.get(key).map(|sent| &sent.reason) {
            _ if status["scheduled"].as_i64() > Some(0) => {
                Condition::new("Scheduled", true, "Scheduled", "its pods have room")
            }
            Some(reason) => {
                Condition::new("Scheduled", false, reason.cause.to_string(), &reason.message)
            }
            None if status["pending"].as_i64() > Some(0) => {
                Condition::new("Scheduled", false, "Queued", "its pods have yet to be looked at")
            }
            None => Condition::new("Scheduled", false, "NoPods", "none of its pods runs or waits"),
        }
    }

    fn offered_resources(&self) -> BTreeSet<String> {
        let mut offered = BTreeSet::new();
        for node in self.view.nodes.values() {
            offered.extend(
                node.manifest["status"]["allocatable"]
                    .as_object()
                    .into_iter()
                    .flat_map(|all| all.keys().cloned()),
            );
            let model =
                node.spec.as_ref().map(|spec| spec.gpu_model()).filter(|model| !model.is_empty());
            offered.extend(
                model
                    .into_iter()
                    .flat_map(|model| [names::gpu_of_model(model), names::GPU.to_owned()]),
            );
        }
        offered
    }

    /// A quota for a misspelt resource or model would otherwise pass unseen.
    fn resources_offered(&self, key: &ObjectKey, offered: &BTreeSet<String>) -> Option<Condition> {
        let Spec::Queue(queue) = &self.view.catalog.object(key)?.spec else { return None };
        let quotas =
            queue.guaranteed.iter().chain(queue.limit.iter()).filter(|(_, amount)| *amount > 0);
        let unknown: BTreeSet<&str> =
            quotas.map(|(resource, _)| resource).filter(|name| !offered.contains(*name)).collect();
        if unknown.is_empty() {
            return Some(Condition::new(
                "ResourcesOffered",
                true,
                "Offered",
                "nodes offer each resource that it names",
            ));
        }
        let mut message = format!(
            "no node of Kubernetes offers {}",
            Vec::from_iter(unknown.iter().copied()).join(", ")
        );
        let models: Vec<&str> =
            offered.iter().map(String::as_str).filter(|name| names::is_model(name)).collect();
        if unknown.iter().any(|name| names::is_model(name)) && !models.is_empty() {
            message += &format!("; the models are {}", models.join(", "));
        }
        Some(Condition::new("ResourcesOffered", false, "NotOffered", &message))
    }
}
