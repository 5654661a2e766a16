//! The device manager by itself, with stub plugins on real sockets.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_devices::pb::plugin::registration_client::RegistrationClient;
use berth_devices::pb::plugin::*;
use berth_devices::{
    AllocationError, Capacity, ContainerRequest, Manager, PluginServer, PodRequest, SOCKET,
    SocketDirs, Sockets,
};
use berth_model::cards::ContainerRole;
use berth_model::pod::PodUid;
use berth_model::run::RunId;
use tempfile::TempDir;

const GPU: &str = "acme.io/gpu";

struct Node {
    dir: TempDir,
    manager: Manager,
    _sockets: Sockets,
}

fn device(id: &str, health: &str, numa: Option<i64>) -> Device {
    Device {
        id: id.into(),
        health: health.into(),
        topology: numa.map(|id| TopologyInfo { nodes: vec![NumaNode { id }] }),
    }
}

/// g0 and g1 are on NUMA node 0, and the rest on 1.
fn healthy(count: i64) -> Vec<Device> {
    (0..count).map(|number| device(&format!("g{number}"), "Healthy", Some(number / 2))).collect()
}

fn run(number: usize) -> RunId {
    RunId { pod: PodUid::numbered(number), attempt: 0 }
}

fn request(number: usize, containers: &[(&str, ContainerRole, usize)]) -> PodRequest {
    let container = |(name, role, count): &(&str, ContainerRole, usize)| ContainerRequest {
        name: (*name).into(),
        role: *role,
        limits: [(GPU.into(), *count)].into(),
        cards: Vec::new(),
    };
    let containers = containers.iter().map(container).collect();
    PodRequest {
        id: run(number),
        namespace: "default".into(),
        name: format!("p{number}"),
        containers,
        numa: BTreeSet::new(),
    }
}

fn main_only(number: usize, count: usize) -> PodRequest {
    request(number, &[("main", ContainerRole::Main, count)])
}

/// Records the device ids of each call to Allocate.
fn record_calls(stub: &PluginServer) -> Arc<Mutex<Vec<String>>> {
    let calls = Arc::<Mutex<Vec<String>>>::default();
    let recorded = calls.clone();
    stub.on_allocate(move |ids| {
        recorded.lock().unwrap().push(ids.join(" "));
        Ok(ContainerAllocateResponse::default())
    });
    calls
}

impl Node {
    async fn start() -> Self {
        Self::with(Manager::new(Duration::from_secs(30))).await
    }

    async fn with(manager: Manager) -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            _sockets: Sockets::open(&manager, &SocketDirs::from_plugin_dir(dir.path().into()))
                .await
                .unwrap(),
            dir,
            manager,
        }
    }

    fn stub(&self, devices: Vec<Device>) -> PluginServer {
        let mut stub = PluginServer::new(
            devices,
            self.dir.path().join(format!("{}.sock", rand::random::<u32>())),
        );
        stub.start().unwrap();
        stub
    }

    async fn register(&self, stub: &PluginServer, resource: &str, expected: (usize, usize)) {
        stub.register(&self.dir.path().join(SOCKET), resource).await.unwrap();
        self.until(resource, Some(expected)).await;
    }

    async fn plugin(&self) -> PluginServer {
        let stub = self.stub(healthy(4));
        self.register(&stub, GPU, (4, 4)).await;
        stub
    }

    async fn until(&self, resource: &str, expected: Option<(usize, usize)>) {
        let mut changes = self.manager.changes();
        let expected = expected.map(|(total, healthy)| Capacity { total, healthy });
        while self.manager.capacity().get(resource) != expected.as_ref() {
            let changed = tokio::time::timeout(Duration::from_secs(60), changes.changed()).await;
            assert!(changed.is_ok(), "{:?} never became {expected:?}", self.manager.capacity());
        }
    }

    /// Returns each container's device ids.
    async fn allocate(&self, pod: &PodRequest) -> Result<Vec<String>, AllocationError> {
        Ok(self
            .manager
            .allocate(pod)
            .await?
            .iter()
            .map(|allocation| allocation.ids.join(" "))
            .collect())
    }
}

#[tokio::test]
async fn a_registration_needs_the_version_a_valid_name_and_a_bare_endpoint() {
    let node = Node::start().await;
    let mut stub = PluginServer::new(healthy(4), node.dir.path().join("a.sock"));
    stub.start().unwrap();
    let client = RegistrationClient::new(
        berth_devices::connect(&node.dir.path().join(SOCKET)).await.unwrap(),
    );
    let register = async |version: &str, name: &str, endpoint: &str| {
        let request = RegisterRequest {
            version: version.into(),
            endpoint: endpoint.into(),
            resource_name: name.into(),
            options: None,
        };
        client
            .clone()
            .register(request)
            .await
            .map_or_else(|status| status.message().to_owned(), |_| "ok".into())
    };
    for name in [GPU, "gpu"] {
        assert!(register("v1alpha2", name, "a.sock").await.starts_with("version"));
    }
    for name in [
        "gpu",
        "kubernetes.io/gpu",
        "x.kubernetes.io/gpu",
        "requests.acme.io/gpu",
        "acme.io/a b",
        "berth.dev/gpu-milli",
    ] {
        assert!(register("v1beta1", name, "a.sock").await.contains("resource name"), "{name}");
    }
    for endpoint in ["../a.sock", "/a.sock", "x/a.sock", "", "..", SOCKET] {
        assert!(register("v1beta1", GPU, endpoint).await.contains("bare name"), "{endpoint}");
    }
    assert!(node.manager.devices().is_empty());
    assert_eq!(register("v1beta1", GPU, "a.sock").await, "ok");
    node.until(GPU, Some((4, 4))).await;
}

