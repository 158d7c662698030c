//! The disk cache.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::json;
use warmset_test_hub::Fault;
use warmset_test_models::{Family, SeededLlama};

use crate::sandbox::{Batch, Sandbox, TINY, cut_in_half, eventually, file_names};

fn cached(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.path("cache/v1/test/tiny").join(name)
}

#[test]
fn a_cached_branch_costs_one_request_and_a_cached_commit_none() {
    let sandbox = Sandbox::new();
    let first = sandbox.batch(TINY).succeeds();
    let requests = sandbox.hub.requests().len();

    sandbox
        .batch(&format!("{TINY}@{}", first.commit()))
        .succeeds();
    assert_eq!(sandbox.hub.requests().len(), requests);
    sandbox.batch(TINY).succeeds();
    assert_eq!(sandbox.hub.requests().len(), requests + 1);
}

#[test]
fn a_cached_model_works_however_the_hub_is_down() {
    let sandbox = Sandbox::new();
    let first = sandbox.batch(TINY).succeeds();
    for fault in [
        Fault::Status(503),
        Fault::RateLimit { seconds: 300 },
        Fault::Stall { after_bytes: 0 },
    ] {
        let requests = sandbox.hub.requests().len();
        sandbox.hub.inject("/", fault, 1);
        let again = sandbox
            .batch(TINY)
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "86400")
            .succeeds();
        assert_eq!(again.text(0), first.text(0));
        assert!(
            again.stderr.contains("using the cached commit"),
            "{}",
            again.stderr
        );
        assert_eq!(
            sandbox.hub.requests().len(),
            requests + 1,
            "it did not give way at once"
        );
    }
}

#[test]
fn a_push_is_noticed_and_only_what_changed_is_fetched() {
    let sandbox = Sandbox::new();
    let first = sandbox.batch(TINY).succeeds();

    fs::write(sandbox.path("hub/test/tiny/README.md"), "A tiny model.").unwrap();
    assert_ne!(sandbox.batch(TINY).succeeds().commit(), first.commit());
    assert_eq!(sandbox.weight_downloads().len(), 1);

    sandbox.publish("tiny", &SeededLlama::tiny().seed(99));
    assert_ne!(sandbox.batch(TINY).succeeds().text(0), first.text(0));
    let pinned = sandbox
        .batch(&format!("{TINY}@{}", first.commit()))
        .succeeds();
    assert_eq!(pinned.text(0), first.text(0));
}

#[test]
fn a_model_that_the_hub_withdrew_is_not_run_from_the_cache() {
    let sandbox = Sandbox::new();
    sandbox.batch(TINY).succeeds();
    fs::remove_dir_all(sandbox.path("hub/test/tiny")).unwrap();
    sandbox.batch(TINY).fails_with("not found");
}

#[test]
fn a_damaged_cache_fixes_itself() {
    let sandbox = Sandbox::new();
    let first = sandbox.batch(TINY).succeeds();
    let weights = cached(
        &sandbox,
        &format!("snapshots/{}/model.safetensors", first.commit()),
    );
    let original = fs::read(&weights).unwrap();
    let overwrite = |offset| {
        let file = File::options().write(true).open(&weights).unwrap();
        file.write_all_at(b"damage", offset).unwrap();
        file
    };
    let assert_fixed_with = |downloads: &[u64]| {
        let before = sandbox.weight_downloads().len();
        assert_eq!(sandbox.batch(TINY).succeeds().text(0), first.text(0));
        assert!(fs::read(&weights).unwrap() == original);
        assert_eq!(&sandbox.weight_downloads()[before..], downloads);
    };

    let half_bytes = cut_in_half(&weights);
    assert_fixed_with(&[half_bytes]);

    overwrite(half_bytes);
    assert_fixed_with(&[0]);

    // A failing disk changes bytes and not the time of the last write.
    let sealed = fs::metadata(&weights).unwrap().modified().unwrap();
    overwrite(8).set_modified(sealed).unwrap();
    assert_fixed_with(&[0]);

    fs::remove_dir_all(cached(&sandbox, "blobs")).unwrap();
    assert_fixed_with(&[0]);

    fs::write(&weights, &original).unwrap();
    fs::write(cached(&sandbox, "refs/main"), "../..").unwrap();
    fs::write(
        cached(&sandbox, &format!("listings/{}", first.commit())),
        "{",
    )
    .unwrap();
    assert_fixed_with(&[]);
}

