//! AMD's cards, on a made-up sysfs.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::node::containers::{IMAGE, has_image};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::gpus::{make_device, put};
use crate::support::{assert_mentions, eventually, tools};

const RENDER_GROUP: u32 = 4321;

/// A processor and three cards, the last of which has no unique id. Returns the agent's flag.
fn make_machine(shared: &SharedDir) -> String {
    let host = shared.path("host");
    let nodes = host.join("sys/class/kfd/kfd/topology/nodes");
    put(&nodes.join("0/properties"), "cpu_cores_count 64\ndrm_render_minor 0\n");
    // No machine has cards with such high minors.
    let mut files = vec![("dev/kfd".to_owned(), (122, 0))];
    for (node, minor, unique_id) in [(1, 900, 0xa1_u64), (2, 901, u64::MAX), (3, 902, 0)] {
        put(
            &nodes.join(format!("{node}/properties")),
            &format!("drm_render_minor {minor}\nunique_id {unique_id}\n"),
        );
        put(
            &nodes.join(format!("{node}/mem_banks/0/properties")),
            "heap_type 1\nsize_in_bytes 206141652992\n",
        );
        let device = host.join(format!("sys/class/drm/renderD{minor}/device"));
        let primary = format!("drm/card{}/dev", minor - 100);
        for (name, text) in [
            ("product_name", "AMD Instinct MI300X\n"),
            ("gpu_busy_percent", "37\n"),
            ("mem_info_vram_used", "1073741824\n"),
            ("numa_node", "-1\n"),
            (&primary, ""),
        ] {
            put(&device.join(name), text);
        }
        files.push((format!("dev/dri/renderD{minor}"), (226, minor)));
        files.push((format!("dev/dri/card{}", minor - 100), (226, minor - 100)));
    }
    for (name, number) in files {
        let path = host.join(name);
        make_device(&path, number);
        std::os::unix::fs::chown(&path, None, Some(RENDER_GROUP)).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o660)).unwrap();
    }
    format!("--host-root {}", host.display())
}

/// Prints the files below `dev` that may be opened, and ROCm's variables.
fn show(dev: &str) -> String {
    format!(
        "cd {dev}; for file in kfd dri/*; do cat $file 2>&1 | grep -q 'No such device' && printf '%s ' $file; done
         echo \"<$ROCR_VISIBLE_DEVICES> ${{HIP_VISIBLE_DEVICES-unset}} ${{CUDA_VISIBLE_DEVICES-unset}}\""
    )
}

#[test]
fn amds_cards_are_found_fenced_and_named_to_processes_and_containers() {
    if !(has_image() && tools::is_root("make device files")) {
        return;
    }
    let shared = SharedDir::new();
    let cluster = Cluster::start();
    let _agent = Agent::joined(
        &cluster,
        "n1",
        &format!("{} --container-network none", make_machine(&shared)),
    );
    cluster.until_offered("n1", "amd.com/gpu", (3, 3));
    let devices = cluster.get("devices");
    let described = devices
        .iter()
        .map(|device| json!(["id", "model", "memoryMiB"].map(|field| &device["spec"][field])));
    let expected = ["GPU-00000000000000a1", "GPU-ffffffffffffffff", "renderD902"]
        .map(|id| json!([id, "AMD Instinct MI300X", 196_592]));
    assert_eq!(Vec::from_iter(described), expected);
    let top = eventually("the cards are measured", || {
        Some(cluster.run("top devices").ok().stdout).filter(|top| top.contains('%'))
    });
    assert_mentions(&top, &["37%", "1024/196592Mi"]);

    let one = "--resource amd.com/gpu=1 --env HIP_VISIBLE_DEVICES=5";
    let as_process = |flags: &str| {
        cluster.run_script(flags, &show(&shared.path("host/dev").display().to_string())).ok().stdout
    };
    let in_container = |flags: &str| {
        cluster.run_script(&format!("--image {IMAGE} {flags}"), &show("/dev")).ok().stdout
    };
    let first = "kfd dri/card800 dri/renderD900 <GPU-00000000000000a1> 0 unset\n";
    assert_eq!([as_process(one), in_container(one)], [first, first]);
    assert_eq!([as_process(""), in_container("")], ["<> unset \n"; 2]);

    cluster.run_script("--detach --name others --resource amd.com/gpu=2", "sleep 600").ok();
    eventually("the other cards are taken", || {
        (cluster.pods().devices("others").len() == 2).then_some(())
    });
    let last = "kfd dri/card802 dri/renderD902 <0> 0 unset\n";
    assert_eq!([as_process(one), in_container(one)], [last, last]);
}