#[tokio::test]
async fn capacity_counts_every_device_and_outlives_its_plugin_for_a_time() {
    let node =
        Node::with(Manager::new(Duration::from_secs(30)).with_grace_period(Duration::from_secs(1)))
            .await;
    let healths = [("g0", "Healthy"), ("g1", "Healthy"), ("g2", "Unhealthy"), ("g3", "healthy")];
    let mut stub = node.stub(healths.map(|(id, health)| device(id, health, None)).into());
    node.register(&stub, GPU, (4, 2)).await;
    node.allocate(&main_only(0, 2)).await.unwrap();
    assert_eq!((node.manager.devices()[GPU].len(), node.manager.capacity()[GPU].healthy), (4, 2));
    stub.stop();
    stub.stop();
    node.until(GPU, Some((4, 0))).await;
    assert_eq!(node.allocate(&main_only(1, 0)).await.unwrap().len(), 0);
    node.until(GPU, None).await;
    assert!(matches!(
        node.allocate(&main_only(2, 1)).await,
        Err(AllocationError::Unavailable { .. })
    ));
}

#[tokio::test]
async fn containers_reuse_the_devices_of_init_containers_but_not_of_sidecars() {
    let node = Node::start().await;
    let stub = node.plugin().await;
    let calls = record_calls(&stub);
    let pod = request(
        0,
        &[
            ("i1", ContainerRole::Init, 2),
            ("i2", ContainerRole::Init, 1),
            ("a", ContainerRole::Main, 1),
            ("b", ContainerRole::Main, 2),
        ],
    );
    assert_eq!(node.allocate(&pod).await.unwrap(), ["g0 g1", "g0", "g0", "g1 g2"]);
    assert_eq!(*calls.lock().unwrap(), ["g0 g1", "g0", "g0", "g1 g2"]);
    assert_eq!(node.allocate(&main_only(1, 1)).await.unwrap(), ["g3"]);

    node.manager.release(run(0));
    assert_eq!(
        node.allocate(&request(
            2,
            &[("s", ContainerRole::Sidecar, 1), ("a", ContainerRole::Main, 1)]
        ))
        .await
        .unwrap(),
        ["g0", "g1"]
    );
}

#[tokio::test]
async fn a_repeated_request_calls_no_plugin_and_a_changed_one_is_refused() {
    let node = Node::start().await;
    let stub = node.plugin().await;
    let first = node.allocate(&main_only(0, 2)).await.unwrap();
    let calls = record_calls(&stub);
    assert_eq!(node.allocate(&main_only(0, 2)).await.unwrap(), first);
    assert_eq!(
        node.allocate(&main_only(0, 3)).await,
        Err(AllocationError::Changed { resource: GPU.into(), from: 2, to: 3 })
    );
    assert!(calls.lock().unwrap().is_empty());
}

#[tokio::test]
async fn a_gone_pods_devices_are_freed_only_once_the_live_pods_are_known() {
    let node = Node::start().await;
    let _stub = node.plugin().await;
    node.allocate(&main_only(0, 3)).await.unwrap();
    let unavailable =
        AllocationError::Unavailable { resource: GPU.into(), requested: 2, available: 1 };
    assert_eq!(node.allocate(&main_only(1, 2)).await, Err(unavailable));
    node.manager.retain_pods(&[run(1)].into());
    assert_eq!(node.allocate(&main_only(1, 2)).await.unwrap(), ["g0 g1"]);
}

#[tokio::test]
async fn numa_comes_first_and_then_the_plugins_preference() {
    let node = Node::start().await;
    let asked = Arc::<Mutex<Vec<String>>>::default();
    let stub = node.stub(healthy(4));
    let recorded = asked.clone();
    stub.on_preference(move |request| {
        let available = request.available_device_i_ds.join(" ");
        let needed = request.must_include_device_i_ds.join(" ");
        recorded
            .lock()
            .unwrap()
            .push(format!("{} of [{available}] with [{needed}]", request.allocation_size));
        vec!["g3".into(), "gX".into()]
    });
    node.register(&stub, GPU, (4, 4)).await;
    for (count, hint, expected) in
        [(2, None, "g0 g3"), (2, Some(1), "g2 g3"), (3, Some(1), "g0 g2 g3"), (1, Some(1), "g3")]
    {
        let pod = PodRequest { numa: hint.into_iter().collect(), ..main_only(0, count) };
        assert_eq!(node.allocate(&pod).await.unwrap(), [expected]);
        node.manager.release(run(0));
    }
    assert_eq!(
        *asked.lock().unwrap(),
        ["2 of [g0 g1 g2 g3] with []", "3 of [g0 g1 g2 g3] with [g2 g3]", "1 of [g2 g3] with []"]
    );
}

