//! Other programs use the worker's libraries without the engine, which is slow to build.

use std::collections::{BTreeSet, HashMap};

const ENGINE: [&str; 3] = ["warmset-cuda", "warmset-engine", "warmset-grammar"];

/// Every package of this workspace that `root` needs, at any depth. The lock file lists those of its tests too.
fn dependencies(root: &'static str) -> BTreeSet<&'static str> {
    let packages = include_str!("../../../Cargo.lock")
        .split("[[package]]\n")
        .skip(1);
    let direct: HashMap<_, _> = packages
        .map(|package| {
            let (_, list) = package.split_once("dependencies = [").unwrap_or_default();
            (package.split('"').nth(1).unwrap(), list)
        })
        .collect();
    let (mut found, mut unvisited) = (BTreeSet::new(), vec![root]);
    while let Some(package) = unvisited.pop() {
        let quoted = direct[package].split('"').skip(1).step_by(2);
        let ours = quoted.filter(|name| name.starts_with("warmset-"));
        unvisited.extend(ours.filter(|name| found.insert(*name)));
    }
    found
}

#[test]
fn the_libraries_do_not_depend_on_the_engine() {
    let engine = BTreeSet::from(ENGINE);
    assert!(dependencies("warmset-worker").is_superset(&engine));
    for library in [
        "warmset-batch",
        "warmset-hub",
        "warmset-openai",
        "warmset-storage",
    ] {
        let found = &dependencies(library) & &engine;
        assert!(found.is_empty(), "{library} depends on {found:?}");
    }
}

#[test]
fn an_edit_of_the_api_types_does_not_rebuild_the_engine() {
    assert!(!dependencies("warmset-engine").contains("warmset-core"));
}
