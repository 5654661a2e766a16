//! Resource plugins: executables that keep the books of a resource that Berth knows nothing of.
//!
//! Their books are a copy. Every write to one is preceded by an intent in the ledger, and whatever
//! is in doubt is repaired from the claims before the plugin is asked anything else.

mod desk;
mod placing;
mod process;
mod repair;
mod verbs;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::Context;
use berth_bus::Failure;
use berth_model::names;
use berth_settings::Settings;
pub use desk::Desk;
pub use process::Plugin;
pub use repair::Turn;
pub use verbs::UsageChange;

/// Of Berth's own resources.
const TAKEN_NAMES: [&str; 2] = ["cpumem", "devices"];

#[derive(Default)]
pub struct Plugins(BTreeMap<String, Arc<Plugin>>);

impl Plugins {
    /// Each file in the folder that everyone may run. None is run yet, so none can hold up the start.
    pub fn load(settings: &Settings) -> anyhow::Result<Self> {
        let Some(dir) = &settings.resource_plugin_dir else { return Ok(Self::default()) };
        let paths = std::path::absolute(dir).and_then(|dir| {
            dir.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>()
        });
        let paths =
            paths.with_context(|| format!("resource_plugin_dir: reading {}", dir.display()))?;
        let mut plugins = Self::default();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let file = path.metadata().ok().filter(|file| file.is_file());
            let annotation = format!("{}{name}", names::PLUGIN_PREFIX);
            let problem = match file.map_or(0, |file| file.permissions().mode() & 0o111) {
                0 => continue,
                0o111 if TAKEN_NAMES.contains(&name.as_str()) => {
                    "Berth has a resource of that name"
                }
                0o111 if berth_manifest::check_annotation_key(&annotation).is_err() => {
                    "no annotation could name it"
                }
                0o111 => {
                    tracing::info!("resource plugin {name} is loaded");
                    plugins.0.insert(
                        name.clone(),
                        Arc::new(Plugin::new(name, path, settings.resource_plugin_timeout)),
                    );
                    continue;
                }
                _ => "not everyone may run it (chmod a+x)",
            };
            tracing::warn!("{} is not loaded as a resource plugin: {problem}", path.display());
        }
        Ok(plugins)
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Arc<Plugin>> {
        self.0.values()
    }

    pub fn get(&self, name: &str) -> Result<&Plugin, Failure> {
        self.0.get(name).map(|plugin| &**plugin).ok_or_else(|| {
            let loaded = match Vec::from_iter(self.0.keys().map(String::as_str)).join(", ") {
                names if names.is_empty() => "0 plugins".to_owned(),
                names => names,
            };
            Failure::invalid(format!(
                "resource plugin {name:?} is not loaded; the allocator has {loaded}"
            ))
        })
    }
}
