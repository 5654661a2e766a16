//! Reading, storing and deleting objects within a transaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_lifecycle::Command;
use berth_lifecycle::agent::AgentRow;
use berth_lifecycle::pod::{JobUid, PodTemplate};
use berth_model::HashMap;
use berth_model::catalog::Catalog;
use berth_model::object::{Kind, Object, Spec};
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use uuid::Uuid;

use super::Transaction;
use super::load::{JobPods, Loader};
use crate::Result;
use crate::error::Step;
use crate::objects::{ByName, ObjectRow, has_rules_for, read_catalog};
use crate::sql::{ROWS_AT_ONCE, column};

impl Transaction {
    pub async fn catalog(&mut self) -> Result<Catalog> {
        read_catalog(self.connection()).await
    }

    pub async fn has_rules_for(&mut self, namespace: &str) -> Result<bool> {
        has_rules_for(self.connection(), namespace).await
    }

    pub async fn object(
        &mut self,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Result<Option<ObjectRow>> {
        Ok(self.objects(kind, &[(namespace, name)]).await?.get(namespace, name).cloned())
    }

    /// The stored objects among `names`, each of which is a namespace and a name.
    pub async fn objects(
        &mut self,
        kind: Kind,
        names: &[(&str, &str)],
    ) -> Result<ByName<ObjectRow>> {
        let mut rows = Vec::new();
        for names in names.chunks(ROWS_AT_ONCE) {
            let found = sqlx::query_as!(
                ObjectRow,
                "SELECT o.namespace, o.name, uid, manifest, spec, queue, priority, owner, is_mirrored
                 FROM unnest($2::text[], $3::text[]) AS wanted (namespace, name)
                 JOIN objects o ON o.kind = $1 AND o.namespace = wanted.namespace AND o.name = wanted.name",
                kind.name(),
                &column(names, |(namespace, _)| *namespace) as &[&str],
                &column(names, |(_, name)| *name) as &[&str],
            );
            rows.extend(found.fetch_all(self.connection()).await.step("reading objects")?);
        }
        Ok(ByName::new(rows, |row| (&row.namespace, &row.name)))
    }

    /// An object that exists keeps its UID and its age.
    pub async fn store_objects(&mut self, kind: Kind, rows: &[ObjectRow]) -> Result<()> {
        for rows in rows.chunks(ROWS_AT_ONCE) {
            sqlx::query!(
                "INSERT INTO objects (kind, namespace, name, uid, manifest, spec, queue, priority, owner, is_mirrored)
                 SELECT $1, * FROM unnest($2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::int[], $9::uuid[], $10::bool[])
                 ON CONFLICT (kind, namespace, name) DO UPDATE
                 SET manifest = excluded.manifest, spec = excluded.spec, queue = excluded.queue,
                     priority = excluded.priority, owner = excluded.owner, is_mirrored = excluded.is_mirrored",
                kind.name(),
                &column(rows, |row| row.namespace.as_str()) as &[&str],
                &column(rows, |row| row.name.as_str()) as &[&str],
                &column(rows, |row| row.uid),
                &column(rows, |row| row.manifest.as_str()) as &[&str],
                &column(rows, |row| row.spec.as_str()) as &[&str],
                &column(rows, |row| row.queue.as_deref()) as &[Option<&str>],
                &column(rows, |row| row.priority) as &[Option<i32>],
                &column(rows, |row| row.owner) as &[Option<Uuid>],
                &column(rows, |row| row.is_mirrored),
            )
            .execute(self.connection())
            .await
            .step("storing objects")?;
            self.before_commit.has_changed_objects = true;
        }
        Ok(())
    }

    /// Lets the services know of a queue, a binding, a rule or a Reservation that is being stored.
    pub fn object_changed(&mut self, Object { key, spec, .. }: &Object) {
        match spec {
            Spec::Queue(queue) => self.update_queue(&key.name, queue.clone()),
            Spec::Binding(_) => {
                self.touched().bindings.insert(BindingKey::new(&key.namespace, &key.name));
            }
            Spec::Rule(_) => self.touched().rules = true,
            Spec::Reservation(_) => self.touched().advance_reservations = true,
            Spec::Node(_)
            | Spec::Pod(_)
            | Spec::Job(_)
            | Spec::PriorityClass(_)
            | Spec::Data(_) => {}
        }
    }

    pub async fn delete_objects(&mut self, uids: &[Uuid]) -> Result<()> {
        self.before_commit.has_changed_objects = true;
        let delete = sqlx::query!("DELETE FROM objects WHERE uid = ANY ($1)", uids);
        delete.execute(self.connection()).await.map(drop).step("deleting objects")
    }

    /// A few thousand at a time, which bounds the rows in memory.
    pub async fn delete_pods(&mut self, mut pods: Vec<PodUid>) -> Result<()> {
        pods.sort_unstable();
        for pods in pods.chunks(ROWS_AT_ONCE) {
            self.run(Command::Delete(pods.to_vec())).await?;
        }
        Ok(())
    }

    /// With their pods and bindings.
    pub async fn delete_jobs(&mut self, jobs: &[Uuid]) -> Result<()> {
        let uids = column(jobs, |uid| JobUid(*uid));
        let pods = Loader::new(self.connection()).pods_of_jobs(&uids, JobPods::All).await?;
        self.delete_pods(pods).await?;
        self.run(Command::DeleteJobs(uids)).await?;
        self.delete_job_objects(jobs).await
    }

    /// A Job's binding that other pods have joined stays, for them.
    pub(super) async fn delete_job_objects(&mut self, jobs: &[Uuid]) -> Result<()> {
        self.delete_objects(jobs).await?;
        let bindings = sqlx::query_as!(
            BindingKey,
            "DELETE FROM objects o WHERE owner = ANY ($1)
             AND NOT EXISTS (SELECT FROM pods p WHERE p.namespace = o.namespace AND p.binding = o.name AND outcome IS NULL)
             RETURNING namespace, name",
            jobs,
        );
        let bindings =
            bindings.fetch_all(self.connection()).await.step("deleting jobs' bindings")?;
        self.touched().bindings.extend(bindings);
        Ok(())
    }

    /// An agent is locked before its node's object, and before any pod.
    pub async fn lock_agents(&mut self, nodes: &[String]) -> Result<BTreeMap<String, AgentRow>> {
        let mut loader = Loader::new(self.connection());
        loader.lock_agents(nodes).await?;
        Ok(loader.loaded.state.agents)
    }

    /// Locks pods, and gives their templates.
    pub async fn lock_templates(
        &mut self,
        pods: &[PodUid],
    ) -> Result<HashMap<PodUid, Arc<PodTemplate>>> {
        let mut loader = Loader::new(self.connection());
        loader.lock_pods(pods.to_vec()).await?;
        loader.read_templates(pods).await?;
        Ok(loader.loaded.state.templates)
    }

    /// Those that are stopping count too.
    pub async fn count_pods_on(&mut self, node: &str) -> Result<usize> {
        let count = sqlx::query_scalar!(
            r#"SELECT count(*) AS "count!" FROM claims JOIN node_books n ON n.id = node WHERE name = $1"#,
            node,
        );
        Ok(count.fetch_one(self.connection()).await.step("counting a node's pods")? as usize)
    }
}
