//! What a loaded resource plugin costs other pods, and how fast `berth capacity` answers.

use std::time::Instant;

use crate::durable::place;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::plugins::Plugins;
use crate::support::{run, trace};
use crate::{Finding, Trace, median};

const RUNS: usize = 9;
const NODES: usize = 5000;

fn beside_a_plugin(trace: &Trace) -> Finding {
    let plugins = Plugins::new(&["seats"], 10);
    // It keeps no books, so that taking in a thousand nodes is soon over.
    plugins.answer("seats", "add-node", &serde_json::json!({}));
    let rate = |settings: &[(&str, &str)]| place(trace, settings).placed_per_second;
    let (without, with): (Vec<f64>, Vec<f64>) = (0..RUNS)
        .map(|_| (rate(&[]), rate(&[("BERTH_RESOURCE_PLUGIN_DIR", &*plugins.dir())])))
        .unzip();
    assert!(!plugins.requests("seats", "add-node").is_empty(), "the plugin was not loaded");
    let (without, with) = (median(without), median(with));
    Finding {
        what: "Pods that name no plugin: with one loaded, against none",
        measured: format!("{with:.0}/s against {without:.0}/s, {:.1}%", 100.0 * with / without),
        target: "95%",
        is_met: with >= 0.95 * without,
    }
}

fn capacity(trace: &Trace) -> Finding {
    let cluster = Cluster::start();
    cluster.apply_text(&trace::nodes(NODES)).ok();
    cluster.apply_text(&trace.pods).ok();
    cluster.until_decided();
    let ask = lines(&[pod("p", "milli: 300, cpu: 2, memory: 8Gi")]);
    let milliseconds = |arguments: &str| {
        let once = |_| {
            let (mut command, started) = (cluster.command(arguments), Instant::now());
            run(&mut command, &ask).ok();
            started.elapsed().as_secs_f64() * 1000.0
        };
        median((0..3 * RUNS).map(once).collect())
    };
    let (counting, asking) = (milliseconds("capacity -f - -o json"), milliseconds("status"));
    Finding {
        what: "`berth capacity` over 5,000 nodes, against `berth status`",
        measured: format!("{counting:.0} ms against {asking:.0} ms"),
        target: "50 ms",
        is_met: counting <= 50.0,
    }
}

pub fn measure(trace: &Trace) -> Vec<Finding> {
    vec![beside_a_plugin(trace), capacity(trace)]
}