#[tokio::test]
async fn answers_are_merged_and_a_conflict_fails_the_pod() {
    let node = Node::start().await;
    let first = node.plugin().await;
    let second = node.stub(healthy(4));
    node.register(&second, "acme.io/nic", (4, 4)).await;
    let answer = |stub: &PluginServer, envs: &'static [(&str, &str)]| {
        let control = DeviceSpec {
            container_path: "/dev/ctl".into(),
            host_path: "/dev/ctl".into(),
            permissions: "rw".into(),
        };
        let envs = envs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let answer =
            ContainerAllocateResponse { envs, devices: vec![control], ..Default::default() };
        stub.on_allocate(move |_| Ok(answer.clone()));
    };
    let both = |number| {
        let mut pod = main_only(number, 1);
        pod.containers[0].limits.insert("acme.io/nic".into(), 1);
        pod
    };
    answer(&first, &[("X", "1")]);
    answer(&second, &[("X", "1"), ("Y", "2")]);
    node.allocate(&both(0)).await.unwrap();
    let options = node.manager.run_options(run(0), "main").unwrap().unwrap();
    assert_eq!(options.envs, [("X".into(), "1".into()), ("Y".into(), "2".into())].into());
    assert_eq!(Vec::from_iter(options.devices.keys()), ["/dev/ctl"]);
    assert_eq!(node.manager.run_options(run(0), "unknown"), Ok(None));

    answer(&second, &[("X", "2")]);
    assert!(matches!(node.allocate(&both(1)).await, Err(AllocationError::Conflict { .. })));
    assert!(!node.manager.pods().contains_key(&run(1)));
}

#[tokio::test]
async fn a_failed_allocation_leaves_nothing_even_of_earlier_containers() {
    let node = Node::start().await;
    let stub = node.plugin().await;
    stub.on_allocate(|ids| if ids.len() == 1 { Ok(Default::default()) } else { Err("no".into()) });
    for pod in [
        main_only(0, 4),
        request(0, &[("a", ContainerRole::Main, 1), ("b", ContainerRole::Main, 2)]),
    ] {
        assert!(matches!(node.allocate(&pod).await, Err(AllocationError::Plugin { .. })));
        assert_eq!(node.manager.run_options(run(0), "a"), Ok(None));
    }
    record_calls(&stub);
    assert_eq!(node.allocate(&main_only(1, 4)).await.unwrap(), ["g0 g1 g2 g3"]);
}

#[tokio::test]
async fn an_old_plugins_exit_does_not_undo_the_new_one() {
    let node = Node::start().await;
    let mut old = node.plugin().await;
    let new = node.stub(healthy(2));
    node.register(&new, GPU, (2, 2)).await;
    old.update(healthy(1));
    old.stop();
    // After a round trip through the new plugin, the manager has seen the old plugin's exit.
    new.update(healthy(3));
    node.until(GPU, Some((3, 3))).await;
    new.update(healthy(2));
    node.until(GPU, Some((2, 2))).await;
    assert_eq!(node.allocate(&main_only(0, 2)).await.unwrap(), ["g0 g1"]);
}

#[tokio::test]
async fn starting_removes_only_sockets_and_never_those_of_a_live_manager() {
    let root = TempDir::new().unwrap();
    let manager = Manager::new(Duration::from_secs(30));
    // Longer than a socket's address can be.
    let dirs = SocketDirs::from_plugin_dir(root.path().join("x".repeat(150)));
    let first = Sockets::open(&manager, &dirs).await.unwrap();
    let mut stub = PluginServer::new(healthy(1), dirs.plugins.join("a.sock"));
    stub.start().unwrap();
    stub.register(&dirs.plugins.join(SOCKET), GPU).await.unwrap();
    std::fs::write(dirs.plugins.join("notes"), "").unwrap();
    assert!(
        Sockets::open(&manager, &dirs)
            .await
            .is_err_and(|error| error.to_string().contains("already listens"))
    );
    assert!(stub.has_socket());

    drop(first);
    assert!(manager.devices().is_empty());
    let _second = Sockets::open(&manager, &dirs).await.unwrap();
    assert!(!stub.has_socket() && dirs.plugins.join("notes").exists());
    assert!(
        Sockets::open(&manager, &SocketDirs::from_plugin_dir("relative".into())).await.is_err()
    );
}
