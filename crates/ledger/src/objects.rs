//! The table that holds every kind but Pod.

use berth_model::catalog::Catalog;
use berth_model::object::{Kind, Object, Spec};
use berth_model::HashMap;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::claims::ROWS_AT_ONCE;
use crate::error::{Step, from_json, to_json};
use crate::write::Write;

#[derive(Clone, sqlx::FromRow)]
pub struct ObjectRow {
    pub namespace: String,
    pub name: String,
    pub uid: Uuid,
    pub manifest: String,
    pub spec: String,
    pub queue: Option<String>,
    pub priority: Option<i32>,
    pub owner: Option<Uuid>,
    pub is_mirrored: bool,
}

impl ObjectRow {
    pub fn new(namespace: &str, name: &str, manifest: &str, spec: String) -> Self {
        let (namespace, name, manifest) =
            (namespace.to_owned(), name.to_owned(), manifest.to_owned());
        Self {
            namespace,
            name,
            uid: Uuid::now_v7(),
            manifest,
            spec,
            queue: None,
            priority: None,
            owner: None,
            is_mirrored: false,
        }
    }

    /// Without a binding's priority. Not for pods and Jobs.
    pub fn of(object: &Object) -> Self {
        let row =
            |spec| Self::new(&object.key.namespace, &object.key.name, object.manifest.get(), spec);
        match &object.spec {
            Spec::Node(node) => row(to_json(&node.spec)),
            Spec::Queue(queue) => Self { queue: queue.parent.clone(), ..row(to_json(queue)) },
            Spec::Binding(binding) => {
                Self { queue: Some(binding.queue.clone()), ..row(to_json(binding)) }
            }
            Spec::PriorityClass(class) => row(to_json(class)),
            Spec::Rule(rule) => row(to_json(rule)),
            Spec::Pod(_) | Spec::Job(_) => unreachable!("workloads are stored apart"),
        }
    }
}

/// Rows by namespace and name.
pub struct ByName<T>(HashMap<(String, String), T>);

impl<T> ByName<T> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<&T> {
        if self.0.is_empty() { None } else { self.0.get(&(namespace.to_owned(), name.to_owned())) }
    }

    pub fn new(rows: Vec<T>, key: impl Fn(&T) -> (&String, &String)) -> Self {
        let owned = |row: &T| (key(row).0.clone(), key(row).1.clone());
        Self(rows.into_iter().map(|row| (owned(&row), row)).collect())
    }
}

impl Write<'_> {
    /// The stored objects among `names`, which are (namespace, name).
    pub async fn existing(
        &mut self,
        kind: Kind,
        names: &[(&str, &str)],
    ) -> Result<ByName<ObjectRow>> {
        let mut rows: Vec<ObjectRow> = Vec::new();
        for names in names.chunks(ROWS_AT_ONCE) {
            let found = sqlx::query_as(
                "SELECT o.* FROM unnest($2::text[], $3::text[]) AS wanted (namespace, name)
                 JOIN objects o ON o.kind = $1 AND o.namespace = wanted.namespace AND o.name = wanted.name",
            )
            .bind(kind.name())
            .bind(column(names, |(namespace, _)| *namespace))
            .bind(column(names, |(_, name)| *name));
            rows.extend(found.fetch_all(&mut *self.connection).await.step("reading objects")?);
        }
        Ok(ByName::new(rows, |row| (&row.namespace, &row.name)))
    }

    /// An object that exists keeps its UID and its age.
    pub async fn store_objects(&mut self, kind: Kind, rows: &[ObjectRow]) -> Result<()> {
        for rows in rows.chunks(ROWS_AT_ONCE) {
            sqlx::query(
                "INSERT INTO objects (kind, namespace, name, uid, manifest, spec, queue, priority, owner, is_mirrored)
                 SELECT $1, * FROM unnest($2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::int[], $9::uuid[], $10::bool[])
                 ON CONFLICT (kind, namespace, name) DO UPDATE
                 SET manifest = excluded.manifest, spec = excluded.spec, queue = excluded.queue,
                     priority = excluded.priority, owner = excluded.owner, is_mirrored = excluded.is_mirrored",
            )
            .bind(kind.name())
            .bind(column(rows, |row| row.namespace.as_str()))
            .bind(column(rows, |row| row.name.as_str()))
            .bind(column(rows, |row| row.uid))
            .bind(column(rows, |row| row.manifest.as_str()))
            .bind(column(rows, |row| row.spec.as_str()))
            .bind(column(rows, |row| row.queue.as_deref()))
            .bind(column(rows, |row| row.priority))
            .bind(column(rows, |row| row.owner))
            .bind(column(rows, |row| row.is_mirrored))
            .execute(&mut *self.connection)
            .await
            .step("storing objects")?;
        }
        Ok(())
    }
}

pub async fn read_catalog(connection: &mut PgConnection) -> Result<Catalog> {
    let rows = sqlx::query_as(
        "SELECT kind = 'Queue', name, spec FROM objects WHERE kind IN ('Queue', 'PriorityClass')",
    );
    let rows: Vec<(bool, String, String)> =
        rows.fetch_all(connection).await.step("reading queues and classes")?;
    let mut catalog = Catalog::default();
    for (is_queue, name, spec) in rows {
        match is_queue {
            true => drop(catalog.queues.insert(name, from_json(&spec)?)),
            false => drop(catalog.classes.insert(name, from_json(&spec)?)),
        }
    }
    Ok(catalog)
}
