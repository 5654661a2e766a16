//! What the cap on GPU memory adds to the driver's calls, against the stand-in driver.

use serde_json::Value;

use crate::Measurement;
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::gpus::driver;

const CALLS: [(&str, &str); 3] = [
    ("cuMemAlloc", "`cuMemAlloc` or `cuMemFree` with a share, against a whole card"),
    ("cuMemAllocAsync", "The same for `cuMemAllocAsync`"),
    ("cuMemCreate", "The same for `cuMemCreate`"),
];

pub fn measure() -> Vec<Measurement> {
    let shared = driver().expect("the stand-in driver builds");
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xA100");
    let script = format!("LD_LIBRARY_PATH={0} {0}overhead 1000000", shared.path("").display());
    let [capped, whole]: [Value; 2] =
        ["--gpus 0.5", "--gpus 1"].map(|flags| cluster.run_script(flags, &script).json());
    assert!(capped["is_capped"] == true && whole["is_capped"] == false);

    let of_call = |(call, what): (&str, &'static str)| {
        let [with, without] = [&capped, &whole].map(|run| run["calls"][call].as_f64().unwrap());
        let measured =
            format!("{with:.0} ns against {without:.0} ns, {:.0} ns more", with - without);
        // An allocation and its free are timed together, so all of their cost is laid to one call.
        Measurement {
            what,
            measured,
            target: "under 500 ns more",
            is_met: 2.0 * (with - without) < 1000.0,
        }
    };
    let is_direct = capped["is_launch_direct"] == true;
    let launch = Measurement {
        what: "`cuLaunchKernel` with a share",
        measured: if is_direct { "the driver's own function" } else { "another function" }.into(),
        target: "the driver's own",
        is_met: is_direct,
    };
    CALLS.into_iter().map(of_call).chain([launch]).collect()
}
