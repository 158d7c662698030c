//! The built `kubectl-warmset`, as a user runs it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// What it printed, run in a folder that holds `trace.csv`.
fn simulate(folder: &TempDir, arguments: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_kubectl-warmset"))
        .current_dir(folder)
        .arg("simulate")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

fn with_trace(rows: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(
        folder.path().join("trace.csv"),
        format!("arrival_s,model,run_s\n{rows}"),
    )
    .unwrap();
    folder
}

#[test]
fn one_policy_gives_one_json_object() {
    let arguments =
        "--trace trace.csv --gpus 1 --models-per-gpu 1 --load-seconds 10 --policy Fastest --json";
    let printed = simulate(&with_trace("0,a,5\n100,a,5\n"), arguments).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap(),
        json!({
            "policy": "Fastest",
            "jobs": 2,
            "meanWaitSeconds": 5.0,
            "p99WaitSeconds": 10.0,
            "meanTotalSeconds": 10.0,
            "coldShare": 0.5,
            "loadsAhead": 0,
        })
    );
}

#[test]
fn a_seed_fixes_the_table_of_every_policy_on_a_mixed_fleet() {
    let table = |seed: u8| {
        let arguments = "--jobs 200 --gpus 1xH100:2.5:80,3xL4:1:24 --expression gpu.freeBytes";
        simulate(&with_trace(""), &format!("{arguments} --seed {seed}")).unwrap()
    };
    let first = table(1);
    assert_eq!(first.lines().filter(|line| line.contains('%')).count(), 9);
    assert_eq!(first, table(1));
    assert_ne!(first, table(2));
}

#[test]
fn names_stay_text_in_the_svg_and_on_the_terminal() {
    let folder = with_trace("0,<script>&\x1b[2J,500\n");
    simulate(&folder, "--trace trace.csv --gpus 1x<b> --svg out.svg").unwrap();
    let svg = fs::read_to_string(folder.path().join("out.svg")).unwrap();
    assert!(svg.contains("&lt;script&gt;&amp; [2J") && svg.contains("&lt;b&gt;"));
    assert!(!svg.contains("<script") && !svg.contains('\x1b'));

    let error = simulate(&with_trace("0,a,\x1b[2J\n"), "--trace trace.csv").unwrap_err();
    assert!(error.contains("line 2: run_s") && !error.contains('\x1b'));
}

#[test]
fn a_bad_argument_is_refused_with_the_fix() {
    let folder = with_trace("0,a,5\n");
    for (arguments, fix) in [
        ("--gpus 0", "a count from 1"),
        ("--gpus 2xL4:fast", "the speed: give a number"),
        ("--gpus 2xL4:1:4", "no GPU has the memory"),
        ("--load-seconds NaN", "give a number from 0"),
        ("--policy Quickest", "the policies are Fastest, Residency"),
        ("--policy Custom", "needs --expression"),
        ("--policy Custom --expression gpu.name", "not a number"),
        ("--trace missing.csv", "cannot read the trace missing.csv"),
        ("--trace trace.csv --jobs 5", "cannot be used with"),
        ("--trace trace.csv --svg ./trace.csv", "would overwrite it"),
    ] {
        let error = simulate(&folder, arguments).unwrap_err();
        assert!(error.contains(fix), "{arguments}: {error}");
    }
}
