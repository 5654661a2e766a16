//! The dashboard of a large cluster: what a page costs its reader, and what open pages cost placement.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::durable::seconds_to_place;
use crate::support::cluster::Cluster;
use crate::support::trace::{self, Mix};
use crate::support::{eventually_every, http};
use crate::{Measurement, median};

const NODES: usize = 5000;
const OPEN_PAGES: usize = 50;
const RUNS: usize = 3;
/// The pause between refreshes in the pages' script.
const PAUSE: Duration = Duration::from_millis(1500);
const PAGES: [&str; 11] = [
    "/",
    "/nodes",
    "/nodes?group=nvidia.com/gpu.product",
    "/nodes/node-7",
    "/queues",
    "/queues/default",
    "/pods",
    "/pods?phase=Pending",
    "/pods?q=149999",
    "/pods/default/pod-7",
    "/pods/default/pod-149999",
];

fn with_nodes() -> Cluster {
    let cluster = Cluster::start_with(2, &[]);
    cluster.apply_text(&trace::nodes(NODES)).ok();
    cluster
}

fn rate_with(open_pages: usize) -> f64 {
    let cluster = with_nodes();
    let is_over = AtomicBool::new(false);
    let server = cluster.variable("BERTH_SERVER");
    let bearer = format!("Bearer {}", cluster.admin());
    let keep_open = |at: usize| {
        std::thread::sleep(PAUSE.mul_f64(at as f64 / open_pages as f64));
        while !is_over.load(Ordering::Relaxed) {
            let headers = [("authorization", bearer.as_str()), ("berth-live", "1")];
            let page = http::try_request(
                "GET",
                &format!("{server}{}", PAGES[at % PAGES.len()]),
                &headers,
                "",
            )
            .unwrap();
            assert!([200, 204, 404].contains(&page.status), "{page:?}");
            std::thread::sleep(PAUSE);
        }
    };
    std::thread::scope(|scope| {
        for at in 0..open_pages {
            scope.spawn(move || keep_open(at));
        }
        // Pages that have been open for a while have spent their first burst.
        std::thread::sleep(5 * PAUSE);
        let seconds = seconds_to_place(&cluster, &trace::pods(30_000, Mix::Lab));
        is_over.store(true, Ordering::Relaxed);
        cluster.count("SELECT count(*) FROM claims") as f64 / seconds
    })
}

pub fn measure() -> Vec<Measurement> {
    let (unwatched, watched): (Vec<f64>, Vec<f64>) =
        (0..RUNS).map(|_| (rate_with(0), rate_with(OPEN_PAGES))).unzip();
    let unwatched = median(unwatched);
    let watched = median(watched);

    let cluster = with_nodes();
    seconds_to_place(&cluster, &trace::pods(150_000, Mix::Lab));
    let seconds_until = |path: &str, words: &str| {
        let started = Instant::now();
        let route = format!("GET {path}");
        let has_words = || cluster.request_as(&cluster.admin(), &route, "").body.contains(words);
        eventually_every(PAUSE, words, || has_words().then(|| started.elapsed().as_secs_f64()))
    };
    let first = seconds_until("/", "GPUs allocated");
    let forecast = seconds_until("/queues/default", "Starts are estimates");
    let served = PAGES.map(|path| {
        let load = |_| {
            std::thread::sleep(PAUSE / 4);
            let started = Instant::now();
            let page = cluster.request_as(&cluster.admin(), &format!("GET {path}"), "");
            assert_eq!(page.status, 200, "{path}: {}", page.body);
            (started.elapsed().as_secs_f64() * 1000.0, page.body.len() as f64 / 1000.0)
        };
        let (times, sizes): (Vec<f64>, Vec<f64>) = (0..5).map(load).unzip();
        eprintln!("{path}: {times:.0?} ms, {sizes:.0?} kB");
        (median(times), median(sizes))
    });
    let (millis, kilobytes) =
        served.into_iter().fold((0.0, 0.0), |most, page| (page.0.max(most.0), page.1.max(most.1)));
    vec![
        Measurement {
            what: "The slowest and the largest page, with 150,000 pods",
            measured: format!("{millis:.0} ms, {kilobytes:.0} kB"),
            target: "200 ms, 1,000 kB",
            is_met: millis <= 200.0 && kilobytes < 1000.0,
        },
        Measurement {
            what: "Placements with 50 pages open, against none",
            measured: format!(
                "{watched:.0}/s against {unwatched:.0}/s, {:+.1}%",
                100.0 * (watched / unwatched - 1.0)
            ),
            target: "loses under 10%",
            is_met: watched > 0.9 * unwatched,
        },
        Measurement {
            what: "The first page has its figures, and a queue's page its forecast",
            measured: format!("after {first:.1} s and {forecast:.1} s"),
            target: "within 30 s",
            is_met: first.max(forecast) < 30.0,
        },
    ]
}
