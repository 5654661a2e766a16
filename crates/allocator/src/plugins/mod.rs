//! Resource plugins: executables that account for a resource that Berth knows nothing of.
//!
//! A plugin's records are a copy. Every write to a plugin is preceded by an intent in the ledger, and
//! a record that may be wrong is repaired from the allocations before the plugin is asked anything else.

mod lease;
mod process;
mod sync;
mod verbs;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::Context;
use berth_bus::Failure;
use berth_model::names;
use berth_settings::AllocatorSettings;

pub use self::lease::LeaseGuard;
pub use self::process::Plugin;
pub use self::verbs::UsageChange;

/// The names of Berth's built-in resources, which no plugin may take.
const BUILT_IN_NAMES: [&str; 2] = ["cpumem", "devices"];

#[derive(Default)]
pub struct Plugins(BTreeMap<String, Arc<Plugin>>);

impl Plugins {
    /// Loads each file in the folder that everyone may run. No plugin is run yet, so none can delay
    /// the start.
    pub fn load(settings: &AllocatorSettings) -> anyhow::Result<Self> {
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
                0o111 if BUILT_IN_NAMES.contains(&name.as_str()) => {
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
