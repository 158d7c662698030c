//! A LoRA adapter, which a server loads when it starts.

use std::path::{Path, PathBuf};

use warmset_engine::{LoadError, adapter_rank, check_adapter};
use warmset_hub::{Files, ModelError};

use super::parsers::chat_template;

/// The name under which a server serves its adapter.
pub const ADAPTER_NAME: &str = "adapter";
const LEAST_RANK: usize = 8;

#[derive(Clone)]
pub struct Adapter {
    pub path: PathBuf,
    /// Rounded up to a size that servers accept.
    pub rank: usize,
}

impl Adapter {
    /// Brings the adapter to this machine. It needs none of the model's files.
    pub fn fetch(files: &mut Files) -> Result<Self, ModelError> {
        let adapter = files.read(|path| {
            // Servers are given it as NAME=PATH, in a list.
            if path.to_string_lossy().contains(['=', ',']) {
                let message = "a runtime cannot be given a path with '=' or ','; rename its folder";
                return Err(LoadError::Unsupported(message.into()).into());
            }
            Ok(Self {
                path: path.to_owned(),
                rank: adapter_rank(path)?.next_power_of_two().max(LEAST_RANK),
            })
        });
        adapter.map_err(|error| files.version.blame(error))
    }

    /// Refuses an adapter that a server would fail on, or would prompt wrongly.
    pub fn check(files: &mut Files, model_path: &Path) -> Result<(), ModelError> {
        let checked = files.read(|path| {
            check_adapter(model_path, path)?;
            let (own, models) = (chat_template(path), chat_template(model_path));
            if own.is_some_and(|own| Some(own.trim()) != models.as_deref().map(str::trim)) {
                let message = "its chat template differs from the model's, and a runtime uses only \
                               the model's; remove it from the adapter's folder, or merge the \
                               adapter into its base with PEFT's merge_and_unload";
                return Err(LoadError::Unsupported(message.into()).into());
            }
            Ok(())
        });
        checked.map_err(|error| files.version.blame(error))
    }
}
