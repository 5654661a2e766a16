//! What Postgres allows: pods inserted and allocations committed in batches, with nothing decided, parsed
//! or sent anywhere, on the smallest schema that would do.

use std::time::Instant;

use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use crate::support::cluster::Cluster;

const BATCH: usize = 1000;
const SPEC_BYTES: usize = 500;
const INSERT: &str = "INSERT INTO bare.pods SELECT uid, $2 FROM unnest($1::uuid[]) AS uid";
const COMMIT: &str = "
    WITH asked AS (SELECT * FROM unnest($1::uuid[], $2::int[], $3::int[]) AS asked (pod, node, slot)),
         cards AS (
             UPDATE bare.cards c SET milli = milli + 500 FROM asked
             WHERE (c.node, c.slot) = (asked.node, asked.slot) AND milli + 500 <= 1000 RETURNING asked.*
         ),
         nodes AS (UPDATE bare.nodes SET cpu = cpu + 4 FROM cards WHERE id = node AND cpu + 4 <= 96 RETURNING cards.*),
         queue AS (UPDATE bare.queues SET used = used + (SELECT count(*) FROM nodes))
    INSERT INTO bare.claims SELECT * FROM nodes";

/// One connection inserts while another commits.
pub fn pods_per_second(nodes: usize, pods: usize) -> f64 {
    let cluster = Cluster::start();
    cluster.sql(&format!(
        "CREATE SCHEMA bare;
         CREATE TABLE bare.pods (uid uuid PRIMARY KEY, spec bytea);
         CREATE TABLE bare.claims (pod uuid PRIMARY KEY, node int, slot int);
         CREATE TABLE bare.queues AS SELECT 0::bigint AS used;
         CREATE TABLE bare.nodes (id int PRIMARY KEY, cpu int) WITH (fillfactor = 45);
         CREATE TABLE bare.cards (node int, slot int, milli int, PRIMARY KEY (node, slot)) WITH (fillfactor = 45);
         INSERT INTO bare.nodes SELECT generate_series(0, {nodes}), 0;
         INSERT INTO bare.cards SELECT id, generate_series(0, 7), 0 FROM bare.nodes;
         ANALYZE"
    ));
    let url = cluster.variable("BERTH_DATABASE_URL");
    let connect = || cluster.runtime.block_on(PgConnection::connect(&url)).unwrap();
    let mut inserter = connect();
    let mut committer = connect();
    let (sender, mut inserted) = tokio::sync::mpsc::channel(4);
    let started = Instant::now();
    let insert = async move {
        for first in (0..pods).step_by(BATCH) {
            let uids: Vec<Uuid> = (0..BATCH).map(|_| Uuid::now_v7()).collect();
            sqlx::query(INSERT)
                .bind(&uids)
                .bind([b'x'; SPEC_BYTES])
                .execute(&mut inserter)
                .await
                .unwrap();
            sender.send((first, uids)).await.unwrap();
        }
    };
    let commit = async {
        while let Some((first, uids)) = inserted.recv().await {
            let place = |pod| ((pod % nodes) as i32, (pod / nodes) as i32);
            let (at, slots): (Vec<i32>, Vec<i32>) = (first..first + BATCH).map(place).unzip();
            sqlx::query(COMMIT)
                .bind(uids)
                .bind(at)
                .bind(slots)
                .execute(&mut committer)
                .await
                .unwrap();
        }
    };
    cluster.runtime.block_on(async { tokio::join!(insert, commit) });
    let seconds = started.elapsed().as_secs_f64();
    cluster.count("SELECT count(*) FROM bare.claims") as f64 / seconds
}
