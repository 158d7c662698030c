//! Which of a repository's files a runtime's server is given.
//!
//! The worker cannot know what an external runtime reads. So it takes every file that describes a model,
//! and one copy of the weights, where repositories often hold several.

use std::collections::BTreeMap;

use warmset_inference::files::{MODULES_FILE, TOKENIZER_CONFIG_FILE};

/// This or [`MODULES_FILE`] at the top says that the model has parts in subfolders.
const PIPELINE_FILE: &str = "model_index.json";
const DESCRIPTIONS: [&str; 9] = [
    "json", "txt", "model", "tiktoken", "jinja", "py", "yaml", "yml", "vocab",
];
/// Where transformers keeps every chat template but the default, such as the one for tools.
pub const TEMPLATES_FOLDER: &str = "additional_chat_templates";
/// Mistral's tokenizers end in their version, as in `tokenizer.model.v3`.
const VERSIONED_TOKENIZER: &str = "tokenizer.model.v";
const MISTRAL_CONFIG_FILE: &str = "params.json";
const MISTRAL_WEIGHTS: &str = "consolidated";
/// The most wanted first. A folder gives only the first kind that it has.
const WEIGHTS: [&str; 4] = ["safetensors", "bin", "pt", "pth"];
/// Marks of a second copy of the weights.
const COPIES: [&str; 5] = [".fp16", ".bf16", ".fp8", ".non_ema", MISTRAL_WEIGHTS];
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
        if folder.is_empty() || folder == TEMPLATES_FOLDER || (has_parts && !is_export) {
            folders.entry(folder).or_default().push(name);
        }
    }
    let (mut selected, mut has_weights) = (Vec::new(), false);
    for (folder, names) in folders {
        selected.extend(names.iter().filter(|name| is_description(name)));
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

/// The files that version 1 of a stored model's fingerprint covers, in order.
pub fn select_v1<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<&'a str> {
    // Without its configuration, Mistral's format is not preferred.
    let mut selected = select(names.clone().filter(|&name| name != MISTRAL_CONFIG_FILE));
    selected.extend(names.filter(|&name| name == MISTRAL_CONFIG_FILE));
    selected.retain(|name| {
        !name.starts_with(VERSIONED_TOKENIZER) && !name.starts_with(TEMPLATES_FOLDER)
    });
    selected.sort_unstable();
    selected
}

fn is_description(name: &str) -> bool {
    DESCRIPTIONS.contains(&extension(name)) || name.starts_with(VERSIONED_TOKENIZER)
}

fn weights<'a>(names: &[&'a str]) -> Vec<&'a str> {
    // Some repositories have weights in both formats and a tokenizer only in Mistral's. vLLM uses that
    // tokenizer only if it finds Mistral's weights.
    if names.contains(&MISTRAL_CONFIG_FILE) && !names.contains(&TOKENIZER_CONFIG_FILE) {
        let is_mistrals =
            |name: &&str| name.starts_with(MISTRAL_WEIGHTS) && extension(name) == WEIGHTS[0];
        let mistrals: Vec<_> = names.iter().copied().filter(is_mistrals).collect();
        if !mistrals.is_empty() {
            return mistrals;
        }
    }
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
    fn the_first_fingerprint_covers_the_files_that_it_always_has() {
        let names = "consolidated.safetensors model.safetensors params.json tokenizer.model.v7";
        assert_eq!(
            select_v1(names.split(' ')),
            ["model.safetensors", "params.json"]
        );
    }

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
            (
                "additional_chat_templates/tool_use.jinja chat_template.json config.json \
                 merges.txt model.safetensors preprocessor_config.json processor_config.json \
                 quantize_config.json sentencepiece.bpe.model video_preprocessor_config.json",
                "metal/model.bin onnx/model.onnx original/config.json original/model.safetensors",
            ),
            (
                "config.json consolidated.safetensors params.json tekken.json tokenizer.model.v7",
                "model-1.safetensors model-2.safetensors",
            ),
            (
                "config.json model.safetensors params.json tokenizer_config.json",
                "consolidated.safetensors",
            ),
            ("config.json model.fp16.safetensors", "model.onnx"),
            ("", "config.json README.md"),
        ] {
            let names = unwanted.split_whitespace().chain(wanted.split_whitespace());
            assert_eq!(select(names).join(" "), wanted);
        }
    }
}
