//! The real Helm and the real kubelet, with stand-ins for the images. The commands are those of the docs.

use serde_json::{Value, json};

use super::{ALL_KINDS, image_of};
use crate::support::agent::SharedDir;
use crate::support::kube::{Kube, berth_pod, queued_job};
use crate::support::objects::*;
use crate::support::reader::{Reader, blocks, filled};
use crate::support::{assert_mentions, eventually, gpus, tools};

const IMAGE: &str = "berth-stand-in-berth";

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

fn assert_agent_token_is_bound_to_its_node(kube: &Kube, reader: &Reader) {
    let pods = kube.kubectl("get pods -n berth-system -o name").ok().stdout;
    let agent = pods.lines().find_map(|name| name.strip_prefix("pod/berth-agent-")).unwrap();
    let as_agent = |flags: &str, command: &str| {
        reader.shell(&format!(
            "BERTH_TOKEN=$(kubectl create token berth-agent -n berth-system {flags})
             export BERTH_TOKEN; berth {command}"
        ))
    };
    let of_pod = format!("--bound-object-kind Pod --bound-object-name berth-agent-{agent}");
    let for_berth = format!("--audience {}", berth_model::names::TOKEN_AUDIENCE);
    as_agent(&format!("{of_pod} {for_berth}"), "status").ok();
    let server = reader.follow("grep -o 'http://[0-9.:]*' .config/berth/login.json");
    let other = format!(
        "serve agent --server {} --node-name other --state-dir state --device-plugins false",
        server.trim()
    );
    as_agent(&format!("{of_pod} {for_berth}"), &other).refused(&["is not that of node \"other\""]);
    for flags in [of_pod, for_berth] {
        assert_eq!(as_agent(&flags, "status").code, Some(1), "{flags}");
    }
}

fn assert_tenants_have_their_roles(kube: &Kube) {
    kube.kubectl("create rolebinding ann --clusterrole admin --user ann").ok();
    kube.kubectl("create rolebinding vic --clusterrole view --user vic").ok();
    kube.kubectl("create clusterrolebinding quinn --clusterrole berth-queue-admin --user quinn")
        .ok();
    for (question, answer) in [
        ("create queuebindings --as ann", "yes"),
        ("list queuebindings --as vic", "yes"),
        ("list queues -A --as ann --as-group staff", "yes"),
        ("patch queues -A --as quinn", "yes"),
        ("create queuebindings --as vic", "no"),
        ("list queues -A --as ann", "no"),
        ("patch queues -A --as ann --as-group staff", "no"),
        ("delete podassignmentrules --as ann", "no"),
    ] {
        kube.until(&format!("{question}: {answer}"), || {
            kube.kubectl(&format!("auth can-i {question}")).stdout.starts_with(answer)
        });
    }
}

/// Also that the ServiceMonitor would find them, since no Prometheus runs here.
fn assert_the_alerts_metrics_are_served(kube: &Kube, reader: &Reader) {
    let monitor = yaml(&reader.follow(
        "helm template berth deploy/helm/berth --set serviceMonitor.create=true -s templates/servicemonitor.yaml",
    ));
    let service = kube.get("service berth-metrics -n berth-system");
    for (key, value) in monitor["spec"]["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&service["metadata"]["labels"][key], value);
    }
    assert_eq!(service["spec"]["ports"][0]["name"], monitor["spec"]["endpoints"][0]["port"]);

    let pods = kube.kubectl("get pods -n berth-system -l berth.dev/metrics -o json").items();
    let scrape = |pod: &Value| {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let path = format!("/api/v1/namespaces/berth-system/pods/{name}:7421/proxy/metrics");
        kube.kubectl(&format!("get --raw {path}")).ok().stdout
    };
    let served: String = pods.iter().map(scrape).collect();
    for file in ["deploy/monitoring/kubernetes-alerts.yml", "docs/operator.md"] {
        let text = std::fs::read_to_string(tools::project_file(file)).unwrap();
        let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        assert_mentions(&served, &Vec::from_iter(words.filter(|word| word.starts_with("berth_"))));
    }
}

/// Puts the stand-in NVML where the GPU Operator puts the driver.
fn install_driver(kube: &Kube, driver: &SharedDir) {
    let libraries = kube.path("lab/run/nvidia/driver/usr/lib64");
    std::fs::create_dir_all(&libraries).unwrap();
    std::fs::copy(driver.path("libnvidia-ml.so.1"), libraries.join("libnvidia-ml.so.1")).unwrap();
    gpus::put(&kube.path("lab/run/nvidia/validations/toolkit-ready"), "");
    gpus::put(&kube.path("lab/run/nvml/single"), "");
}

fn assert_agent_stops_an_overrun(kube: &Kube) {
    let main = container("main", "mib: 100")
        .with(json!({"image": "localhost/busybox:1", "command": ["sleep", "7777"]}));
    kube.create(&[berth_pod("greedy", "").containers(&[main]).spec("restartPolicy: Never")]);
    kube.until_pods("it runs", |pods| pods.running().contains(&"greedy"));
    let pid = kube.lab("exec", &["pgrep", "-xf", "sleep 7777"]).stdout;
    gpus::put(&kube.path("lab/run/nvml/use-0"), &format!("{} 200", pid.trim()));
    kube.until_pods("it is killed", |pods| pods.in_phase("Failed") == ["greedy"]);
    std::fs::remove_file(kube.path("lab/run/nvml/use-0")).unwrap();
    kube.remove("greedy");
}

