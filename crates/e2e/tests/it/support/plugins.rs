//! A folder of resource plugins: copies of the example, which can be made to misbehave.

use serde_json::{Value, json};

use super::agent::SharedDir;
use super::cluster::Cluster;
use super::{eventually, tools};

pub struct Plugins(SharedDir);

impl Plugins {
    /// Each plugin has a pool of `seats`.
    pub fn new(names: &[&str], seats: u32) -> Self {
        let dir = SharedDir::new();
        let program = tools::project_file("crates/e2e/tests/data/fickle-plugin");
        for name in names {
            std::os::unix::fs::symlink(&program, dir.path(name)).unwrap();
            std::fs::create_dir(dir.path(&format!("{name}.d"))).unwrap();
            let config = json!({"seats": seats, "server": "27000@licences.example.com"});
            dir.write(&format!("{name}.d/licence-seats.json"), &config.to_string());
        }
        Self(dir)
    }

    pub fn dir(&self) -> String {
        self.0.path("").into_os_string().into_string().unwrap()
    }

    pub fn cluster(&self, allocators: u32, settings: &[(&str, &str)]) -> Cluster {
        Cluster::start_with(
            allocators,
            &[&[("BERTH_RESOURCE_PLUGIN_DIR", &*self.dir())], settings].concat(),
        )
    }

    /// A hook is `before-any`, `before-VERB` or `after-VERB`, and contains a shell script.
    pub fn write(&self, plugin: &str, file: &str, text: &str) {
        self.0.write(&format!("{plugin}.d/{file}"), text);
    }

    pub fn read(&self, plugin: &str, file: &str) -> String {
        self.0.read(&format!("{plugin}.d/{file}"))
    }

    /// Makes the plugin give `answer` to `verb`, whatever its state.
    pub fn answer(&self, plugin: &str, verb: &str, answer: &Value) {
        self.write(plugin, &format!("before-{verb}"), &format!("echo '{answer}'; exit"));
    }

    /// The requests that the plugin has received for `verb`.
    pub fn requests(&self, plugin: &str, verb: &str) -> Vec<Value> {
        let calls = self.read(plugin, "calls");
        let requests = calls.lines().filter_map(|line| line.strip_prefix(verb)?.strip_prefix(' '));
        requests.filter_map(|request| serde_json::from_str(request).ok()).collect()
    }

    pub fn stored_state(&self, plugin: &str) -> Value {
        serde_json::from_str(&self.read(plugin, "licence-seats.books")).unwrap_or(json!({}))
    }

    /// Waits until the plugin's state has exactly `nodes`, a map from names to seats in use.
    #[track_caller]
    pub fn until_used(&self, plugin: &str, nodes: Value) {
        eventually(&format!("{plugin} has {nodes} in use"), || {
            let state = self.stored_state(plugin);
            let used = state
                .as_object()?
                .iter()
                .map(|(node, entry)| (node.clone(), entry["usage"]["seats"].clone()));
            (Value::from_iter(used) == nodes).then_some(())
        });
    }
}
