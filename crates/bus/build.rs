//! Generates the protobuf types. `protox` compiles them, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto");
    let files = [
        "common",
        "allocator",
        "device_registry",
        "gateway",
        "pod_assignment",
        "queue_binding",
        "resources",
    ];
    let descriptors =
        protox::compile(files.map(|file| format!("berth/v1/{file}.proto")), ["../../proto"])?;
    let mut config = prost_build::Config::new();

    // The resource messages are the HTTP API's bodies too, where a token names the actor.
    let resources = descriptors.file.iter().filter(|file| file.name().ends_with("resources.proto"));
    for message in
        resources.flat_map(|file| &file.message_type).filter(|message| message.name() != "Json")
    {
        let path = format!(".berth.v1.{}", message.name());
        config.type_attribute(
            &path,
            "#[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]",
        );
        config.type_attribute(
            &path,
            r#"#[serde(default, rename_all = "camelCase", deny_unknown_fields)]"#,
        );
        if message.field.iter().any(|field| field.name() == "actor") {
            config.field_attribute(format!("{path}.actor"), "#[serde(skip)]");
        }
    }
    Ok(config.btree_map(["."]).compile_fds(descriptors)?)
}
