//! Downloads from a hub that is not always kind.

use std::fs;

use warmset_test_hub::Fault;
use warmset_test_models::SeededLlama;

use crate::sandbox::{Sandbox, TINY};

#[test]
fn only_the_files_that_the_engine_reads_are_fetched_and_all_by_commit() {
    let sandbox = Sandbox::new();
    let repository = sandbox.publish("sharded", &SeededLlama::tiny().shards(3));
    for unused in ["README.md", "pytorch_model.bin", "adapter.safetensors"] {
        fs::write(repository.join(unused), "unused").unwrap();
    }
    let sharded = sandbox.batch("hf://test/sharded").succeeds();

    let fetched = sandbox.requests_to("/resolve/");
    assert!(fetched[0].path.ends_with("/config.json"));
    for request in fetched {
        assert!(request.path.contains(sharded.commit()), "{}", request.path);
        let name = request.path.rsplit('/').next().unwrap();
        assert_ne!(
            fs::read(repository.join(name)).unwrap(),
            b"unused",
            "{name}"
        );
    }
    assert_eq!(sandbox.weight_downloads().len(), 3);
    assert_eq!(sharded.text(0), sandbox.batch(TINY).succeeds().text(0));
}

#[test]
fn a_model_that_cannot_run_costs_no_weights() {
    let sandbox = Sandbox::new();
    sandbox.publish_mamba();
    sandbox.batch("hf://test/mamba").fails_with("Mamba");

    let pickled = sandbox.publish("pickled", &SeededLlama::tiny());
    fs::rename(
        pickled.join("model.safetensors"),
        pickled.join("pytorch_model.bin"),
    )
    .unwrap();
    sandbox.batch("hf://test/pickled").fails_with("safetensors");

    let partial = sandbox.publish("partial", &SeededLlama::tiny().shards(2));
    fs::remove_file(partial.join("model-00002-of-00002.safetensors")).unwrap();
    sandbox
        .batch("hf://test/partial")
        .fails_with("model-00002-of-00002.safetensors");

    assert!(sandbox.weight_downloads().is_empty());
}

#[test]
fn each_refusal_is_explained_and_not_retried() {
    let sandbox = Sandbox::new();
    sandbox
        .batch("hf://test/tinny")
        .fails_with("check the spelling");
    sandbox
        .batch("hf://test/tiny@refs/pr/1")
        .fails_with("revision 'refs/pr/1' was not found");
    sandbox.hub.inject("/revision/", Fault::Status(403), 1);
    sandbox.batch(TINY).fails_with("403 Forbidden");
    assert_eq!(sandbox.hub.requests().len(), 3);

    sandbox.hub.inject("/resolve/", Fault::Gated, 1);
    sandbox.batch(TINY).fails_with("accept its terms");
    sandbox
        .batch(TINY)
        .env("HF_ENDPOINT", "hub.example")
        .fails_with("HF_ENDPOINT must be a URL");
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let sandbox = Sandbox::with_hub(|hub| hub.require_token("hf_secret"));
    sandbox.hub.inject("/config.json", Fault::Redirect, 1);
    sandbox.hub.inject("/cdn/", Fault::Redirect, 1);
    sandbox.batch(TINY).fails_with("set HF_TOKEN");
    let refused = sandbox
        .batch(TINY)
        .env("HF_TOKEN", "hf_other")
        .fails_with("set HF_TOKEN");
    let outcome = sandbox
        .batch(TINY)
        .env("HF_TOKEN", "hf_secret\n")
        .env("RUST_LOG", "trace")
        .succeeds();

    let at_cdn: Vec<_> = sandbox
        .requests_to("/cdn/")
        .into_iter()
        .map(|request| request.token)
        .collect();
    assert_eq!(at_cdn, [None, None, None]);
    assert!(!refused.contains("hf_other") && !outcome.stderr.contains("hf_secret"));
}

#[test]
fn a_loop_of_redirects_is_left() {
    let sandbox = Sandbox::new();
    sandbox.hub.inject("/revision/", Fault::Redirect, 15);
    let stderr = sandbox.batch(TINY).succeeds().stderr;
    assert!(stderr.contains("redirected more than"), "{stderr}");
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    let sandbox = Sandbox::new();
    sandbox
        .hub
        .inject("/revision/", Fault::RateLimit { seconds: 2 }, 1);
    sandbox
        .hub
        .inject("/cdn/", Fault::RetryAfter { seconds: 1 }, 1);
    sandbox.hub.inject("/tree/", Fault::Status(503), 1);
    let stderr = sandbox.batch(TINY).succeeds().stderr;
    assert!(
        stderr.contains("again in 2.0s") && stderr.contains("again in 1.0s"),
        "{stderr}"
    );
}

#[test]
fn a_wait_beyond_reason_is_reported_and_not_sat_out() {
    let sandbox = Sandbox::new();
    sandbox
        .hub
        .inject("/revision/", Fault::RetryAfter { seconds: 86_400 }, 1);
    sandbox
        .batch(TINY)
        .fails_with("429 Too Many Requests, and asks for a wait of 86400 s");
}

#[test]
fn a_download_resumes_for_as_long_as_it_gets_further() {
    let sandbox = Sandbox::new();
    sandbox
        .hub
        .inject("/cdn/", Fault::Cut { after_bytes: 1000 }, 5);
    sandbox
        .hub
        .inject("/cdn/", Fault::Stall { after_bytes: 500 }, 1);
    sandbox
        .batch(TINY)
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "3")
        .succeeds();
    assert_eq!(
        sandbox.weight_downloads(),
        [0, 1000, 2000, 3000, 4000, 5000, 5500]
    );
}

#[test]
fn a_hub_that_ignores_ranges_still_gives_a_whole_file() {
    let sandbox = Sandbox::new();
    sandbox
        .hub
        .inject("/cdn/", Fault::Cut { after_bytes: 1000 }, 1);
    sandbox.hub.inject("/cdn/", Fault::IgnoreRange, 1);
    sandbox.batch(TINY).succeeds();
    assert_eq!(sandbox.weight_downloads(), [0, 1000]);
}

#[test]
fn wrong_bytes_are_fetched_again_in_small_files_and_large() {
    let sandbox = Sandbox::new();
    sandbox.hub.inject("/cdn/", Fault::WrongBytes, 1);
    sandbox.hub.inject("/tokenizer.json", Fault::WrongBytes, 1);
    let outcome = sandbox.batch(TINY).succeeds();
    assert_eq!(
        outcome
            .stderr
            .matches("does not match its checksum")
            .count(),
        2
    );
    assert_eq!(
        outcome.text(0),
        sandbox.batch("../hub/test/tiny").succeeds().text(0)
    );
}

#[test]
fn a_hub_that_always_sends_wrong_bytes_is_given_up_on() {
    let sandbox = Sandbox::new();
    sandbox.hub.inject("/cdn/", Fault::WrongBytes, usize::MAX);
    sandbox
        .batch(TINY)
        .fails_with("model.safetensors that does not match its checksum");
}
