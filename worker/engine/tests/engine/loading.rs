use std::fs;

use safetensors::SafeTensors;
use tempfile::TempDir;
use warmset_engine::{DeviceError, LoadError};
use warmset_inference::files::weight_files;
use warmset_test_models::{SeededLlama, Shape};

use crate::{answer, folder_of, load, request};

const WEIGHTS: &str = "model.safetensors";

fn edited(file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> TempDir {
    let folder = folder_of(&SeededLlama::tiny());
    let path = folder.path().join(file);
    fs::write(&path, edit(fs::read(&path).unwrap())).unwrap();
    folder
}

fn replaced(file: &str, from: &str, to: &str) -> TempDir {
    edited(file, |mut bytes| {
        let at = bytes
            .windows(from.len())
            .position(|window| window == from.as_bytes())
            .unwrap();
        bytes.splice(at..at + from.len(), to.bytes());
        bytes
    })
}

fn assert_refused(folder: &TempDir, cause: &str) {
    let message = load(folder).err().expect(cause).to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn shards_give_the_same_answer_as_one_file() {
    let [whole, sharded] = [1, 4].map(|shards| {
        let folder = folder_of(&SeededLlama::tiny().shards(shards));
        answer(&mut load(&folder).unwrap(), request("Once", 8))
    });
    assert_eq!(whole, sharded);
}

#[test]
fn a_tied_model_may_save_a_copy_of_its_embedding_as_its_head_but_no_other_head() {
    let shape = Shape {
        tied: false,
        ..Shape::TINY
    };
    let folder = folder_of(&SeededLlama::new(shape));
    let [config, weights] = ["config.json", WEIGHTS].map(|name| folder.path().join(name));
    let untied = fs::read_to_string(&config).unwrap();
    let mut tied: serde_json::Value = serde_json::from_str(&untied).unwrap();
    tied["tie_word_embeddings"] = true.into();

    let mut bytes = fs::read(&weights).unwrap();
    let (header_bytes, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let [embedding, head] = ["model.embed_tokens.weight", "lm_head.weight"].map(|name| {
        let (start, end) = header.info(name).unwrap().data_offsets;
        8 + header_bytes + start..8 + header_bytes + end
    });
    bytes.copy_within(embedding, head.start);
    fs::write(&weights, &bytes).unwrap();
    let expected = answer(&mut load(&folder).unwrap(), request("Once", 8));
    fs::write(&config, tied.to_string()).unwrap();
    assert_eq!(
        answer(&mut load(&folder).unwrap(), request("Once", 8)),
        expected
    );

    bytes[head.end - 2] ^= 1;
    fs::write(&weights, &bytes).unwrap();
    assert_refused(&folder, "tie_word_embeddings is true");
}

#[test]
fn weights_cut_off_anywhere_are_refused() {
    for kept in [0, 7, 8, 100, 50_000] {
        let folder = edited(WEIGHTS, |bytes| bytes[..kept].to_vec());
        assert_refused(
            &folder,
            &format!("model.safetensors is damaged: it is cut off at {kept} bytes"),
        );
    }
    assert_refused(
        &edited(WEIGHTS, |bytes| bytes[..bytes.len() - 1].to_vec()),
        "cut off",
    );
}

#[test]
fn a_file_that_is_something_else_is_named() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n";
    assert_refused(&edited(WEIGHTS, |_| pointer.to_vec()), "git lfs pull");
    assert_refused(
        &edited(WEIGHTS, |_| b"<html>Not found</html>".to_vec()),
        "not a safetensors file",
    );
    assert_refused(
        &edited("tokenizer.json", |_| b"{".to_vec()),
        "tokenizer.json is damaged",
    );
}

#[test]
fn weights_that_do_not_fit_the_config_are_refused() {
    let config = |from, to| replaced("config.json", from, to);
    assert_refused(
        &config(r#"_layers": 2"#, r#"_layers": 3"#),
        "no tensor model.layers.2",
    );
    assert_refused(
        &config(r#"_size": 256"#, r#"_size": 200000"#),
        "the config needs [200000, 192]",
    );
    assert_refused(
        &replaced(WEIGHTS, r#""BF16""#, r#""I16" "#),
        "stored as I16",
    );
    assert_refused(
        &replaced(WEIGHTS, r#""BF16""#, r#""F16" "#),
        "one precision",
    );
}

#[test]
fn a_missing_file_is_named() {
    for file in [
        "config.json",
        "tokenizer.json",
        "model-00002-of-00002.safetensors",
    ] {
        let folder = folder_of(&SeededLlama::tiny().shards(2));
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_refused(&folder, &format!("the model has no {file}"));
    }
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    for name in ["../other.safetensors", "/etc/passwd", "a/b", "..", ""] {
        let index = format!(r#"{{"weight_map": {{"w": "{name}"}}}}"#);
        assert!(
            matches!(
                weight_files(index.as_bytes()),
                Err(LoadError::Corrupt { .. })
            ),
            "{name}"
        );
    }
}

#[test]
fn weights_that_are_not_numbers_fail_the_step_and_not_the_process() {
    let folder = edited(WEIGHTS, |mut bytes| {
        let end = bytes.len();
        bytes[end - 2..].fill(0xff);
        bytes
    });
    let mut engine = load(&folder).unwrap();
    engine.submit(0, request("Once", 8)).unwrap();
    assert_eq!(engine.step(), Err(DeviceError::NotANumber));
    assert!(engine.is_idle());
}
