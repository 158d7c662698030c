//! Which of a repository's files a runtime's server is given.
//!
//! The worker cannot know what an external runtime reads. So it takes every file that describes a model,
//! and one copy of the weights, where repositories often hold several.

use std::collections::BTreeMap;

use warmset_inference::files::MODULES_FILE;

/// This or [`MODULES_FILE`] at the top says that the model has parts in subfolders.
const PIPELINE_FILE: &str = "model_index.json";
const DESCRIPTIONS: [&str; 9] = [
    "json", "txt", "model", "tiktoken", "jinja", "py", "yaml", "yml", "vocab",
];
/// The most wanted first. A folder gives only the first kind that it has.
const WEIGHTS: [&str; 4] = ["safetensors", "bin", "pt", "pth"];
/// Marks of a second copy of the weights.
const COPIES: [&str; 5] = [".fp16", ".bf16", ".fp8", ".non_ema", "consolidated"];
const EXPORTS: [&str; 4] = ["onnx", "openvino", "coreml", "original"];

/// Whether a folder with these files at its top has parts below.
pub fn has_parts<'a>(mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| [PIPELINE_FILE, MODULES_FILE].contains(&name))
}

/// Those of `names` that are needed, in order. There are none unless some are weights.
pub fn select<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'a str> {
    let has_parts = has_parts(names.clone());
    let is_pipeline = names.clone().any(|name| name == PIPELINE_FILE);
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for name in names.filter(|name| !name.split('/').any(|part| part.starts_with('.'))) {
        let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        let is_export = folder.split('/').any(|part| EXPORTS.contains(&part));
        if folder.is_empty() || (has_parts && !is_export) {
            folders.entry(folder).or_default().push(name);
        }
    }
    let (mut selected, mut has_weights) = (Vec::new(), false);
    for (folder, names) in folders {
        selected.extend((names.iter()).filter(|name| DESCRIPTIONS.contains(&extension(name))));
        // A pipeline's top holds the same model again, in one file.
        if !(is_pipeline && folder.is_empty()) {
            let weights = weights(&names);
            has_weights |= !weights.is_empty();
            selected.extend(weights);
        }
    }
    selected.retain(|_| has_weights);
    selected.sort_unstable();
    selected
}

fn weights<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let of_kind = |kind, with_copies: bool| {
        let is_copy = |name: &str| COPIES.iter().any(|mark| name.contains(mark));
        let is_wanted = |name: &&str| extension(name) == kind && (with_copies || !is_copy(name));
        names.iter().copied().filter(is_wanted).collect::<Vec<_>>()
    };
    let choices = WEIGHTS
        .into_iter()
        .flat_map(|kind| [of_kind(kind, false), of_kind(kind, true)]);
    choices
        .into_iter()
        .find(|found| !found.is_empty())
        .unwrap_or_default()
}

fn extension(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_copy_of_the_weights_is_taken_with_all_that_describes_it() {
        for (wanted, unwanted) in [
            (
                "config.json model-1.safetensors model-2.safetensors tokenizer.model",
                "consolidated.safetensors pytorch_model.bin README.md out.jsonl \
                 checkpoint-5/config.json checkpoint-5/model.safetensors .hidden.json",
            ),
            (
                "model_index.json tokenizer/merges.txt unet/model.safetensors vae/model.bin",
                "whole.safetensors unet/model.fp16.safetensors unet/model.bin onnx/config.json",
            ),
            ("config.json model.fp16.safetensors", "model.onnx"),
            ("", "config.json README.md"),
        ] {
            let names = unwanted.split_whitespace().chain(wanted.split_whitespace());
            assert_eq!(select(names).join(" "), wanted);
        }
    }
}
