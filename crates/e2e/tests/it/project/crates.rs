//! Which crates may depend on which, according to the table in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::Value;

use crate::support::run;
use crate::support::tools::project_file;

const GROUPS: [&str; 4] = ["Programs", "Services", "Adapters", "Pure"];
const FORBIDDEN: [(&str, &str); 2] =
    [("berth-ledger", "berth-bus"), ("berth-runtime", "berth-planner")];
const IO_LIBRARIES: [&str; 4] = ["tokio", "sqlx", "async-nats", "kube"];

struct Row {
    package: String,
    group: &'static str,
}

/// From top to bottom.
fn table_of_crates() -> Vec<Row> {
    let doc = std::fs::read_to_string(project_file("docs/architecture.md")).unwrap();
    let section = doc.split_once("\n## Crates\n").unwrap().1.split("\n## ").next().unwrap();
    let mut rows = Vec::new();
    let mut rest = section;
    for group in GROUPS {
        let heading = format!("### {group}\n");
        rest = rest
            .split_once(&heading)
            .unwrap_or_else(|| panic!("{heading:?} is missing or out of order"))
            .1;
        for line in rest.lines().take_while(|line| !line.starts_with('#')) {
            if let Some((name, _)) =
                line.strip_prefix("| `").and_then(|cells| cells.split_once('`'))
            {
                rows.push(Row { package: format!("berth-{name}"), group });
            }
        }
    }
    rows
}

fn metadata(flags: &[&str]) -> Value {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version", "1", "--locked"]).args(flags);
    run(cargo.current_dir(project_file("")), "").json()
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn dependencies_point_down_the_table_of_crates() {
    let table = table_of_crates();
    let workspace = metadata(&["--no-deps"]);
    let members: BTreeSet<&str> =
        items(&workspace["packages"]).map(|package| text(&package["name"])).collect();
    let mut listed = Vec::from_iter(table.iter().map(|row| row.package.as_str()));
    listed.sort_unstable();
    assert_eq!(listed, Vec::from_iter(members.iter().copied()), "each crate must have one row");

    let position = |name: &str| table.iter().position(|row| row.package == name).unwrap();
    let is_service = |name: &str| table[position(name)].group == "Services";
    for package in items(&workspace["packages"]) {
        let from = text(&package["name"]);
        let dependencies =
            items(&package["dependencies"]).map(|dependency| text(&dependency["name"]));
        for to in dependencies.filter(|name| members.contains(name)) {
            assert!(position(from) < position(to), "{from} depends on {to}, which is above it");
            assert!(
                !(is_service(from) && is_service(to)),
                "the service {from} depends on the service {to}"
            );
            assert!(!FORBIDDEN.contains(&(from, to)), "{from} must not depend on {to}");
        }
    }
}

#[test]
fn no_pure_crate_depends_on_an_io_library_even_indirectly() {
    // Without the filter, cargo would download the packages of every other platform.
    let version = run(Command::new(env!("CARGO")).arg("-vV"), "").ok().stdout;
    let host = version.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
    let workspace = metadata(&["--filter-platform", host]);
    let names: BTreeMap<&str, &str> = items(&workspace["packages"])
        .map(|package| (text(&package["id"]), text(&package["name"])))
        .collect();
    let mut dependencies: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in items(&workspace["resolve"]["nodes"]) {
        let built = items(&node["deps"])
            .filter(|edge| items(&edge["dep_kinds"]).any(|kind| kind["kind"] != "dev"));
        dependencies.insert(text(&node["id"]), built.map(|edge| text(&edge["pkg"])).collect());
    }

    for row in table_of_crates().iter().filter(|row| row.group == "Pure") {
        let (&start, _) = names.iter().find(|(_, name)| **name == row.package).unwrap();
        let mut seen = BTreeSet::new();
        let mut pending = vec![(start, row.package.clone())];
        while let Some((id, chain)) = pending.pop() {
            assert!(!IO_LIBRARIES.contains(&names[id]), "a pure crate does I/O: {chain}");
            for &next in &dependencies[id] {
                if seen.insert(next) {
                    pending.push((next, format!("{chain} -> {}", names[next])));
                }
            }
        }
    }
}
