//! A folder of resource plugins: copies of the example, which can be made to misbehave.

use serde_json::{Value, json};

use super::agent::Shared;
use super::cluster::Cluster;
use super::{eventually, tools};

pub struct Plugins(Shared);

impl Plugins {
    /// Each has a pool of `seats`.
    pub fn new(names: &[&str], seats: u32) -> Self {
        let (dir, program) =
            (Shared::new(), tools::project_file("crates/e2e/tests/data/fickle-plugin"));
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

    /// A hook is `before-any`, `before-VERB` or `after-VERB`, and holds a shell script.
    pub fn write(&self, plugin: &str, file: &str, text: &str) {
        self.0.write(&format!("{plugin}.d/{file}"), text);
    }

    pub fn read(&self, plugin: &str, file: &str) -> String {
        self.0.read(&format!("{plugin}.d/{file}"))
    }

    /// It says that to a verb, whatever its books hold.
    pub fn answer(&self, plugin: &str, verb: &str, answer: &Value) {
        self.write(plugin, &format!("before-{verb}"), &format!("echo '{answer}'; exit"));
    }

    /// What it has been sent with a verb.
    pub fn requests(&self, plugin: &str, verb: &str) -> Vec<Value> {
        let calls = self.read(plugin, "calls");
        let requests = calls.lines().filter_map(|line| line.strip_prefix(verb)?.strip_prefix(' '));
        requests.filter_map(|request| serde_json::from_str(request).ok()).collect()
    }

    pub fn books(&self, plugin: &str) -> Value {
        serde_json::from_str(&self.read(plugin, "licence-seats.books")).unwrap_or(json!({}))
    }

    /// Until it has just these nodes, with so many seats in use.
    #[track_caller]
    pub fn until_used(&self, plugin: &str, nodes: Value) {
        eventually(&format!("{plugin} has {nodes} in use"), || {
            let books = self.books(plugin);
            let used = books
                .as_object()?
                .iter()
                .map(|(node, own)| (node.clone(), own["usage"]["seats"].clone()));
            (Value::from_iter(used) == nodes).then_some(())
        });
    }
}
