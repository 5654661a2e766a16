//! Notices to a webhook.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

const SECRET_PATH: &str = "/services/s3cret";

#[derive(Default)]
struct Webhook {
    is_down: AtomicBool,
    bodies: Mutex<Vec<Value>>,
}

impl Webhook {
    /// Gives its URL.
    fn serve(self: &Arc<Self>, runtime: &tokio::runtime::Runtime) -> String {
        let webhook = self.clone();
        let receive = async move |axum::Json(body): axum::Json<Value>| {
            if webhook.is_down.load(Ordering::SeqCst) {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            webhook.bodies.lock().unwrap().push(body);
            StatusCode::OK
        };
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}{SECRET_PATH}", listener.local_addr().unwrap());
        let routes = axum::Router::new().route(SECRET_PATH, axum::routing::post(receive));
        runtime.spawn(axum::serve(listener, routes).into_future());
        url
    }

    /// Waits for as many notices as `expected` has, each as `KIND NAME EVENT`.
    #[track_caller]
    fn assert_gets(&self, expected: &[&str]) -> String {
        let bodies = eventually("the notices have come", || {
            let mut bodies = self.bodies.lock().unwrap();
            let count: usize =
                bodies.iter().map(|body| body["notices"].as_array().unwrap().len()).sum();
            (count >= expected.len()).then(|| std::mem::take(&mut *bodies))
        });
        let notices = bodies.iter().flat_map(|body| body["notices"].as_array().unwrap());
        let words = |notice: &Value| {
            ["kind", "name", "event"].map(|field| notice[field].as_str().unwrap()).join(" ")
        };
        assert_eq!(Vec::from_iter(notices.map(words)), expected);
        bodies.iter().map(|body| body["text"].as_str().unwrap()).collect()
    }
}

#[test]
fn a_job_is_one_notice_for_each_step_and_none_is_lost_to_an_outage() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let webhook = Arc::new(Webhook::default());
    let cluster = Cluster::start_with(1, &[("BERTH_NOTICE_WEBHOOK", &webhook.serve(&runtime))]);
    eventually("the leader has begun", || {
        (cluster.count("SELECT count(*) FROM notices_sent") == 1).then_some(())
    });
    let sweep = job("sweep", "parallelism: 2, completions: 4", pod("", "gpu: 1").lasting("1s"));
    cluster.apply(&[node("n", "gpu: 2"), queue("default", "").spec("idle: {for: 1s}"), sweep]);
    assert_mentions(
        &webhook.assert_gets(&["Job sweep Started", "Job sweep Succeeded"]),
        &["Job default/sweep of admin succeeded"],
    );

    cluster.apply(&[pod("notebook", "gpu: 2").idle_after("0s").grace(0)]);
    assert_mentions(
        &webhook.assert_gets(&["Pod notebook Started", "Pod notebook Idle"]),
        &["under 1% busy"],
    );

    webhook.is_down.store(true, Ordering::SeqCst);
    cluster.apply(&[pod("urgent", "gpu: 2").priority(5)]);
    cluster.until_running(&["urgent"]);
    eventually("a post has failed", || cluster.log("queue-binding").contains("503").then_some(()));
    cluster.signal("queue-binding", Signal::KILL);
    webhook.is_down.store(false, Ordering::SeqCst);
    webhook.assert_gets(&["Pod notebook Evicted", "Pod urgent Started"]);
    assert!(!(cluster.log("queue-binding") + &cluster.run("config").stdout).contains(SECRET_PATH));
}
