//! The `objects` table, which stores every kind but Pod.

use berth_model::HashMap;
use berth_model::catalog::Catalog;
use berth_model::object::{Object, Spec};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::{from_json, to_json};

#[derive(Clone)]
pub struct ObjectRow {
    pub namespace: String,
    pub name: String,
    pub uid: Uuid,
    pub manifest: String,
    pub spec: String,
    /// A binding's queue, or a queue's parent.
    pub queue: Option<String>,
    pub priority: Option<i32>,
    /// The Job that a binding was made for.
    pub owner: Option<Uuid>,
    pub is_mirrored: bool,
}

impl ObjectRow {
    pub fn new(namespace: &str, name: &str, manifest: &str, spec: String) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: Uuid::now_v7(),
            manifest: manifest.to_owned(),
            spec,
            queue: None,
            priority: None,
            owner: None,
            is_mirrored: false,
        }
    }

    /// Leaves a binding's priority unset. Panics for a pod or a Job.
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
            Spec::Reservation(reservation) => row(to_json(reservation)),
            Spec::Data(data) => row(to_json(data)),
            Spec::Pod(_) | Spec::Job(_) => unreachable!("workloads are stored apart"),
        }
    }
}

/// Rows by namespace and name.
pub struct ByName<T>(pub HashMap<(String, String), T>);

impl<T> ByName<T> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<&T> {
        if self.0.is_empty() { None } else { self.0.get(&(namespace.to_owned(), name.to_owned())) }
    }

    pub fn new(rows: Vec<T>, key: impl Fn(&T) -> (&String, &String)) -> Self {
        let owned = |row: &T| (key(row).0.clone(), key(row).1.clone());
        Self(rows.into_iter().map(|row| (owned(&row), row)).collect())
    }
}

/// Whether the cluster or `namespace` has a rule.
pub async fn has_rules_for(connection: &mut PgConnection, namespace: &str) -> Result<bool> {
    let exists = sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM objects WHERE kind = 'ClusterPodAssignmentRule')
               OR EXISTS (SELECT FROM objects WHERE kind = 'PodAssignmentRule' AND namespace = $1) AS "has_rules!""#,
        namespace,
    );
    exists.fetch_one(connection).await.step("looking for rules")
}

pub async fn read_catalog(connection: &mut PgConnection) -> Result<Catalog> {
    let rows = sqlx::query!(
        r#"SELECT kind = 'Queue' AS "is_queue!", name, spec FROM objects WHERE kind IN ('Queue', 'PriorityClass')"#,
    )
    .fetch_all(connection)
    .await
    .step("reading queues and classes")?;
    let mut catalog = Catalog::default();
    for row in rows {
        if row.is_queue {
            catalog.queues.insert(row.name, from_json(&row.spec)?);
        } else {
            catalog.classes.insert(row.name, from_json(&row.spec)?);
        }
    }
    Ok(catalog)
}
