//! Two installs on one NATS.

use berth_bus::pb;

use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, eventually, run, tools};

const SERVICES: [&str; 5] =
    ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry"];

#[test]
fn neither_answers_for_the_other() {
    let first = Cluster::start();
    let mut admin = first.open_transaction("COMMIT");
    first.runtime.block_on(sqlx::query("CREATE DATABASE second").execute(&mut admin)).unwrap();
    let url = first.variable("BERTH_DATABASE_URL");
    let url = format!("{}/second", url.strip_suffix("/postgres").unwrap());
    let listen = format!("127.0.0.1:{}", tools::free_port());
    let _services = SERVICES.map(|service| {
        let mut command = first.command(&format!("serve {service} --log error"));
        command.env("BERTH_DATABASE_URL", &url).env("BERTH_LISTEN", &listen);
        Spawned(command.env("BERTH_ADMIN_TOKEN", first.admin()).spawn().unwrap())
    });
    let in_second = |arguments: &str, input: String| {
        run(first.command(arguments).env("BERTH_SERVER", format!("http://{listen}")), input)
    };
    let status = eventually("the second has all its services", || {
        let output = in_second("status -o json", String::new());
        let status = (output.code == Some(0)).then(|| output.json())?;
        (status["services"].as_array()?.len() >= SERVICES.len()).then_some(status)
    });
    assert_eq!(status["services"].as_array().unwrap().len(), SERVICES.len());
    assert_ne!(status["install"], first.status()["install"]);

    first.apply(&[node("a", "cpu: 64")]);
    in_second("apply -f -", lines(&[node("b", "cpu: 64")])).ok();
    for number in 0..10 {
        first.apply(&[pod(&format!("a-{number}"), "cpu: 1")]);
        in_second("apply -f -", lines(&[pod(&format!("b-{number}"), "cpu: 1")])).ok();
    }
    in_second("wait pods --all --timeout 90s", String::new()).ok();
    let of_second = Pods(in_second("get pods -o json", String::new()).items());
    let of_first = first.until("ten run", |pods| pods.running().len() == 10);
    assert_eq!([of_first.running_of("a"), of_second.running_of("b")], [10, 10]);
    assert_eq!([of_first.0.len(), of_second.0.len()], [10, 10]);

    let unaddressed = pb::GetQueueBindingListFromQueue { queue: "default".into(), offset: 0 };
    assert_mentions(&first.call(unaddressed).unwrap_err().to_string(), &["Berth-Install"]);
}
