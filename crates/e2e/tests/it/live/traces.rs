//! One trace follows a pod through every service.

use rustix::process::Signal;

use crate::support::cluster::Cluster;
use crate::support::collector::{Collector, Jaeger, WHOLE_TRACE, paths_in_jaeger, trace_id_in};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

#[test]
fn jaeger_shows_one_trace_across_the_services_even_after_a_wait_and_a_restart() {
    let Some(jaeger) = Jaeger::start() else { return };
    let collector = Collector::start(Some(&jaeger));
    let cluster =
        Cluster::start_with(1, &[collector.setting(), ("OTEL_SERVICE_NAME", "of-the-shell")]);
    let id = trace_id_in(&cluster.apply(&[node("small", "gpu: 1"), pod("p", "gpu: 2")]).stdout);
    assert_mentions(&cluster.run("get pod p -o wide").ok().stdout, &[&id]);
    eventually("the apply is in Jaeger", || {
        paths_in_jaeger(&jaeger.query, &id).filter(|paths| *paths == WHOLE_TRACE[..4])
    });

    for name in ["queue-binding", "allocator-0", "postgres"] {
        cluster.signal(name, Signal::KILL);
    }
    cluster.apply(&[node("large", "gpu: 2")]);
    eventually("the placement is in the same trace", || {
        paths_in_jaeger(&jaeger.query, &id).filter(|paths| *paths == WHOLE_TRACE)
    });
    let tags = &collector.named("place pod")[0]["tags"];
    assert_eq!(
        [&tags["berth.pod"], &tags["berth.node"], &tags["berth.devices"]],
        ["default/p", "large", "gpu-0,gpu-1"]
    );
    let batch =
        eventually("the batch's own trace arrives", || collector.named("place batch").pop());
    assert!(batch["tags"]["links"] == id && batch["traceId"] != id);
}

#[test]
fn by_grpc_a_small_apply_is_followed_whole_and_a_large_one_by_sample() {
    let collector = Collector::start(None);
    let cluster = Cluster::start_with(
        1,
        &[
            collector.setting(),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("BERTH_LOG_FORMAT", "json"),
        ],
    );
    cluster.apply(&[node("n", "cpu: 1")]);
    for (prefix, count, followed) in [("small", 100, 100), ("large", 1000, 100)] {
        let id = trace_id_in(&cluster.apply(&pods(prefix, count, |name| pod(name, ""))).stdout);
        let marked = cluster
            .settled()
            .0
            .iter()
            .filter(|pod| pod["metadata"]["annotations"]["berth.dev/trace-id"] == id)
            .count();
        assert_eq!(marked, followed);
        let placed =
            || collector.named("place pod").iter().filter(|span| span["traceId"] == id).count();
        eventually("each followed pod has its span", || (placed() == followed).then_some(()));
        for service in ["gateway", "allocator-0"] {
            let log = cluster.log(service);
            let mut lines =
                log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
            assert!(lines.any(|line| line["span"]["trace_id"] == id), "{service}");
        }
    }

    let id = "0af7651916cd43dd8448eb211c80319c";
    let token = format!("Bearer {}", cluster.admin());
    for (name, flags, expected) in
        [("sampled", "01", id.into()), ("unsampled", "00", serde_json::Value::Null)]
    {
        let headers = [
            ("authorization", &*token),
            ("traceparent", &format!("00-{id}-b7ad6b7169203331-{flags}")),
        ];
        assert_eq!(
            cluster.request("POST /v1/apply", &headers, &lines(&[pod(name, "")])).json()["traceId"],
            expected
        );
    }
}

#[test]
fn a_collector_that_never_answers_holds_up_nothing() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    // So long that the test would give up first, if anything waited for the collector.
    let cluster = Cluster::start_with(
        1,
        &[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint), ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")],
    );
    cluster.apply(&[node("n", "cpu: 1")]);
    let _unanswered = silent.accept().unwrap();
    for round in 0..15 {
        cluster.apply(&pods(&format!("p{round}"), 100, |name| pod(name, "")));
    }
    assert_eq!(cluster.settled().running().len(), 1500);
    cluster.down().ok();
    assert_mentions(&cluster.log("allocator-0"), &["has stopped"]);
}
