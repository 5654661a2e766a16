//! Repeats of an `allocate` request.

use serde_json::json;

use crate::support::cluster::Cluster;
use crate::support::objects::*;

#[test]
fn a_repeat_rolls_back_nothing_that_runs_and_says_when_the_allocation_is_over() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 4")]);
    let request = json!({"name": "al", "node": "n", "count": 4, "pod": pod("p", "gpu: 1")});
    let first = cluster.operation("allocate", request.clone());
    assert_eq!(cluster.operation("allocate", request.clone()), first);

    cluster.run("cordon n").ok();
    cluster.run("delete pod al-0").ok();
    cluster.assert_refuses("allocate", request, &["al-0", "left as it is"]);
    assert_eq!(cluster.pods().running(), ["al-1", "al-2", "al-3"]);

    cluster.run("uncordon n").ok();
    let request =
        json!({"name": "short", "node": "n", "count": 1, "pod": pod("p", "").lasting("1s")});
    cluster.operation("allocate", request.clone());
    cluster.until_phase("short-0", "Succeeded");
    cluster.assert_refuses("allocate", request, &["is over"]);
}
