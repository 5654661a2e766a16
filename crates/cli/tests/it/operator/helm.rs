//! The real Helm and the real kubelet, with stand-ins for the images.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{ALL_KINDS, image_of};
use crate::support::kube::{Kube, ours};
use crate::support::objects::*;
use crate::support::{Ran, run, tools};

const IMAGE: &str = "berth-stand-in-berth";

fn helm(kube: &Kube, arguments: &str) -> Ran {
    let mut helm = kube.program("helm");
    helm.current_dir(tools::project_file(""))
        .args(arguments.split(' '))
        .args(["--namespace", "berth-system"]);
    run(
        helm.envs(
            ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"]
                .map(|name| (name, kube.path("helm"))),
        ),
        "",
    )
}

fn until_running(kube: &Kube, version: &str) {
    let waited = kube.kubectl(&format!(
        "wait gm/berth --for jsonpath={{.status.version}}={version} --timeout 300s"
    ));
    assert_eq!(
        waited.code,
        Some(0),
        "{}\n{}",
        kube.get("gm berth")["status"],
        kube.kubectl(
            "logs -n berth-system -l app.kubernetes.io/name --tail 4 --prefix --ignore-errors"
        )
        .stdout
    );
}

#[test]
fn helm_installs_it_under_its_own_rights_upgrades_it_under_a_running_pod_and_takes_it_away() {
    if !tools::can_build_stand_ins() {
        return;
    }
    let built = Path::new(env!("CARGO_BIN_EXE_berth")).parent().unwrap();
    run(Command::new(tools::project_file("scripts/stand-ins")).arg(built), "").ok();
    let Some(kube) = Kube::start("--services --scheduler") else { return };
    kube.lab("load", &[IMAGE, "berth-stand-in-postgres", "berth-stand-in-nats"]);
    let named = |tag: &str| format!("docker.io/library/{IMAGE}:{tag}");
    kube.lab(
        "exec",
        &["ctr", "-n", "k8s.io", "images", "tag", &named("latest"), &named("v1"), &named("v2")],
    );
    let disk = "capacity: {storage: 10Gi}, accessModes: [ReadWriteOnce], hostPath: {path: /var/lib/data, type: DirectoryOrCreate}";
    kube.create(&[object("v1", "PersistentVolume", "data").spec(disk)]);
    let spec = "{dataPolicy: Delete, settings: {fake_gpus: 2xA100}, postgres: {image: berth-stand-in-postgres}, nats: {image: berth-stand-in-nats}}";
    let values = json!({"image": {"repository": IMAGE, "tag": "v1", "pullPolicy": "Never"}, "gpuManager": {"spec": yaml(spec)}});
    std::fs::write(kube.path("values.json"), values.to_string()).unwrap();
    let chart = format!("berth deploy/helm/berth -f {}", kube.path("values.json").display());
    helm(&kube, &format!("template {chart} --set image.pulPolicy=Never")).refused(&["pulPolicy"]);
    helm(&kube, &format!("install {chart} --create-namespace")).ok();
    until_running(&kube, "v1");

    let script = "echo $NVIDIA_VISIBLE_DEVICES $BERTH_GPU_MILLI; exec sleep 3600";
    let main = container("main", "milli: 250")
        .with(json!({"image": "localhost/busybox:1", "command": ["sh", "-c", script]}));
    let share = |name: &str| {
        ours(name, "").containers(std::slice::from_ref(&main)).grace(0).in_queue("team")
    };
    let until_prints = |name: &str| {
        kube.until("the webhook is called", || {
            kube.admitted(&share(name)).to_string().contains("gpu-slot")
        });
        kube.create(&[share(name)]);
        kube.until("it prints its share", || {
            kube.kubectl(&format!("logs {name}")).stdout == "fake-gpu-0 250\n"
        });
    };
    kube.create(&[queue("team", "gpu: 1")]);
    until_prints("before");
    kube.until("the queue has a status", || kube.get("q team")["status"]["running"] == 1);
    let container = || kube.get("pod before")["status"]["containerStatuses"][0].take();
    let before = container();

    helm(&kube, &format!("upgrade {chart} --set image.tag=v2")).ok();
    until_running(&kube, "v2");
    assert_eq!(image_of(&kube.get("ds berth-agent -n berth-system")), format!("{IMAGE}:v2"));
    until_prints("after");
    assert_eq!(container(), before);
    let logs = kube.kubectl("logs -n berth-system deploy/berth-kube-bridge").ok().stdout;
    assert!(!logs.contains("forbidden") && !logs.contains("may not be listed"), "{logs}");

    helm(&kube, "uninstall berth --wait").ok();
    kube.until("nothing is left", || {
        let left = kube
            .kubectl(&format!("get {ALL_KINDS},role,rolebinding,gm,pods -A -o name"))
            .ok()
            .stdout;
        !left.contains("berth")
    });
    assert_eq!(container(), before);
}
