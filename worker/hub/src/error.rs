//! Why a model could not be had. Each message names the cause and the fix.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use warmset_inference::LoadError;
use warmset_storage::{Cancelled, StorageError};

pub type Result<T, E = ModelError> = std::result::Result<T, E>;

/// Repositories hold up to about 30 quantisations of a model.
const MAX_SHOWN_FILES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error(
        "the model was not found on the hub; check the spelling of its name and of any \
         revision, and if it is private set HF_TOKEN to a token that can read it"
    )]
    NotFound,
    #[error(
        "the revision '{0}' was not found on the hub; name a branch, tag or commit of this model"
    )]
    RevisionNotFound(String),
    #[error(
        "the model is gated; accept its terms on its page on the hub, and set HF_TOKEN to a token \
         of the account that did"
    )]
    Gated,
    #[error(
        "the hub does not accept the token in HF_TOKEN; replace it, or unset it for a public model"
    )]
    BadToken,
    #[error("HF_TOKEN holds a character that no token has; copy it again")]
    MalformedToken,
    #[error(
        "the hub refuses the model (403 Forbidden); check the spelling of its name, that HF_TOKEN \
         may read it, and that any mirror or proxy on the way allows it"
    )]
    Forbidden,
    #[error("{cause}; check the network and the hub's address (HF_ENDPOINT), or try again later")]
    HubUnavailable {
        cause: String,
        retry_after: Option<Duration>,
    },
    #[error("the hub gives no checksum for {0:?}; check that HF_TOKEN may read the model")]
    NoChecksum(String),
    #[error(
        "the model has no {0}; choose a model in the transformers format, with safetensors \
         weights, or a GGUF file"
    )]
    UnsupportedFormat(&'static str),
    #[error(
        "there are no safetensors weights, only GGUF files; name one of them, by adding it to the \
         path after a '/': {}",
        some_of(.0)
    )]
    OnlyGguf(Vec<String>),
    #[error(
        "the repository has no such file; check its spelling. Its GGUF files are: {}",
        some_of(.0)
    )]
    NoSuchGguf(Vec<String>),
    #[error("it is a later part of a split GGUF file; name the first part, {0:?}")]
    NotFirstPart(String),
    #[error("the split GGUF file has no part {0:?}; put all of its parts in the same folder")]
    MissingPart(String),
    #[error(
        "the model's index names {0:?}, which is not among its safetensors files; upload the \
         model again"
    )]
    MissingShard(String),
    #[error(
        "the model's {name} is larger than the limit of {max_bytes} bytes; upload the model again"
    )]
    Oversized { name: String, max_bytes: u64 },
    #[error(
        "the disk that holds the model cache at {} is full ({cause}); free some space",
        folder.display()
    )]
    DiskFull { folder: PathBuf, cause: io::Error },
    #[error(
        "cannot use the model cache at {} ({cause}); it must be a folder that this user can write",
        folder.display()
    )]
    Cache { folder: PathBuf, cause: io::Error },
    #[error(
        "there is no config.json, and there are no safetensors weights; check the spelling of the \
         path, and name the folder that holds them, or a .gguf file"
    )]
    NoFiles,
    #[error(
        "the model's files were changed after the job had begun; run the job again once they are \
         whole, and write each new version to a folder of its own"
    )]
    Changed,
    #[error(
        "there is no {0}; name the folder or the repository that holds what PEFT's save_pretrained \
         wrote, with safetensors weights"
    )]
    NoAdapterFile(&'static str),
    #[error(
        "there are no weights (.safetensors, .bin, .pt or .pth); check the spelling of the path, and \
         name the folder that holds the model, or a .gguf file"
    )]
    NoWeights,
    #[error("it is an adapter; name it as the adapter, and its base as the model")]
    OnlyAdapter,
    #[error("its adapter {0}: {1}")]
    OfAdapter(String, Box<Self>),
    #[error("the model to blend in, {0}: {1}")]
    OfBlend(String, Box<Self>),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
}

fn some_of(names: &[String]) -> String {
    let shown = names.iter().take(MAX_SHOWN_FILES);
    let shown: Vec<String> = shown.map(|name| name.escape_debug().to_string()).collect();
    match names.len() - shown.len() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
