//! Generates the kubelet's gRPC types. `protox` compiles them, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto/kubelet");
    let files = ["device_plugin.proto", "plugin_registration.proto", "pod_resources.proto"];
    let descriptors = protox::compile(files, ["../../proto/kubelet"])?;
    Ok(tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .compile_fds(descriptors)?)
}
