//! `warmset-worker batch`, stopped and run again.

use std::fs;
use std::io::Write;

use warmset_test_models::SeededLlama;

use crate::scene::{Batch, Scene, TINY, chunks_in, file_names};
use crate::tasks::{assert_keeps, assert_whole, padded_requests};

const REQUESTS: usize = 8;

/// Pipes `input` to the command, which may write no file past the limit. Returns whether it succeeds.
fn pipe(command: Batch, input: &str, limit_bytes: Option<u64>) -> bool {
    let mut process = command.flag("--input", "/dev/stdin").spawn_with_pipe();
    process.limit_file_size(limit_bytes);
    let mut pipe = process.0.stdin.take().unwrap();
    pipe.write_all(input.as_bytes()).unwrap();
    drop(pipe);
    process.exit_status().success()
}

/// Leaves the chunks of an input whose output had no room, and returns both.
fn stopped_short(scene: &Scene) -> (String, Vec<Vec<u8>>) {
    // An output line is longer than its request, and a chunk ends at 2 MiB.
    let input = padded_requests(REQUESTS, 400_000);
    assert!(!pipe(scene.batch(TINY), &input, Some(input.len() as u64)));
    assert!(!scene.path("work/out.jsonl").exists());
    (input, chunks_in(&scene.path("work")))
}

#[test]
fn a_run_that_fails_is_resumed_and_repeats_no_committed_line() {
    let scene = Scene::new();
    let (input, chunks) = stopped_short(&scene);
    assert!(pipe(scene.batch(TINY), &input, None));
    let output = fs::read(scene.path("work/out.jsonl")).unwrap();
    assert_whole(&output, REQUESTS);
    assert_keeps(&output, &chunks);
    assert_eq!(file_names(&scene.path("work")), ["in.jsonl", "out.jsonl"]);
}

#[test]
fn another_input_model_or_context_takes_no_old_answer() {
    for change in ["input", "model", "context"] {
        let scene = Scene::new();
        let (mut input, chunks) = stopped_short(&scene);
        let mut command = scene.batch(TINY);
        match change {
            "input" => input = input.replace("Once", "ONCE"),
            "model" => drop(scene.publish("tiny", &SeededLlama::tiny().seed(9))),
            _ => command = command.flag("--context-length", "256"),
        }
        assert!(pipe(command, &input, None));
        let output = fs::read_to_string(scene.path("work/out.jsonl")).unwrap();
        assert_whole(output.as_bytes(), REQUESTS);
        let old_line = str::from_utf8(&chunks[0]).unwrap().lines().nth(1).unwrap();
        assert!(!output.contains(old_line));
        assert_eq!(file_names(&scene.path("work")), ["in.jsonl", "out.jsonl"]);
    }
}
