//! `cargo xtask lint`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::{Run, cargo};
use crate::{cluster, conda, paths, progress, prometheus};

const LINTERS: &[&str] = &["shellcheck=0.11", "ruff=0.16", "mypy=2.3", "actionlint=1.7"];
pub const CI_CLIPPY: &str = ".ci/clippy";

pub fn run() -> Result<()> {
    check_format()?;
    progress::step("Checking scripts, alerts and the chart", || {
        other_linters()?.iter_mut().try_for_each(Run::run)
    })?;
    progress::step("Checking with clippy", || clippy().run())
}

pub fn check_format() -> Result<()> {
    progress::step("Checking with rustfmt", || {
        cargo().args(["fmt", "--all", "--check"]).run()
    })
}

pub fn clippy() -> Command {
    let mut clippy = cargo();
    clippy.args(["clippy", "--workspace", "--all-targets"]);
    clippy.args(["--", "-D", "warnings"]);
    clippy
}

/// Fetches the linters for everything but Rust, and returns their commands.
pub fn other_linters() -> Result<Vec<Command>> {
    let linters = conda::environment("lint", LINTERS)?.join("bin");
    let [shellcheck, ruff, mypy, actionlint] =
        ["shellcheck", "ruff", "mypy", "actionlint"].map(|name| linters.join(name));
    let (helm, promtool) = (cluster::tools()?.join("helm"), prometheus::fetch()?);
    let mut scripts = sources(paths::root(), "sh")?;
    scripts.extend([".ci/run", CI_CLIPPY].map(PathBuf::from));
    let python = sources(paths::root(), "py")?;
    let workflows = sources(&paths::root().join(".github"), "yaml")?;

    let command = |program: &Path, options: &[&str], paths: &[&[PathBuf]]| {
        let mut command = Command::new(program);
        command.args(options).args(paths.concat());
        command.current_dir(paths::root());
        command
    };
    let alerts = ["check", "rules", "charts/warmset/files/alerts.yaml"];
    let alert_tests = paths::asset("alert-tests.yaml");
    Ok(vec![
        command(&shellcheck, &[], &[&scripts]),
        command(&ruff, &["format", "--no-cache", "--diff"], &[&python]),
        command(&ruff, &["check", "--no-cache"], &[&python]),
        command(&mypy, &["--cache-dir"], &[&[paths::work("mypy")], &python]),
        // Given no files, it would ask git for them.
        command(&actionlint, &["-shellcheck"], &[&[shellcheck], &workflows]),
        command(&promtool, &alerts, &[]),
        command(&promtool, &["test", "rules"], &[&[alert_tests]]),
        command(&helm, &["lint", "--strict", "charts/warmset"], &[]),
    ])
}

/// The project's files with an extension. It needs no git, so that it works in an unpacked archive.
fn sources(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if is_hidden || entry.file_name() == "target" || path == paths::target() {
            continue;
        }
        if entry.file_type()?.is_dir() {
            found.extend(sources(&path, extension)?);
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    Ok(found)
}
