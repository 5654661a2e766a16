//! Finds circles of dependencies between sibling modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::source::{is_word, rust_files, tokens};
use crate::support::tools::project_file;

/// The segments of a path. A module's path starts below `crate`.
type Segments = Vec<String>;
/// The paths that each module's source mentions.
type Modules = BTreeMap<Segments, Vec<Segments>>;

/// Reads the path or `use` tree at the start of `tokens` into `paths`. Returns the tokens after it.
fn read_tree<'t>(
    mut tokens: &'t [&'t str],
    mut prefix: Segments,
    paths: &mut Vec<Segments>,
) -> &'t [&'t str] {
    loop {
        match tokens {
            [segment, "::", rest @ ..] => {
                prefix.push((*segment).to_owned());
                tokens = rest;
            }
            ["{", ..] => {
                while let ["{" | "," | "as", rest @ ..] = tokens {
                    tokens = if rest.starts_with(&["}"]) {
                        rest
                    } else {
                        read_tree(rest, prefix.clone(), paths)
                    };
                }
                return &tokens[1..];
            }
            [last, rest @ ..] => {
                prefix.push((*last).to_owned());
                paths.push(prefix);
                return rest;
            }
            [] => return tokens,
        }
    }
}

fn paths_in(source: &str) -> Vec<Segments> {
    let tokens = tokens(source);
    let mut rest = &tokens[..];
    let mut paths = Vec::new();
    while let [first, after @ ..] = rest {
        let starts_path = first.starts_with(is_word) && after.starts_with(&["::"]);
        rest = if starts_path { read_tree(rest, Vec::new(), &mut paths) } else { after };
    }
    paths
}

/// Unit tests are left out, since they may use any module.
fn read_modules(src: &Path) -> Modules {
    let mut modules = Modules::new();
    for file in rust_files(src) {
        let relative = file.strip_prefix(src).unwrap().with_extension("");
        let segments = relative.iter().map(|segment| segment.to_str().unwrap().to_owned());
        let module: Segments =
            segments.filter(|name| !["lib", "main", "mod"].contains(&name.as_str())).collect();
        if !module.iter().any(|name| name == "tests") {
            let source = std::fs::read_to_string(&file).unwrap();
            let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            modules.entry(module).or_default().extend(paths_in(product));
        }
    }
    modules
}

/// The module that `path` leads to from `module`. A path into another crate leads to `module`.
fn resolve(modules: &Modules, module: &Segments, path: &[String]) -> Segments {
    let child = |parent: &Segments, name: &String| {
        Some([&parent[..], std::slice::from_ref(name)].concat())
            .filter(|child| modules.contains_key(child))
    };
    let mut current = module.clone();
    for segment in path {
        current = match segment.as_str() {
            "crate" => Vec::new(),
            "super" => current[..current.len().saturating_sub(1)].to_vec(),
            "self" => current,
            _ => match child(&current, segment) {
                Some(child) => child,
                None => {
                    // The item belongs to `current`, unless `current` imports it from a child.
                    let imported =
                        modules.get(&current).into_iter().flatten().find_map(
                            |import| match &import[..] {
                                [.., from, item] if item == segment => child(&current, from),
                                _ => None,
                            },
                        );
                    return imported.unwrap_or(current);
                }
            },
        };
    }
    current
}

/// Each dependency between siblings that is part of a circle, as `a -> b`.
fn circular_dependencies(modules: &Modules) -> Vec<String> {
    let mut edges = BTreeSet::new();
    for (module, paths) in modules {
        for path in paths {
            let target = resolve(modules, module, path);
            let shared = module.iter().zip(&target).take_while(|(a, b)| a == b).count();
            if shared < module.len() && shared < target.len() {
                edges.insert((module[..=shared].join("::"), target[..=shared].join("::")));
            }
        }
    }
    let reaches = |start: &String, goal: &String| {
        let mut seen = BTreeSet::new();
        let mut pending = vec![start];
        while let Some(current) = pending.pop() {
            if seen.insert(current) {
                pending.extend(edges.iter().filter(|(from, _)| from == current).map(|(_, to)| to));
            }
        }
        seen.contains(goal)
    };
    edges
        .iter()
        .filter(|(from, to)| reaches(to, from))
        .map(|(from, to)| format!("{from} -> {to}"))
        .collect()
}

#[test]
fn no_crate_has_a_circle_between_sibling_modules() {
    let mut found = Vec::new();
    for folder in project_file("crates").read_dir().unwrap() {
        let folder = folder.unwrap();
        let src = folder.path().join("src");
        if src.is_dir() {
            for edge in circular_dependencies(&read_modules(&src)) {
                found.push(format!("{}: {edge}", folder.file_name().display()));
            }
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_submodule_and_a_reexport() {
    let sources = [
        ("", "pub use self::a::A;"),
        ("a", ""),
        ("a inner", "use super::super::{b::{B as Renamed, C}, c,};"),
        ("b", "fn make() -> crate::A { todo!() }"),
        ("c", "// use crate::a;"),
    ];
    let module = |(name, source): (&str, &str)| {
        (name.split_whitespace().map(str::to_owned).collect(), paths_in(source))
    };
    assert_eq!(circular_dependencies(&sources.map(module).into()), ["a -> b", "b -> a"]);
}