fn assert_a_suspended_job_runs_on_its_shares(kube: &Kube) {
    let command = ["sh", "-c", "test $NVIDIA_VISIBLE_DEVICES/$BERTH_GPU_MILLI = GPU-0/200"];
    let main = container("main", "milli: 200")
        .with(json!({"image": "localhost/busybox:1", "command": command}));
    let template = json!({"spec": {"containers": [main]}});
    kube.create(&[queued_job("pair", "team", 2, "").with(json!({"spec": {"template": template}}))]);
    kube.until("the Job succeeds", || kube.get("job pair")["status"]["succeeded"] == 2);
    kube.kubectl("delete job pair --cascade=foreground").ok();
}

#[test]
fn helm_installs_it_under_its_own_rights_upgrades_it_under_a_running_pod_and_takes_it_away() {
    let Some(_) = tools::stand_ins() else { return };
    let Some(kube) = Kube::start("--services --scheduler") else { return };
    kube.lab("load", &[IMAGE, "berth-stand-in-postgres", "berth-stand-in-nats"]);
    let Some(driver) = gpus::driver() else { return };
    install_driver(&kube, &driver);
    let named = |tag: &str| format!("docker.io/library/{IMAGE}:{tag}");
    kube.lab(
        "exec",
        &["ctr", "-n", "k8s.io", "images", "tag", &named("latest"), &named("v1"), &named("v2")],
    );
    let disk = "capacity: {storage: 10Gi}, accessModes: [ReadWriteOnce], hostPath: {path: /var/lib/data, type: DirectoryOrCreate}";
    kube.create(&[object("v1", "PersistentVolume", "data").spec(disk)]);
    let spec = "{dataPolicy: Delete, postgres: {image: berth-stand-in-postgres}, nats: {image: berth-stand-in-nats}}";
    let values = json!({"image": {"repository": IMAGE, "tag": "v1", "pullPolicy": "Never"}, "queueViewers": [{"kind": "Group", "name": "staff"}], "gpuManager": {"spec": yaml(spec)}});
    let reader = Reader::of(&kube);
    let [install, upgrade, backup, uninstall] = blocks("docs/operator.md");
    reader.write("values.json", &values.to_string());
    let misspelt = "helm template berth deploy/helm/berth --set image.pulPolicy=Never";
    reader.shell(misspelt).refused(&["pulPolicy"]);
    let port = tools::free_port();
    let blanks = [
        ("--set image.repository=REGISTRY/berth", "-f values.json"),
        ("7420 &", &format!("{port}:7420 &")),
        (":7420\n", &format!(":{port}\n")),
    ];
    let install = filled(&install, &blanks);
    let (install, login) = install.trim().rsplit_once('\n').unwrap();
    reader.follow(install);
    kube.until("the port is forwarded", || reader.shell(login).code == Some(0));
    until_running(&kube, "v1");

    let script =
        "echo $NVIDIA_VISIBLE_DEVICES $BERTH_GPU_MILLI $(cat /etc/ld.so.preload); exec sleep 3600";
    let main = container("main", "milli: 250")
        .with(json!({"image": "localhost/busybox:1", "command": ["sh", "-c", script]}));
    let share = |name: &str| {
        berth_pod(name, "").containers(std::slice::from_ref(&main)).grace(0).in_queue("team")
    };
    let until_prints = |name: &str| {
        kube.until_webhook_answers();
        kube.create(&[share(name)]);
        kube.until("it prints its share", || {
            kube.kubectl(&format!("logs {name}")).stdout
                == "GPU-0 250 /.berth-gpu-cap/libberth-gpu-cap.so\n"
        });
    };
    kube.create(&[queue("team", "gpu: 1")]);
    until_prints("before");
    kube.until("the queue has a status", || kube.get("q team")["status"]["running"] == 1);
    assert_agent_token_is_bound_to_its_node(&kube, &reader);
    assert_agent_stops_an_overrun(&kube);
    assert_a_suspended_job_runs_on_its_shares(&kube);
    assert_tenants_have_their_roles(&kube);
    assert_the_alerts_metrics_are_served(&kube, &reader);
    let container = || kube.get("pod before")["status"]["containerStatuses"][0].take();
    kube.until("the kubelet reports it ready", || container()["ready"] == true);
    let before = container();

    let (backup, restore) = backup.split_once('\n').unwrap();
    reader.follow(backup);
    reader.follow("berth token create later --role viewer");
    reader.follow(restore);
    assert!(!reader.follow("berth token list").contains("later"));
    assert_mentions(&reader.follow("berth get pods"), &["before"]);

    reader.follow(&filled(&upgrade, &[("NEW", "v2")]));
    until_running(&kube, "v2");
    assert_eq!(image_of(&kube.get("ds berth-agent -n berth-system")), format!("{IMAGE}:v2"));
    until_prints("after");
    assert_eq!(container(), before);
    // kubectl may pick the replaced pod, just as that goes.
    let logs = eventually("kube-bridge's log is read", || {
        let read = kube.kubectl("logs -n berth-system deploy/berth-kube-bridge");
        (read.code == Some(0)).then_some(read.stdout)
    });
    assert!(!logs.contains("forbidden") && !logs.contains("may not be listed"), "{logs}");

    reader.follow(&uninstall);
    kube.until("nothing is left", || {
        let left = kube
            .kubectl(&format!("get {ALL_KINDS},role,rolebinding,gm,pods -A -o name"))
            .ok()
            .stdout;
        !left.contains("berth")
    });
    assert_eq!(container(), before);
}
