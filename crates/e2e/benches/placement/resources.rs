//! What a loaded resource plugin costs other pods, and how fast `berth capacity` answers.

use std::time::Instant;

use crate::durable::place;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::plugins::Plugins;
use crate::support::{run, trace};
use crate::{Measurement, Trace, median};

const RUNS: usize = 9;
const NODES: usize = 5000;

fn with_a_plugin(trace: &Trace) -> Measurement {
    let plugins = Plugins::new(&["seats"], 10);
    // The plugin stores nothing, so that adding a thousand nodes is quick.
    plugins.answer("seats", "add-node", &serde_json::json!({}));
    let rate = |settings: &[(&str, &str)]| place(trace, settings).placed_per_second;
    let (without, with): (Vec<f64>, Vec<f64>) = (0..RUNS)
        .map(|_| (rate(&[]), rate(&[("BERTH_RESOURCE_PLUGIN_DIR", &*plugins.dir())])))
        .unzip();
    assert!(!plugins.requests("seats", "add-node").is_empty(), "the plugin was not loaded");
    let without = median(without);
    let with = median(with);
    Measurement {
        what: "Pods that name no plugin: with one loaded, against none",
        measured: format!("{with:.0}/s against {without:.0}/s, {:.1}%", 100.0 * with / without),
        target: "95%",
        is_met: with >= 0.95 * without,
    }
}

fn capacity(trace: &Trace) -> Measurement {
    let cluster = Cluster::start();
    cluster.apply_text(&trace::nodes(NODES)).ok();
    cluster.apply_text(&trace.pods).ok();
    cluster.until_decided();
    let manifest = lines(&[pod("p", "milli: 300, cpu: 2, memory: 8Gi")]);
    let milliseconds = |arguments: &str| {
        let once = |_| {
            let mut command = cluster.command(arguments);
            let started = Instant::now();
            run(&mut command, &manifest).ok();
            started.elapsed().as_secs_f64() * 1000.0
        };
        median((0..3 * RUNS).map(once).collect())
    };
    let capacity_millis = milliseconds("capacity -f - -o json");
    let status_millis = milliseconds("status");
    Measurement {
        what: "`berth capacity` over 5,000 nodes, against `berth status`",
        measured: format!("{capacity_millis:.0} ms against {status_millis:.0} ms"),
        target: "50 ms",
        is_met: capacity_millis <= 50.0,
    }
}

pub fn measure(trace: &Trace) -> Vec<Measurement> {
    vec![with_a_plugin(trace), capacity(trace)]
}
