//! How NVIDIA's cards get into Docker's containers.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::node::containers::{IMAGE, has_image};
use crate::support::cluster::Cluster;
use crate::support::gpus::{driver, make_nvidia_devices, nvml_agent, put};
use crate::support::{assert_mentions, eventually, tools};

/// Lists the container's cards. With no driver behind it, a file that may be opened has "no such device".
const LIST_CARDS: &str = "for file in /dev/nvidia*; do cat $file 2>&1 | grep -q 'No such device' && printf '%s ' $file; done; echo";

#[test]
fn with_no_toolkit_a_container_gets_the_driver_and_its_card_and_keeps_them_through_a_resize() {
    let Some(shared) = driver().filter(|_| has_image() && tools::is_root("make device files"))
    else {
        return;
    };
    make_nvidia_devices(&shared, &shared.path("host/dev"));
    std::fs::create_dir(shared.path("host/dev/char")).unwrap();
    let libraries = shared.path("host/usr/lib64");
    for name in ["libnvidia-ml.so.1", "libcuda.so.580.1", "libnvidia-container.so.1", "libother.so"]
    {
        put(&libraries.join(name), name);
    }
    std::os::unix::fs::symlink("libcuda.so.580.1", libraries.join("libcuda.so.1")).unwrap();
    let cluster = Cluster::start();
    let mut agent = nvml_agent(&cluster, "n1", &shared, "--container-network none");
    agent.start();

    let script = "echo $LD_LIBRARY_PATH; cd /usr/local/nvidia/lib64; echo *; cat libcuda.so.1";
    assert_eq!(
        cluster
            .run_script(&format!("--image {IMAGE} --gpus 1 --env LD_LIBRARY_PATH=/mine"), script)
            .ok()
            .stdout,
        "/mine:/usr/local/nvidia/lib64\nlibcuda.so.1 libcuda.so.580.1 libnvidia-ml.so.1\nlibcuda.so.580.1"
    );
    assert_eq!(cluster.run_script(&format!("--image {IMAGE}"), LIST_CARDS).ok().stdout, "\n");

    let script = format!(
        "{LIST_CARDS}; until grep -qs 2147483648 /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do sleep 0.1; done; {LIST_CARDS}"
    );
    cluster
        .run_script(&format!("--detach --name p --image {IMAGE} --gpus 1 --memory 1Gi"), &script)
        .ok();
    eventually("it has printed", || cluster.run("logs p").stdout.contains('\n').then_some(()));
    cluster.run("resize p --memory 2Gi").ok();
    cluster.until_phase("p", "Succeeded");
    assert_eq!(
        cluster.run("logs p").ok().stdout,
        "/dev/nvidia-uvm /dev/nvidia8 /dev/nvidiactl \n".repeat(2)
    );
    assert_eq!(shared.path("host/dev/char/121:8").read_link().unwrap(), Path::new("/dev/nvidia8"));
}

/// Answers one request as a Docker that has every image and creates no container.
fn answer_as_docker(stream: &UnixStream, info: &Value, created: &mpsc::Sender<Value>) {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    let (status, answer) = match request {
        _ if request.contains("/version") => (200, json!({"ApiVersion": "1.50"})),
        _ if request.contains("/info") => (200, info.clone()),
        _ if request.contains("/images/") => (200, json!({})),
        _ if request.contains("/containers/create") => {
            created.send(serde_json::from_slice(&body).unwrap()).unwrap();
            (500, json!({"message": "recorded"}))
        }
        _ => (404, json!({"message": "no such container"})),
    };
    let answer = answer.to_string();
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}", answer.len());
    let _ = reader.into_inner().write_all(format!("{head}\r\n\r\n{answer}").as_bytes());
}

/// Gives the requests to create a container.
fn mock_docker(socket: &Path, info: Value) -> mpsc::Receiver<Value> {
    let listener = UnixListener::bind(socket).unwrap();
    let (created, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            answer_as_docker(&stream.unwrap(), &info, &created);
        }
    });
    requests
}

#[test]
fn docker_is_asked_by_cdi_or_else_for_the_toolkit_and_always_for_the_device_files() {
    let Some(shared) = driver().filter(|_| tools::is_root("make device files")) else { return };
    make_nvidia_devices(&shared, &shared.path("host/dev"));
    let requests =
        mock_docker(&shared.path("docker.sock"), json!({"CDISpecDirs": [shared.path("cdi")]}));
    let cluster = Cluster::start();
    let flags = format!(
        "--container-network none --docker-socket {}",
        shared.path("docker.sock").display()
    );
    let mut agent = nvml_agent(&cluster, "n1", &shared, &flags);
    agent.command().env("PATH", shared.path("bin"));
    agent.start();
    let run = || cluster.run_script("--image any --gpus 1", "true");
    let asked = || {
        assert_mentions(&run().stderr, &["recorded"]);
        let config = requests.recv().unwrap()["HostConfig"].take();
        let paths =
            config["Devices"].as_array().unwrap().iter().map(|device| &device["PathInContainer"]);
        assert_eq!(Vec::from_iter(paths), ["/dev/nvidia-uvm", "/dev/nvidia8", "/dev/nvidiactl"]);
        let requests = config["DeviceRequests"].as_array().unwrap().iter();
        Value::from_iter(requests.map(|request| json!([request["Driver"], request["DeviceIDs"]])))
    };
    assert_mentions(&run().stderr, &["the libraries of NVIDIA's driver were not found"]);

    let hook = shared.path("bin/nvidia-container-runtime-hook");
    put(&hook, "");
    std::fs::set_permissions(hook, PermissionsExt::from_mode(0o755)).unwrap();
    let spec = |device: &str| {
        format!("cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n- name: {device}\n")
    };
    put(&shared.path("cdi/nvidia.yaml"), &spec("all"));
    assert_eq!(asked(), json!([["nvidia", ["GPU-0"]]]));
    let mounts = "containerEdits: {mounts: [{hostPath: /usr/lib64/libcuda.so.580.1}]}\n";
    put(&shared.path("cdi/nvidia.yaml"), &(spec("GPU-0") + mounts));
    assert_eq!(asked(), json!([["nvidia", ["GPU-0"]]]), "the spec is of another driver");
    put(&shared.path("host/usr/lib64/libcuda.so.580.1"), "");
    assert_eq!(asked(), json!([["cdi", ["nvidia.com/gpu=GPU-0"]]]));
}
