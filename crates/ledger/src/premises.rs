//! What a plan takes for granted beyond free room. Its batch may have come late, and another may
//! have been committed since it was made.

use berth_model::batch::{Plan, PlannedGroup};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::{HashMap, HashSet};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::Step;

pub struct Premises {
    /// How many more must start together, of the gangs that the plan has only a part of.
    needs: HashMap<BindingKey, i64>,
    /// Those with a pod that the plan did not know of.
    changed_nodes: HashSet<NodeId>,
}

impl Premises {
    /// The plan's pods and nodes must be locked. Whatever evicts a gang locks its waiting pods too.
    pub async fn read(connection: &mut PgConnection, plan: &Plan) -> Result<Self> {
        let needs = needs(connection, plan).await?;
        Ok(Self { needs, changed_nodes: changed_nodes(connection, plan).await? })
    }

    pub fn allow(&self, group: &PlannedGroup) -> bool {
        let need = group.terms.gang.as_ref().and_then(|gang| self.needs.get(gang));
        need.is_none_or(|need| group.size() == 0 || *need <= group.size() as i64)
            && !group.preempted_nodes().any(|node| self.changed_nodes.contains(&node))
    }
}

async fn needs(connection: &mut PgConnection, plan: &Plan) -> Result<HashMap<BindingKey, i64>> {
    let parts = plan.groups.iter().filter(|group| group.size() > 0);
    let parts: HashSet<(&BindingKey, usize)> =
        parts.filter_map(|group| Some((group.terms.gang.as_deref()?, group.size()))).collect();
    if parts.is_empty() {
        return Ok(HashMap::default());
    }
    let parts = Vec::from_iter(parts);
    let rows: Vec<(String, String, i64)> = sqlx::query_as(
        "SELECT b.namespace, b.name, minimum - placed - greatest(succeeded, (progress->>'succeeded')::int)
         FROM unnest($1::text[], $2::text[], $3::int[]) AS part (namespace, name, size)
         JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = part.namespace AND b.name = part.name
         LEFT JOIN jobs ON jobs.uid = b.owner,
         LATERAL (SELECT (b.spec::jsonb->>'min_member')::int AS minimum) AS stated,
         LATERAL (
             SELECT count(*) FILTER (WHERE c.state = 'placed') AS placed, count(*) FILTER (WHERE outcome = 'Succeeded') AS succeeded
             FROM pods p LEFT JOIN claims c ON c.pod = p.uid
             WHERE size < minimum AND p.namespace = b.namespace AND p.binding = b.name
         ) AS counted
         WHERE size < minimum",
    )
    .bind(column(&parts, |(gang, _)| gang.namespace.as_str()))
    .bind(column(&parts, |(gang, _)| gang.name.as_str()))
    .bind(column(&parts, |(_, size)| *size as i32))
    .fetch_all(connection)
    .await
    .step("counting gangs' members")?;
    Ok(rows
        .into_iter()
        .map(|(namespace, name, need)| (BindingKey { namespace, name }, need))
        .collect())
}

async fn changed_nodes(connection: &mut PgConnection, plan: &Plan) -> Result<HashSet<NodeId>> {
    let nodes = plan.groups.iter().flat_map(PlannedGroup::preempted_nodes);
    let nodes: Vec<i64> = nodes.map(|node| node.0).collect();
    if nodes.is_empty() {
        return Ok(HashSet::default());
    }
    let placed =
        sqlx::query_as("SELECT node, pod FROM claims WHERE node = ANY ($1) AND state = 'placed'");
    let placed: Vec<(i64, Uuid)> =
        placed.bind(nodes).fetch_all(connection).await.step("looking for newcomers")?;
    let unknown = placed.into_iter().filter(|(_, pod)| !plan.known_pods.contains(&PodUid(*pod)));
    Ok(unknown.map(|(node, _)| NodeId(node)).collect())
}
