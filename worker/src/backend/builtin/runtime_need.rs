//! Whether an external runtime may run a model that the built-in engine refuses.
//!
//! A wrong yes costs the job a large image and several failed starts before it learns of its mistake.
//! So a model that is missing, damaged or misnamed never needs a runtime.

use std::path::Path;

use warmset_core::{Footprint, Report};
use warmset_engine::{LoadError, Outline};
use warmset_hub::{Files, ModelError, Part};
use warmset_inference::files::{SINGLE_WEIGHT_FILE, TOKENIZER_FILE};

use crate::backend::architecture::Architecture;
use crate::backend::resolver::Resolver;
use crate::task::{Task, TaskError};

/// The vocabularies that transformers reads in place of [`TOKENIZER_FILE`].
const OTHER_TOKENIZERS: [&str; 7] = [
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
];
/// How the engine refuses an adapter for the embedding or the output layer. vLLM refuses the other
/// kinds too, or runs them as plain `LoRA` and so gives wrong answers.
const ADAPTS_MORE: &str = "changes more than the layers' projections";

/// Sets `needs_runtime` if the error calls for it, with the model's size if that can be had. It reads
/// no weights.
pub fn note(error: &TaskError, resolver: &mut Resolver, task: &Task, report: &mut Report) {
    let TaskError::Model(error) = error else {
        return;
    };
    let lack = match error {
        ModelError::OfAdapter(_, cause) if cause.to_string().contains(ADAPTS_MORE) => {
            let need = format!("the built-in engine cannot run an adapter that {ADAPTS_MORE}");
            report.needs_runtime = Some(need);
            return;
        }
        // What goes wrong once a model has been measured is a fault in its weights.
        _ if report.footprint.is_some() => return,
        // The advice after the semicolon is for a job that stays.
        ModelError::Load(LoadError::Unsupported(what)) => {
            what.split(';').next().unwrap_or(what).to_owned()
        }
        _ => match missing_file(error) {
            Some(file @ (TOKENIZER_FILE | SINGLE_WEIGHT_FILE)) => format!("it has no {file}"),
            _ => return,
        },
    };
    let lacks_tokenizer = missing_file(error) == Some(TOKENIZER_FILE);
    match measure(resolver, task, lacks_tokenizer) {
        Ok(Some(footprint)) => report.footprint = Some(footprint),
        Err(ModelError::HubUnavailable { .. }) => {}
        Ok(None) | Err(_) => return,
    }
    report.needs_runtime = Some(format!("the built-in engine cannot run the model: {lack}"));
}

/// Whether the engine would refuse the model at `path`, which a runtime's server has loaded.
pub fn cannot_run(path: &Path) -> bool {
    let refusal = Outline::read(path).err();
    matches!(
        refusal,
        Some(LoadError::Unsupported(_) | LoadError::Missing { .. })
    )
}

fn missing_file(error: &ModelError) -> Option<&str> {
    match error {
        ModelError::UnsupportedFormat(file) => Some(file),
        ModelError::Load(LoadError::Missing { file }) => Some(file),
        _ => None,
    }
}

/// The size of the files that a runtime would be given. `None` if it could not use them either.
fn measure(
    resolver: &mut Resolver,
    task: &Task,
    lacks_tokenizer: bool,
) -> Result<Option<Footprint>, ModelError> {
    let versions = resolver.resolve(task, Part::Whole)?;
    let mut files = versions.model.open(&task.cancel, &|_, _, _| {})?;
    if lacks_tokenizer && !has_other_tokenizer(&mut files)? {
        return Ok(None);
    }
    let architecture = Architecture::read(&mut files, &task.model.variant.uri)?;
    Ok(Some(Footprint {
        weight_bytes: files.size_bytes()?,
        heads: architecture.heads,
        kv_bytes_per_token: architecture.kv_cache.map_or(0, |it| it.full_bytes),
        max_context_length: (architecture.kv_cache).map_or(0, |it| it.max_context_length),
        ..Footprint::default().sized(task.model.sizing)
    }))
}

fn has_other_tokenizer(files: &mut Files) -> Result<bool, ModelError> {
    files.inspect(
        |path| Ok(OTHER_TOKENIZERS.iter().any(|name| path.join(name).exists())),
        |fetch| {
            Ok(OTHER_TOKENIZERS
                .iter()
                .any(|name| fetch.required(name).is_ok()))
        },
    )
}
