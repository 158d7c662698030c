//! The disk cache.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::json;
use warmset_test_hub::Fault;
use warmset_test_models::{Family, SeededLlama};

use crate::scene::{Batch, Scene, TINY, cut_in_half, eventually, file_names};

fn cached(scene: &Scene, name: &str) -> PathBuf {
    scene.path("cache/v1/test/tiny").join(name)
}

#[test]
fn a_cached_branch_costs_one_request_and_a_cached_commit_none() {
    let scene = Scene::new();
    let first = scene.batch(TINY).succeeds();
    let requests = scene.hub.requests().len();

    scene
        .batch(&format!("{TINY}@{}", first.commit()))
        .succeeds();
    assert_eq!(scene.hub.requests().len(), requests);
    scene.batch(TINY).succeeds();
    assert_eq!(scene.hub.requests().len(), requests + 1);
}

#[test]
fn a_cached_model_works_however_the_hub_is_down() {
    let scene = Scene::new();
    let first = scene.batch(TINY).succeeds();
    for fault in [
        Fault::Status(503),
        Fault::RateLimit { seconds: 300 },
        Fault::Stall { after_bytes: 0 },
    ] {
        let requests = scene.hub.requests().len();
        scene.hub.inject("/", fault, 1);
        let again = scene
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
            scene.hub.requests().len(),
            requests + 1,
            "it did not give way at once"
        );
    }
}

#[test]
fn a_push_is_noticed_and_only_what_changed_is_fetched() {
    let scene = Scene::new();
    let first = scene.batch(TINY).succeeds();

    fs::write(scene.path("hub/test/tiny/README.md"), "A tiny model.").unwrap();
    assert_ne!(scene.batch(TINY).succeeds().commit(), first.commit());
    assert_eq!(scene.weight_downloads().len(), 1);

    scene.publish("tiny", &SeededLlama::tiny().seed(99));
    assert_ne!(scene.batch(TINY).succeeds().text(0), first.text(0));
    let pinned = scene
        .batch(&format!("{TINY}@{}", first.commit()))
        .succeeds();
    assert_eq!(pinned.text(0), first.text(0));
}

#[test]
fn a_model_that_the_hub_withdrew_is_not_run_from_the_cache() {
    let scene = Scene::new();
    scene.batch(TINY).succeeds();
    fs::remove_dir_all(scene.path("hub/test/tiny")).unwrap();
    scene.batch(TINY).fails_with("not found");
}

#[test]
fn a_damaged_cache_fixes_itself() {
    let scene = Scene::new();
    let first = scene.batch(TINY).succeeds();
    let weights = cached(
        &scene,
        &format!("snapshots/{}/model.safetensors", first.commit()),
    );
    let original = fs::read(&weights).unwrap();
    let overwrite = |offset| {
        let file = File::options().write(true).open(&weights).unwrap();
        file.write_all_at(b"damage", offset).unwrap();
        file
    };
    let assert_fixed_with = |downloads: &[u64]| {
        let before = scene.weight_downloads().len();
        assert_eq!(scene.batch(TINY).succeeds().text(0), first.text(0));
        assert!(fs::read(&weights).unwrap() == original);
        assert_eq!(&scene.weight_downloads()[before..], downloads);
    };

    let half_bytes = cut_in_half(&weights);
    assert_fixed_with(&[half_bytes]);

    overwrite(half_bytes);
    assert_fixed_with(&[0]);

    // A failing disk changes bytes and not the time of the last write.
    let sealed = fs::metadata(&weights).unwrap().modified().unwrap();
    overwrite(8).set_modified(sealed).unwrap();
    assert_fixed_with(&[0]);

    fs::remove_dir_all(cached(&scene, "blobs")).unwrap();
    assert_fixed_with(&[0]);

    fs::write(&weights, &original).unwrap();
    fs::write(cached(&scene, "refs/main"), "../..").unwrap();
    fs::write(cached(&scene, &format!("listings/{}", first.commit())), "{").unwrap();
    assert_fixed_with(&[]);
}

#[test]
fn a_second_process_waits_for_a_download_and_takes_over_where_the_first_was_killed() {
    let scene = Scene::new();
    scene
        .hub
        .inject("/cdn/", Fault::Stall { after_bytes: 1000 }, 1);
    let first = scene.batch(TINY).spawn();
    eventually(|| scene.weight_downloads().pop());
    let partial = cached(&scene, "partial");
    let partial = partial.join(&file_names(&partial)[0]);
    eventually(|| (fs::metadata(&partial).unwrap().len() == 1000).then_some(()));

    let listed = scene.requests_to("/tree/").len();
    let mut second = scene.batch(TINY).flag("--output", "other").spawn();
    eventually(|| (scene.requests_to("/tree/").len() == 2 * listed).then_some(()));
    first.signal(Signal::KILL);
    assert!(second.exit_status().success());
    assert_eq!(scene.weight_downloads(), [0, 1000]);
}

#[test]
fn processes_that_start_together_download_once() {
    let scene = Scene::new();
    let batches = ["a", "b", "c", "d"].map(|output| scene.batch(TINY).flag("--output", output));
    for mut process in batches.map(Batch::spawn) {
        assert!(process.exit_status().success());
    }
    assert_eq!(scene.weight_downloads(), [0]);
}

#[test]
fn a_file_larger_than_the_disk_is_not_begun() {
    let scene = Scene::new();
    let commit = scene.batch(TINY).succeeds().commit().to_owned();
    let path = cached(&scene, &format!("listings/{commit}"));
    let mut listing: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    listing["model.safetensors"]["sizeBytes"] = (1_u64 << 62).into();
    fs::write(path, listing.to_string()).unwrap();

    // The host would not admit a file of that size, but a GPU's need does not depend on it.
    (scene.batch(TINY).flag("--device", "cuda:0"))
        .env("LD_LIBRARY_PATH", warmset_mocks::library_dir())
        .fails_with("is full (the model needs");
    assert_eq!(scene.weight_downloads().len(), 1);
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let scene = Scene::new();
    scene
        .batch(TINY)
        .flag("--cache-dir", "in.jsonl")
        .fails_with("cannot use the model cache at in.jsonl");
}

#[test]
fn a_cached_listing_that_missed_a_subfolder_is_made_again() {
    let scene = Scene::new();
    let repository = scene.path("hub/test/tiny");
    fs::remove_dir_all(&repository).unwrap();
    Family::Bert.write(&repository).unwrap();
    let line = json!({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}});
    let run = || scene.batch(TINY).bytes(line.to_string()).succeeds();
    let commit = run().commit().to_owned();

    let path = cached(&scene, &format!("listings/{commit}"));
    let mut listing: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    listing
        .as_object_mut()
        .unwrap()
        .remove("1_Pooling/config.json")
        .unwrap();
    fs::write(&path, listing.to_string()).unwrap();
    fs::remove_file(path.with_extension("nested")).unwrap();
    let subfolder = cached(&scene, &format!("snapshots/{commit}/1_Pooling"));
    fs::remove_dir_all(&subfolder).unwrap();
    run();
    assert_eq!(file_names(&subfolder), ["config.json"]);
    let listed = scene.requests_to("/tree/").len();
    run();
    assert_eq!(scene.requests_to("/tree/").len(), listed);
}
