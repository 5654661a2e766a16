//! What a user cannot take from others: their turn, their work, or a token that was revoked.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use rustix::process::Signal;

use crate::support::cluster::{Cluster, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

#[test]
fn a_user_gets_no_higher_priority_than_is_offered() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 1"), pod("hr/running", "gpu: 1").grace(0)]);
    cluster.until_running(&["running"]);
    let token = cluster.token("u --role user -n default");
    let submit = |object| cluster.run_as(&token, "apply -f -", &[object]);
    let critical = pod("p", "gpu: 1").spec("priorityClassName: system-cluster-critical");
    submit(critical.clone()).refused(&["priorityClassName", "administrators"]);
    submit(job("j", "", critical)).refused(&["priorityClassName", "administrators"]);

    let pushy = pod("pushy", "gpu: 1").priority(1000);
    assert_mentions(&submit(pushy.clone()).ok().stderr, &["spec.priority", "counts as 0"]);
    submit(job("sweep", "", pushy)).ok();
    assert_eq!(cluster.settled().running(), ["running"]);

    cluster.apply(&[queue("generous", "gpu: 0").spec("maxPriority: 1000")]);
    let offered = |name| pod(name, "gpu: 1").priority(1000).in_queue("generous");
    assert_eq!(submit(offered("moved")).ok().stderr, "");
    submit(offered("moved").in_queue("default")).refused(&["spec.priority"]);
    submit(binding("elsewhere", "queue: default")).ok();
    assert_mentions(&submit(offered("bound").in_gang("elsewhere")).ok().stderr, &["counts as 0"]);
    assert_eq!(cluster.settled().running(), ["running"]);

    cluster.apply(&[priority_class("urgent", 10)]);
    submit(pod("urgent", "gpu: 1").spec("priorityClassName: urgent")).ok();
    cluster.until_running(&["urgent"]);
}

#[test]
fn delete_all_means_ones_own_work() {
    let cluster = Cluster::start();
    let one = cluster.token("one --role user -n default");
    let two = cluster.token("two --role user -n default");
    for (token, name) in [(&one, "a"), (&two, "b")] {
        let work = [pod(name, ""), job(&format!("{name}-job"), "", pod("", ""))];
        cluster.run_as(token, "apply -f -", &work).ok();
    }
    for kind in ["jobs", "pods"] {
        cluster.run_as(&one, &format!("delete {kind} --all"), &[]).ok();
        cluster.run(&format!("delete {kind} --all")).ok();
    }
    assert_eq!(cluster.pods().in_phase("Pending"), ["b", "b-job-0"]);
    for kind in ["jobs", "pods"] {
        cluster.run(&format!("delete {kind} --all --everyone")).ok();
    }
    assert!(cluster.pods().0.is_empty());
}

#[test]
fn a_restore_revives_no_revoked_token() {
    let Some((pg_dump, psql)) = tools::find("pg_dump").zip(tools::find("psql")) else { return };
    let cluster = Cluster::start();
    let kept = cluster.token("kept --role viewer");
    let revoked = cluster.token("revoked --role viewer");
    let url = || cluster.variable("BERTH_DATABASE_URL");
    let backup = run(Command::new(pg_dump).args(["--clean", "--if-exists", &url()]), "").ok();
    let restore = || {
        let mut restore = Command::new(&psql);
        restore.args(["--single-transaction", "-v", "ON_ERROR_STOP=1", &url()]);
        run(restore.env("PGOPTIONS", "-c deadlock_timeout=10s"), &backup.stdout).ok();
    };
    let status_as = |token: &str| cluster.run_as(token, "status", &[]);
    let folder = cluster.dir().join("gateway");
    let copy = |from: &Path, to: &Path| {
        run(Command::new("cp").args(["--archive", "--no-target-directory"]).args([from, to]), "")
            .ok()
    };
    copy(&folder, &cluster.scratch().join("backup"));
    let backed_up = Instant::now();
    cluster.run("token revoke revoked").ok();

    for is_restarted in [false, true] {
        if is_restarted {
            cluster.down().ok();
            cluster.up().ok();
        }
        restore();
        status_as(&revoked).refused(&["revoked"]);
        status_as(&kept).ok();
    }

    // A new machine has only the backups.
    eventually("the backups are old", || (backed_up.elapsed().as_secs() > 3).then_some(()));
    let gateway = cluster.signal("gateway", Signal::STOP);
    restore();
    copy(&cluster.scratch().join("backup"), &folder);
    send(gateway, Signal::KILL);
    eventually("the gateway is back", || (cluster.run("status").code == Some(0)).then_some(()));
    for token in [&kept, &revoked] {
        status_as(token).refused(&["berth token resume"]);
    }
    cluster.run("token revoke revoked").ok();
    cluster.run("token resume").ok();
    status_as(&revoked).refused(&["revoked"]);
    status_as(&kept).ok();
}
