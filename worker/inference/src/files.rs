//! The files of a model folder, as transformers saves them.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::LoadError;

pub const CONFIG_FILE: &str = "config.json";
/// Lists the weight files of a sharded model.
pub const WEIGHT_INDEX_FILE: &str = "model.safetensors.index.json";
pub const SINGLE_WEIGHT_FILE: &str = "model.safetensors";

// What PEFT saves.
pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub const ADAPTER_WEIGHT_FILE: &str = "adapter_model.safetensors";

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
pub const GENERATION_CONFIG_FILE: &str = "generation_config.json";
pub const TEMPLATE_FILE: &str = "chat_template.jinja";

// What sentence-transformers adds.
pub const MODULES_FILE: &str = "modules.json";
pub const EMBEDDER_CONFIG_FILE: &str = "config_sentence_transformers.json";
/// The first that exists is read. Early releases named it after the architecture.
pub const SENTENCE_CONFIG_FILES: [&str; 3] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
];
pub const POOLING_FILE: &str = "1_Pooling/config.json";
pub const NORMALIZE_FILE: &str = "2_Normalize/config.json";

/// What the engine reads besides the config and the weights. Only `tokenizer.json` must exist.
pub const SUPPORT_FILES: &[&str] = &[
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    GENERATION_CONFIG_FILE,
    TEMPLATE_FILE,
    MODULES_FILE,
    EMBEDDER_CONFIG_FILE,
    SENTENCE_CONFIG_FILES[0],
    SENTENCE_CONFIG_FILES[1],
    SENTENCE_CONFIG_FILES[2],
    POOLING_FILE,
    NORMALIZE_FILE,
];

/// What the engine reads of the tokenizer that was saved with an adapter. None must exist.
pub const ADAPTER_SUPPORT_FILES: &[&str] = &[
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    GENERATION_CONFIG_FILE,
    TEMPLATE_FILE,
];

/// The largest tokenizers in use are about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// What a clone made without Git LFS holds in place of each large file.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub fn refuse_lfs_pointer(name: &str, start: &[u8]) -> Result<(), LoadError> {
    if start.starts_with(LFS_POINTER) {
        let problem = "it is a Git LFS pointer, which `git lfs pull` turns into the real file";
        return Err(LoadError::corrupt(name, problem));
    }
    Ok(())
}

pub fn cut_off(name: &str, file_bytes: u64, needed_bytes: u64) -> LoadError {
    let problem = format!("it is cut off at {file_bytes} bytes, and needs {needed_bytes}");
    LoadError::corrupt(name, problem)
}

pub fn read_text(folder: &Path, name: &str) -> Result<String, LoadError> {
    let mut bytes = Vec::new();
    File::open(folder.join(name))
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| LoadError::io(name, error))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        let problem = format!("it is over the limit of {} MiB", MAX_TEXT_BYTES >> 20);
        return Err(LoadError::corrupt(name, problem));
    }
    refuse_lfs_pointer(name, &bytes)?;
    decode(name, &bytes)
}

pub fn read_optional_text(folder: &Path, name: &str) -> Result<Option<String>, LoadError> {
    match read_text(folder, name) {
        Err(LoadError::Missing { .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a JSON file that a model may leave out.
pub fn read_json_or_default<T>(folder: &Path, name: &str) -> Result<T, LoadError>
where
    T: DeserializeOwned + Default,
{
    read_optional_text(folder, name)?.map_or_else(
        || Ok(T::default()),
        |text| parse_json(name, text.as_bytes()),
    )
}

pub fn parse_json<T: DeserializeOwned>(name: &str, json: &[u8]) -> Result<T, LoadError> {
    serde_json::from_str(&decode(name, json)?).map_err(|error| LoadError::corrupt(name, error))
}

/// The weight files that a `model.safetensors.index.json` lists.
pub fn weight_files(index_json: &[u8]) -> Result<Vec<String>, LoadError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let index: Index = parse_json(WEIGHT_INDEX_FILE, index_json)?;
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    let is_plain = |name: &String| {
        Path::new(name)
            .file_name()
            .is_some_and(|file| file == &**name)
    };
    if let Some(name) = names.iter().find(|name| !is_plain(name)) {
        let problem = format!("it lists {name:?}, which is not a file beside it");
        return Err(LoadError::corrupt(WEIGHT_INDEX_FILE, problem));
    }
    Ok(names.into_iter().collect())
}

/// The files of the GGUF model that has the file `name`, in order. There are several if the name ends
/// as `llama-gguf-split` has it end, such as in `-00002-of-00003.gguf`.
pub fn gguf_parts(name: &str) -> Vec<String> {
    let digits = |text: &str| {
        let is_number = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<u32>().ok().filter(|_| is_number)
    };
    let split = || {
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let (number, count) = (digits(number)?, digits(count)?);
        let parts = (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf"));
        (1..=count).contains(&number).then(|| parts.collect())
    };
    split().unwrap_or_else(|| vec![name.to_owned()])
}

fn decode(name: &str, bytes: &[u8]) -> Result<String, LoadError> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    io::read_to_string(decoder.utf8_passthru(true).strip_bom(true).build(bytes))
        .map_err(|_| LoadError::corrupt(name, "it is not UTF-8 text"))
}
