//! Generates the protobuf types. `protox` compiles them, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto");
    let files = ["common", "allocator", "device_registry", "pod_assignment", "queue_binding"];
    let descriptors =
        protox::compile(files.map(|file| format!("berth/v1/{file}.proto")), ["../../proto"])?;
    Ok(prost_build::Config::new().btree_map(["."]).compile_fds(descriptors)?)
}