#[test]
fn a_second_process_waits_for_a_download_and_takes_over_where_the_first_was_killed() {
    let sandbox = Sandbox::new();
    (sandbox.hub).inject("/cdn/", Fault::Cut { after_bytes: 1000 }, 1);
    (sandbox.hub).inject("/cdn/", Fault::Stall { after_bytes: 0 }, 1);
    let first = sandbox.batch(TINY).spawn();
    eventually(|| (sandbox.weight_downloads() == [0, 1000]).then_some(()));

    let listed = sandbox.requests_to("/tree/").len();
    let mut second = sandbox.batch(TINY).flag("--output", "other").spawn();
    eventually(|| (sandbox.requests_to("/tree/").len() == 2 * listed).then_some(()));
    first.signal(Signal::KILL);
    assert!(second.exit_status().success());
    assert_eq!(sandbox.weight_downloads(), [0, 1000, 1000]);
}

#[test]
fn processes_that_start_together_download_once() {
    let sandbox = Sandbox::new();
    let batches = ["a", "b", "c", "d"].map(|output| sandbox.batch(TINY).flag("--output", output));
    for mut process in batches.map(Batch::spawn) {
        assert!(process.exit_status().success());
    }
    assert_eq!(sandbox.weight_downloads(), [0]);
}

#[test]
fn a_file_larger_than_the_disk_is_not_begun() {
    let sandbox = Sandbox::new();
    let commit = sandbox.batch(TINY).succeeds().commit().to_owned();
    let path = cached(&sandbox, &format!("listings/{commit}"));
    let mut listing: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    listing["model.safetensors"]["sizeBytes"] = (1_u64 << 62).into();
    fs::write(path, listing.to_string()).unwrap();

    // The host would not admit a file of that size, but a GPU's need does not depend on it.
    (sandbox.batch(TINY).flag("--device", "cuda:0"))
        .env("LD_LIBRARY_PATH", warmset_mocks::library_dir())
        .fails_with("is full (the model needs");
    assert_eq!(sandbox.weight_downloads().len(), 1);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let sandbox = Sandbox::new();
    sandbox
        .batch(TINY)
        .flag("--cache-dir", "in.jsonl")
        .fails_with("cannot use the model cache at in.jsonl");
}

#[test]
fn a_cached_listing_that_missed_a_subfolder_is_made_again() {
    let sandbox = Sandbox::new();
    let repository = sandbox.path("hub/test/tiny");
    fs::remove_dir_all(&repository).unwrap();
    Family::Bert.write(&repository).unwrap();
    let line = json!({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}});
    let run = || sandbox.batch(TINY).bytes(line.to_string()).succeeds();
    let commit = run().commit().to_owned();

    let path = cached(&sandbox, &format!("listings/{commit}"));
    let mut listing: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    listing
        .as_object_mut()
        .unwrap()
        .remove("1_Pooling/config.json")
        .unwrap();
    fs::write(&path, listing.to_string()).unwrap();
    fs::remove_file(path.with_extension("nested")).unwrap();
    let subfolder = cached(&sandbox, &format!("snapshots/{commit}/1_Pooling"));
    fs::remove_dir_all(&subfolder).unwrap();
    run();
    assert_eq!(file_names(&subfolder), ["config.json"]);
    let listed = sandbox.requests_to("/tree/").len();
    run();
    assert_eq!(sandbox.requests_to("/tree/").len(), listed);
}
