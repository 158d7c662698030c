//! `cargo xtask lint` and `cargo xtask test`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{io, panic, thread};

use anyhow::Result;

use crate::cluster::{self, Claim};
use crate::process::{Run, cargo, cmd};
use crate::{conda, kernels, paths, progress};

const LINTERS: [&str; 3] = ["shellcheck=0.11", "ruff=0.16", "mypy=2.3"];
/// Later releases of the S3 server take no write for 15 s after each start.
const TEST_TOOLS: [&str; 3] = ["seaweedfs=4.09", "openai=2.29", "python=3.13"];

pub fn test(filter: Option<&str>) -> Result<()> {
    let mut claim = Claim::take()?;
    if filter.is_none() {
        lint()?;
    }
    // One build for the images and the tests. Any narrower one would choose other features.
    cluster::build_workspace(&["--all-targets"])?;
    if filter.is_none() {
        kernels::check()?;
    }
    conda::environment("test", &TEST_TOOLS)?;
    let cluster = claim.start()?;
    cluster.deploy()?;
    // The suite mostly waits, so the other tests run beside it, and speak when it has finished.
    let log = paths::work("tests.log");
    let (suite, others) = thread::scope(|scope| {
        let others = scope.spawn(|| test_without_cluster(filter, &log));
        let suite = progress::step("Testing on the cluster", || {
            (cluster.command(cargo().get_program()))
                .args(["test", "--workspace", "--test=cluster", "--"])
                .args(filter)
                .current_dir(paths::root())
                .run()
        });
        (suite, others.join())
    });
    let others = progress::step("Testing the rest", || {
        io::copy(&mut File::open(log)?, &mut io::stdout())?;
        others.unwrap_or_else(|panic| panic::resume_unwind(panic))
    });
    suite.and(others)
}

fn test_without_cluster(filter: Option<&str>, log: &Path) -> Result<()> {
    let log = File::create(log)?;
    // The examples in the docs go first, so that the run closes on the tests proper.
    ["--doc", "--tests"].into_iter().try_for_each(|targets| {
        cargo()
            .args(["test", "--workspace", "--exclude=warmset-e2e", targets])
            .args(["--no-fail-fast", "--"])
            .args(filter)
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .run()
    })
}

pub fn lint() -> Result<()> {
    let linters = conda::environment("lint", &LINTERS)?.join("bin");
    let helm = cluster::tools()?.join("helm");
    let mut scripts = sources(paths::root(), "sh")?;
    scripts.push(paths::root().join(".ci/run"));
    let python = sources(paths::root(), "py")?;
    let ruff = linters.join("ruff");

    check("rustfmt", cargo().args(["fmt", "--all", "--check"]))?;
    check("shellcheck", cmd!(linters.join("shellcheck")).args(scripts))?;
    check(
        "ruff format",
        cmd!(ruff, "format", "--no-cache", "--diff").args(&python),
    )?;
    check(
        "ruff check",
        cmd!(ruff, "check", "--no-cache").args(&python),
    )?;
    check(
        "mypy",
        cmd!(linters.join("mypy"), "--cache-dir", paths::work("mypy")).args(&python),
    )?;
    check(
        "helm lint",
        cmd!(helm, "lint", "--strict", "charts/warmset"),
    )?;
    check(
        "clippy",
        cargo().args([
            "clippy",
            "--workspace",
            "--all-targets",
            "--",
            "-D",
            "warnings",
        ]),
    )
}

fn check(name: &str, linter: &mut Command) -> Result<()> {
    progress::step(&format!("Checking with {name}"), || {
        linter.current_dir(paths::root()).run()
    })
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
