//! GGUF files that `llama-gguf-split` has split.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use warmset_core::Reason;
use warmset_test_models::gguf::{self, PARTS};
use warmset_test_s3::{Keys, Server};

use crate::plugin::{serve_command, start, work};
use crate::sandbox::Sandbox;
use crate::stored_models::start_with_pvcs;

pub fn copy_parts(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for name in PARTS {
        fs::copy(gguf::path(name), folder.join(name)).unwrap();
    }
}

#[test]
fn a_split_file_answers_as_the_whole_one_from_every_place() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    for folder in ["hub/test/split/BF16", "pvcs/data", "work"] {
        copy_parts(&sandbox.path(folder));
    }
    let whole = gguf::path("qwen2.gguf");
    fs::copy(&whole, sandbox.path("pvcs/data/whole.gguf")).unwrap();
    // As in the hub's own cache, where each name is a link to a blob.
    fs::create_dir(sandbox.path("pvcs/data/links")).unwrap();
    for (blob, name) in ["a", "b", "c"].into_iter().zip(PARTS) {
        fs::copy(gguf::path(name), sandbox.path("pvcs/data").join(blob)).unwrap();
        let link = sandbox.path("pvcs/data/links").join(name);
        symlink(format!("../{blob}"), link).unwrap();
        server.put(name, fs::read(gguf::path(name)).unwrap());
    }
    let mut command = serve_command(&sandbox, "cpu");
    command
        .env("WARMSET_PVC_MOUNT_DIR", sandbox.path("pvcs"))
        .envs(Keys::READER.environment(&server.endpoint()));
    let (_worker, mut plugin) = start(&sandbox, &mut command);
    let expected = plugin.succeed(work("pvc://data/whole.gguf", &["hi"]));
    for folder in [
        "hf://test/split/BF16",
        "pvc://data",
        "pvc://data/links",
        "s3://data",
    ] {
        let split = plugin.succeed(work(&format!("{folder}/{}", PARTS[0]), &["hi"]));
        assert_eq!(split.results, expected.results, "{folder}");
    }
    let [whole, split] = [whole.to_str().unwrap(), PARTS[0]].map(|it| sandbox.batch(it).succeeds());
    assert_eq!(whole.text(0), split.text(0));
}

#[test]
fn a_later_part_or_a_missing_one_is_named_before_any_download() {
    let sandbox = Sandbox::new();
    for folder in ["hub/test/split/BF16", "pvcs/data/BF16", "pvcs/data/linked"] {
        copy_parts(&sandbox.path(folder));
        fs::remove_file(sandbox.path(folder).join(PARTS[2])).unwrap();
    }
    let link = sandbox.path("pvcs/data/linked").join(PARTS[2]);
    symlink(gguf::path(PARTS[2]), link).unwrap();
    let (_worker, mut plugin) = start_with_pvcs(&sandbox);
    let mut assert_refused = |folder: &str, name: &str, reason, cause: &str| {
        let report = plugin.run("task", work(&format!("{folder}/{name}"), &[]));
        let failure = report.failure.unwrap();
        assert_eq!(failure.reason, reason, "{}", failure.message);
        assert!(failure.message.contains(cause), "{}", failure.message);
    };
    for folder in ["hf://test/split/BF16", "pvc://data/BF16"] {
        assert_refused(folder, PARTS[1], Reason::ModelNotFound, PARTS[0]);
        assert_refused(folder, PARTS[0], Reason::CorruptModel, PARTS[2]);
    }
    let listed = format!("are: BF16/{}", PARTS[0]);
    assert_refused("hf://test/split", PARTS[0], Reason::ModelNotFound, &listed);
    assert_refused("pvc://data/linked", PARTS[0], Reason::InvalidStorage, "PVC");
    assert!(sandbox.requests_to("/cdn/").is_empty());
}
