//! Specs of the Container Device Interface, by which a runtime looks up what a device needs.

use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_manifest::{items, text};
use serde_json::{Value, json};

use crate::gpus::{GpuSample, files};

/// What `nvidia-ctk cdi generate` writes.
pub const NVIDIA_KIND: &str = "nvidia.com/gpu";
/// What the GPU Operator writes for its own pods. Its one device is all the cards together.
const MANAGEMENT_KIND: &str = "management.nvidia.com/gpu";
pub const BERTH_KIND: &str = "berth.dev/gpu";
const BERTH_FILE: &str = "berth.dev-gpu.json";
/// The folders that runtimes read, below the machine's root.
const STATIC_DIR: &str = "etc/cdi";
const GENERATED_DIR: &str = "run/cdi";

pub fn device_names<'a>(kind: &'a str, ids: &'a [String]) -> impl Iterator<Item = String> + 'a {
    ids.iter().map(move |id| format!("{kind}={id}"))
}

#[derive(Default)]
pub struct Specs(Vec<Value>);

impl Specs {
    /// As a runtime does, passes over the files that are not specs.
    pub fn read(dirs: impl Iterator<Item = PathBuf>) -> Self {
        let paths = dirs
            .flat_map(|dir| dir.read_dir().into_iter().flatten().flatten())
            .map(|entry| entry.path());
        let is_spec =
            |path: &PathBuf| path.extension().is_some_and(|end| end == "json" || end == "yaml");
        let parse = |path| serde_saphyr::from_str(&std::fs::read_to_string(path).ok()?).ok();
        Self(paths.filter(is_spec).filter_map(parse).collect())
    }

    pub fn of_machine(host_root: &Path) -> Self {
        Self::read([STATIC_DIR, GENERATED_DIR].into_iter().map(|dir| host_root.join(dir)))
    }

    /// A spec that was written for an earlier driver names libraries that are gone, and does not count.
    pub fn has_nvidia_devices(&self, host_root: &Path, ids: &[String]) -> bool {
        let is_current = |spec: &&Value| {
            let mut mounts = items(&spec["containerEdits"]["mounts"]).iter();
            mounts.all(|mount| {
                host_root
                    .join(text(&mount["hostPath"]).trim_start_matches('/'))
                    .symlink_metadata()
                    .is_ok()
            })
        };
        let specs = self.0.iter().filter(|spec| spec["kind"] == NVIDIA_KIND).filter(is_current);
        let devices = specs.flat_map(|spec| items(&spec["devices"]));
        ids.iter().all(|id| devices.clone().any(|device| device["name"] == id.as_str()))
    }

    /// A spec with a device for each card, made from the GPU Operator's. Under the Operator, such a
    /// spec otherwise comes only from the device plugin that the agent replaces.
    pub fn split_by_card(&self, gpus: &GpuSample) -> Option<Value> {
        let management = self.0.iter().find(|spec| spec["kind"] == MANAGEMENT_KIND)?;
        let all = items(&management["devices"]).iter().find(|device| device["name"] == "all")?;
        let mut common = management["containerEdits"].as_object()?.clone();
        let nodes =
            [management, all].map(|part| items(&part["containerEdits"]["deviceNodes"])).concat();
        let nodes_at = |paths: &[String]| -> Vec<&Value> {
            paths
                .iter()
                .filter_map(|path| nodes.iter().find(|node| text(&node["path"]) == path))
                .collect()
        };

        let common_paths = files::COMMON_TO_NVIDIA.map(|name| format!("/dev/{name}"));
        common.insert("deviceNodes".into(), json!(nodes_at(&common_paths)));
        // NVIDIA's runtime would otherwise look the cards up a second time, in the Operator's spec.
        let mut env = common.get("env").map_or(Vec::new(), |env| items(env).to_vec());
        env.retain(|variable| !text(variable).starts_with("NVIDIA_VISIBLE_DEVICES="));
        env.push("NVIDIA_VISIBLE_DEVICES=void".into());
        common.insert("env".into(), env.into());

        let devices = gpus.cards().iter().filter_map(|card| {
            let paths: Vec<String> = gpus
                .files
                .get(&card.id)?
                .iter()
                .map(|file| files::path_in_container(&file.path))
                .collect();
            let nodes = Some(nodes_at(&paths)).filter(|nodes| !nodes.is_empty())?;
            Some(json!({"name": card.id, "containerEdits": {"deviceNodes": nodes}}))
        });
        let devices = Some(Vec::from_iter(devices)).filter(|devices| !devices.is_empty())?;
        Some(json!({
            "cdiVersion": management["cdiVersion"],
            "kind": BERTH_KIND,
            "devices": devices,
            "containerEdits": common,
        }))
    }

    /// Writes a spec of [`Self::split_by_card`], unless it is there already.
    pub fn write(&self, host_root: &Path, spec: &Value) -> anyhow::Result<()> {
        if self.0.contains(spec) {
            return Ok(());
        }
        let path = host_root.join(GENERATED_DIR).join(BERTH_FILE);
        berth_runtime::files::replace(&path, spec.to_string().as_bytes(), false)
            .with_context(|| format!("writing {}", path.display()))
    }
}
