//! Deleting objects. What uses an object goes first, so that one request can remove both.

use berth_ledger::{ObjectRow, Result};
use berth_lifecycle::{Command, mirrored_from_kubernetes};
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::object::Kind;
use berth_model::pod::PodUid;
use berth_model::queue::{BindingKey, QueueSpec};
use berth_model::reason::counted;
use berth_model::request::{Change, Removal};
use uuid::Uuid;

use super::publisher::{Publisher, name_of};

const ORDER: [Kind; 11] = [
    Kind::Pod,
    Kind::Job,
    Kind::QueueBinding,
    Kind::Reservation,
    Kind::Node,
    Kind::Queue,
    Kind::PriorityClass,
    Kind::PodAssignmentRule,
    Kind::ClusterPodAssignmentRule,
    Kind::Secret,
    Kind::ConfigMap,
];

/// The spec of the default queue, as the first migration writes it.
const NOTHING_APPLIED: &str = "{}";

impl Publisher<'_> {
    pub async fn remove(&mut self, removals: &[Removal]) -> Result<()> {
        // All are looked up first: a Job's binding, listed beside it, must not count as missing.
        let mut found = Vec::new();
        for kind in ORDER {
            let of_kind =
                Vec::from_iter(removals.iter().filter(|removal| removal.key.kind == kind));
            if !of_kind.is_empty() {
                found.push((kind, self.find(kind, of_kind).await?));
            }
        }
        for (kind, found) in found.into_iter().filter(|(_, found)| !found.is_empty()) {
            let (removals, uids): (Vec<&Removal>, Vec<Uuid>) = found.into_iter().unzip();
            match kind {
                Kind::Pod => self.tx.delete_pods(uids.into_iter().map(PodUid).collect()).await?,
                Kind::Job => self.tx.delete_jobs(&uids).await?,
                Kind::QueueBinding => self.remove_bindings(&removals, &uids).await?,
                Kind::Node => {
                    self.tx
                        .run(Command::RemoveNodes(removals.into_iter().cloned().collect()))
                        .await?;
                    self.tx.delete_objects(&uids).await?;
                }
                Kind::Reservation => {
                    self.tx.delete_objects(&uids).await?;
                    self.tx.touched().advance_reservations = true;
                }
                Kind::Queue => self.remove_queues(&removals, &uids).await?,
                Kind::PriorityClass | Kind::Secret | Kind::ConfigMap => {
                    self.tx.delete_objects(&uids).await?
                }
                Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
                    self.tx.delete_objects(&uids).await?;
                    self.tx.touched().rules = true;
                }
            }
        }
        Ok(())
    }

    async fn find<'a>(
        &mut self,
        kind: Kind,
        removals: Vec<&'a Removal>,
    ) -> Result<Vec<(&'a Removal, Uuid)>> {
        let names = Vec::from_iter(removals.iter().map(|removal| name_of(&removal.key)));
        let stored = self.tx.find(kind, &names).await?;
        let mut found = Vec::new();
        for (removal, stored) in removals.into_iter().zip(stored) {
            let Some(stored) = stored else {
                self.record(removal.index, &removal.key, Change::NotFound);
                continue;
            };
            if stored.is_mirrored && !self.origin.is_kubernetes {
                return Err(mirrored_from_kubernetes()
                    .in_object(removal.index, &removal.key)
                    .into());
            }
            self.record(removal.index, &removal.key, Change::Deleted);
            found.push((removal, stored.uid));
        }
        Ok(found)
    }

    async fn remove_bindings(&mut self, removals: &[&Removal], uids: &[Uuid]) -> Result<()> {
        // A Job that is about to replace a deleted pod uses its binding too.
        self.tx.run_follow_ups_for_pods().await?;
        let keys = removals
            .iter()
            .map(|removal| BindingKey::new(&removal.key.namespace, &removal.key.name));
        let keys = Vec::from_iter(keys);
        for (removal, members) in removals.iter().zip(self.tx.count_members(&keys).await?) {
            refuse_if_used(removal, &[(members, "pod")])?;
        }
        self.tx.touched().bindings.extend(keys);
        self.tx.delete_objects(uids).await
    }

    async fn remove_queues(&mut self, removals: &[&Removal], uids: &[Uuid]) -> Result<()> {
        self.tx.run_follow_ups_for_pods().await?;
        let is_default = |removal: &Removal| removal.key.name == names::DEFAULT_QUEUE;
        let deleted = removals.iter().zip(uids).filter(|(removal, _)| !is_default(removal));
        let deleted = Vec::from_iter(deleted.map(|(_, uid)| *uid));
        self.tx.delete_objects(&deleted).await?;
        let names = Vec::from_iter(removals.iter().map(|removal| removal.key.name.as_str()));
        let reservations = self.tx.advance_reservations().await?;
        for (removal, users) in removals.iter().zip(self.tx.count_queue_users(&names).await?) {
            let reserved =
                reservations.iter().filter(|it| it.queue.as_ref() == Some(&removal.key.name));
            let users = [
                (users.pods, "pod"),
                (users.bindings, "QueueBinding"),
                (users.children, "child queue"),
                (reserved.count() as i64, "Reservation"),
            ];
            refuse_if_used(removal, &users)?;
            if is_default(removal) {
                self.reset_default_queue(removal).await?;
            }
            self.tx.update_queue(&removal.key.name, QueueSpec::default());
        }
        self.tx.delete_unused_queue_usage();
        Ok(())
    }

    /// The default queue always exists, so deleting it only takes away what was applied to it.
    async fn reset_default_queue(&mut self, removal: &Removal) -> Result<()> {
        let remark = |cause| FieldError::new("", cause).in_object(removal.index, &removal.key);
        let stored = self.tx.object(Kind::Queue, "", names::DEFAULT_QUEUE).await?;
        if stored.is_some_and(|stored| stored.spec == NOTHING_APPLIED && !stored.is_mirrored) {
            return Err(remark("always exists, and has no settings to remove").into());
        }
        self.warn(remark("always exists; only its settings were removed"));
        let manifest = serde_json::json!({
            "apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": names::DEFAULT_QUEUE}, "spec": {},
        });
        let row =
            ObjectRow::new("", names::DEFAULT_QUEUE, &manifest.to_string(), NOTHING_APPLIED.into());
        self.tx.store_objects(Kind::Queue, &[row]).await
    }
}

fn refuse_if_used(removal: &Removal, users: &[(i64, &str)]) -> Result<()> {
    let users = users.iter().filter(|(count, _)| *count > 0);
    let users: Vec<String> = users.map(|(count, noun)| counted(count, noun)).collect();
    if users.is_empty() {
        return Ok(());
    }
    let cause = format!("is in use by {}, so nothing was deleted", users.join(" and "));
    Err(FieldError::new("", cause).in_object(removal.index, &removal.key).into())
}
