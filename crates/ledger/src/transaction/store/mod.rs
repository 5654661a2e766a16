//! Writes a delta's rows.

mod allocations;
mod dependencies;
mod nodes;
mod pods;

use berth_lifecycle::Delta;
use berth_model::time::Timestamp;
use sqlx::PgConnection;

use super::load::Loaded;
use crate::Result;
use crate::error::Step;

/// Gives new pods their final names, and moves the usage out of the delta.
pub async fn delta(
    connection: &mut PgConnection,
    loaded: &mut Loaded,
    delta: &mut Delta,
    now: Timestamp,
) -> Result<()> {
    if let Some(mut locked) = loaded.locked_usage.take() {
        locked.usage = std::mem::take(&mut delta.usage);
        locked.store(connection).await?;
    }
    let before = &loaded.state;
    nodes::store_agents(connection, before, delta, now).await?;
    nodes::store_specs(connection, delta).await?;

    allocations::end(connection, delta).await?;
    allocations::insert(connection, before, delta).await?;
    allocations::update(connection, before, delta).await?;
    allocations::store_plugin_devices(connection, before, delta).await?;
    allocations::store_reservations(connection, delta).await?;

    pods::update(connection, before, delta, now).await?;
    pods::update_templates(connection, delta).await?;
    let inherited = pods::read_inherited(connection, &delta.new_pods).await?;
    pods::delete(connection, delta).await?;
    pods::store_gang_losses(connection, delta).await?;
    pods::store_jobs(connection, loaded, delta).await?;
    dependencies::record_ends(connection, delta).await?;
    pods::choose_names(connection, &mut delta.new_pods).await?;
    pods::insert(connection, loaded, &delta.new_pods).await?;
    pods::store_inherited(connection, &inherited).await?;

    nodes::remove(connection, delta).await
}

pub async fn delete_unused_queue_usage(connection: &mut PgConnection) -> Result<()> {
    let delete = sqlx::query!(
        "DELETE FROM queue_books WHERE used = '{}'
         AND name IN (SELECT name FROM queue_books EXCEPT SELECT name FROM objects WHERE kind = 'Queue')"
    );
    delete.execute(connection).await.map(drop).step("deleting queues' usage")
}

fn epoch_millis(moment: Timestamp) -> i64 {
    moment.as_millis() as i64
}

fn millis(span: std::time::Duration) -> i64 {
    berth_model::time::millis(span) as i64
}
