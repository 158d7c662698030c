//! What the plugin relies on in a namespace's cache. The rest of its layout is the worker's own.
//!
//! ```text
//! <cache>/v1/<org>/<name>/                  a repository: the plugin removes it whole or not at all
//! <cache>/v1/<org>/<name>/refs/<revision>   holds the commit of a revision that was fetched whole
//! <cache>/v1/<org>/<name>+<file>/           a GGUF file of a repository is one of its own
//! <cache>/v1/s3:/<name>/uri                 for a model from a bucket, holds its URI
//! <cache>/compiled/<runtime digest>/        what a runtime's servers compile: also removed whole
//! ```
//!
//! A worker holds a shared `flock` on a repository's folder while it fetches the model or has it in
//! memory, and sets the folder's modification time at each use. The plugin moves a folder away only
//! under an exclusive lock, so a worker that has got its lock checks that the folder is still there.
//! It treats a runtime's folder in the same way, for as long as one of that runtime's servers runs.

use warmset_core::{HubModel, ModelUri};

/// The folder that holds the repositories, named for the version of this layout.
pub const MODELS_FOLDER: &str = "v1";

/// The folder that holds a compile cache for each runtime.
pub const COMPILED_FOLDER: &str = "compiled";

/// The folder in a repository that has a file for each revision.
pub const REFERENCES_FOLDER: &str = "refs";

/// In place of an organisation, for models from buckets. No organisation's name holds a ':'.
pub const BUCKETS_ORG: &str = "s3:";

/// The file that names the model in a repository of [`BUCKETS_ORG`].
pub const URI_FILE: &str = "uri";

/// The name of a model's folder within its organisation's. No part of a path holds a '+'.
pub fn repository_name(model: &HubModel) -> String {
    match model.file() {
        Some(file) => format!("{}+{}", model.name(), file.replace('/', "+")),
        None => model.name().to_owned(),
    }
}

/// The name of a revision's file. No revision holds a '+', so two never share one.
pub fn reference_name(revision: &str) -> String {
    revision.replace('/', "+")
}

/// The model that a revision's file stands for, if these are names that a worker gives.
pub fn referenced_model(org: &str, name: &str, reference_name: &str) -> Option<ModelUri> {
    let name = name.replace('+', "/");
    let plain: ModelUri = format!("hf://{org}/{name}").parse().ok()?;
    if matches!(&plain, ModelUri::Hub(model) if model.revision() == reference_name) {
        return Some(plain);
    }
    let revision = reference_name.replace('+', "/");
    format!("{plain}@{revision}").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revisions_file_names_its_model() {
        for (uri, revision) in [
            ("hf://a/b", "main"),
            ("hf://a/b@v1", "v1"),
            ("hf://a/b@refs/pr/1", "refs/pr/1"),
        ] {
            let uri: ModelUri = uri.parse().unwrap();
            let file = reference_name(revision);
            assert_eq!(referenced_model("a", "b", &file), Some(uri));
        }
        assert_eq!(referenced_model("a", "b", ".tmp1234"), None);
    }

    #[test]
    fn a_gguf_files_folder_names_it() {
        for (uri, folder) in [
            ("hf://a/b/c.gguf@v1", "b+c.gguf"),
            ("hf://a/b/Q8_0/c.gguf@v1", "b+Q8_0+c.gguf"),
        ] {
            let uri: ModelUri = uri.parse().unwrap();
            let ModelUri::Hub(model) = &uri else {
                panic!("{uri} is on the hub");
            };
            assert_eq!(repository_name(model), folder);
            assert_eq!(referenced_model("a", folder, "v1"), Some(uri));
        }
    }
}
