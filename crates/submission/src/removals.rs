//! Deleting objects. What uses an object goes first, so one call can remove both.

use berth_model::error::FieldError;
use berth_model::object::Kind;
use berth_model::pod::Outcome;
use berth_model::queue::BindingKey;
use berth_model::reason::counted;
use berth_model::request::{Change, Removal};
use berth_model::names;
use uuid::Uuid;

use super::Publisher;
use crate::Result;
use crate::books::column;
use crate::error::Step;
use crate::objects::ObjectRow;
use crate::pods::End;

const ORDER: [Kind; 8] = [
    Kind::Pod,
    Kind::Job,
    Kind::QueueBinding,
    Kind::Node,
    Kind::Queue,
    Kind::PriorityClass,
    Kind::PodAssignmentRule,
    Kind::ClusterPodAssignmentRule,
];

/// The spec of the default queue, as the first migration writes it.
const NOTHING_APPLIED: &str = "{}";

impl Publisher<'_> {
    pub(super) async fn remove(&mut self, removals: &[Removal]) -> Result<()> {
        // All are looked up first: a Job's binding, listed beside it, must not count as missing.
        let mut found = Vec::new();
        for kind in ORDER {
            found.push(
                self.find(
                    kind,
                    removals.iter().filter(|removal| removal.key.kind == kind).collect(),
                )
                .await?,
            );
        }
        for (kind, found) in ORDER.into_iter().zip(found).filter(|(_, found)| !found.is_empty()) {
            let (removals, uids): (Vec<&Removal>, Vec<Uuid>) = found.into_iter().unzip();
            if kind != Kind::Pod {
                let delete = sqlx::query(
                    "DELETE FROM objects WHERE uid = ANY ($1) AND (kind, name) <> ('Queue', $2)",
                );
                let delete = delete.bind(&uids).bind(names::DEFAULT_QUEUE);
                delete.execute(&mut *self.write.connection).await.step("deleting objects")?;
            }
            match kind {
                Kind::Pod => self.write.end_pods(uids, End::Delete).await?,
                Kind::Job => self.write.remove_jobs(&uids).await?,
                Kind::QueueBinding => self.remove_bindings(&removals).await?,
                Kind::Node => self.remove_nodes(&removals).await?,
                Kind::Queue => self.remove_queues(&removals).await?,
                Kind::PriorityClass => {}
                Kind::PodAssignmentRule | Kind::ClusterPodAssignmentRule => {
                    self.write.entry.touched.rules = true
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
        if removals.is_empty() {
            return Ok(Vec::new());
        }
        let stored: Vec<(Option<Uuid>, Option<bool>)> = sqlx::query_as(
            "SELECT uid, is_mirrored FROM unnest($2::text[], $3::text[]) WITH ORDINALITY AS wanted (namespace, name, position) LEFT JOIN LATERAL (
                 SELECT uid, mirror_digest IS NOT NULL AS is_mirrored FROM pods WHERE $1 = 'Pod' AND namespace = wanted.namespace AND name = wanted.name
                 UNION ALL SELECT uid, is_mirrored FROM objects WHERE kind = $1 AND namespace = wanted.namespace AND name = wanted.name LIMIT 1
             ) AS stored ON true ORDER BY position",
        )
        .bind(kind.name())
        .bind(column(&removals, |removal| removal.key.namespace.as_str()))
        .bind(column(&removals, |removal| removal.key.name.as_str()))
        .fetch_all(&mut *self.write.connection)
        .await
        .step("finding objects to delete")?;
        let of_others = removals
            .iter()
            .zip(&stored)
            .find(|(_, own)| own.1 == Some(true) && !self.origin.is_kubernetes);
        if let Some((removal, _)) = of_others {
            return Err(crate::mirror::belongs_to_kubernetes()
                .of(removal.index, &removal.key)
                .into());
        }
        let found = removals.into_iter().zip(stored).filter_map(|(removal, (uid, _))| {
            self.record(
                removal.index,
                &removal.key,
                if uid.is_some() { Change::Deleted } else { Change::NotFound },
            );
            Some((removal, uid?))
        });
        Ok(found.collect())
    }

    async fn remove_bindings(&mut self, bindings: &[&Removal]) -> Result<()> {
        // A Job that is about to replace a deleted pod uses its binding too.
        self.write.advance_jobs().await?;
        let members: Vec<i64> = sqlx::query_scalar(
            "SELECT (SELECT count(*) FROM pods WHERE namespace = gone.namespace AND binding = gone.name AND outcome IS NULL)
             FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS gone (namespace, name, position) ORDER BY position",
        )
        .bind(column(bindings, |removal| removal.key.namespace.as_str()))
        .bind(column(bindings, |removal| removal.key.name.as_str()))
        .fetch_all(&mut *self.write.connection)
        .await
        .step("looking for bindings' pods")?;
        for (removal, members) in bindings.iter().zip(members) {
            refuse_if_used(removal, &[(members, "pod")])?;
            self.write
                .entry
                .touched
                .bindings
                .insert(BindingKey::new(&removal.key.namespace, &removal.key.name));
        }
        Ok(())
    }

    /// Whether pods run on them is checked last, under their books' locks.
    async fn remove_nodes(&mut self, nodes: &[&Removal]) -> Result<()> {
        let forced: Vec<&str> =
            nodes.iter().filter(|node| node.force).map(|node| node.key.name.as_str()).collect();
        let pods = sqlx::query_scalar(
            "SELECT pod FROM claims JOIN node_books n ON n.id = node WHERE n.name = ANY ($1)",
        );
        let pods = pods
            .bind(forced)
            .fetch_all(&mut *self.write.connection)
            .await
            .step("finding nodes' pods")?;
        self.write.end_pods(pods, End::Finish(Outcome::Failed)).await?;
        self.write.forget_agents(&column(nodes, |node| node.key.name.as_str())).await?;
        self.write.removed_nodes.extend(nodes.iter().copied().cloned());
        Ok(())
    }

    async fn remove_queues(&mut self, queues: &[&Removal]) -> Result<()> {
        self.write.advance_jobs().await?;
        let users: Vec<(i64, i64, i64)> = sqlx::query_as(
            "WITH members AS (
                 SELECT coalesce(c.queue, p.queue) AS name, count(*) AS pods FROM pods p LEFT JOIN claims c ON c.pod = p.uid
                 WHERE p.outcome IS NULL AND (c.pod IS NOT NULL OR p.binding IS NULL) GROUP BY 1
             )
             SELECT coalesce(pods, 0),
                    (SELECT count(*) FROM objects WHERE queue = gone.name AND kind = 'QueueBinding'),
                    (SELECT count(*) FROM objects WHERE queue = gone.name AND kind = 'Queue')
             FROM unnest($1::text[]) WITH ORDINALITY AS gone (name, position) LEFT JOIN members ON members.name = gone.name
             ORDER BY position",
        )
        .bind(column(queues, |removal| removal.key.name.as_str()))
        .fetch_all(&mut *self.write.connection)
        .await
        .step("looking for queues' users")?;
        for (removal, (pods, bindings, children)) in queues.iter().zip(users) {
            refuse_if_used(
                removal,
                &[(pods, "pod"), (bindings, "QueueBinding"), (children, "child queue")],
            )?;
            if removal.key.name == names::DEFAULT_QUEUE {
                self.reset_default_queue(removal).await?;
            }
            self.write.limits.push((removal.key.name.clone(), Default::default()));
            self.write.removes_queues = true;
        }
        Ok(())
    }

    /// It always exists, so deleting it only takes away what was applied to it.
    async fn reset_default_queue(&mut self, removal: &Removal) -> Result<()> {
        let manifest = serde_json::json!({
            "apiVersion": names::API_VERSION, "kind": "Queue", "metadata": {"name": names::DEFAULT_QUEUE}, "spec": {},
        });
        let row =
            ObjectRow::new("", names::DEFAULT_QUEUE, &manifest.to_string(), NOTHING_APPLIED.into());
        let stored = self.write.existing(Kind::Queue, &[("", names::DEFAULT_QUEUE)]).await?;
        if stored
            .get("", names::DEFAULT_QUEUE)
            .is_some_and(|stored| stored.spec == NOTHING_APPLIED && !stored.is_mirrored)
        {
            return Err(FieldError::new("", "always exists, and has no settings to remove")
                .of(removal.index, &removal.key)
                .into());
        }
        self.warn(
            FieldError::new("", "always exists; only its settings were removed")
                .of(removal.index, &removal.key),
        );
        self.write.store_objects(Kind::Queue, &[row]).await
    }
}

fn refuse_if_used(removal: &Removal, users: &[(i64, &str)]) -> Result<()> {
    let users: Vec<String> = users
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, noun)| counted(count, noun))
        .collect();
    if users.is_empty() {
        return Ok(());
    }
    let cause = format!("is in use by {}, so nothing was deleted", users.join(" and "));
    Err(FieldError::new("", cause).of(removal.index, &removal.key).into())
}
