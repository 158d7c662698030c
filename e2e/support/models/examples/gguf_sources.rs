//! Writes the models that `gguf/make.py` converts, each to a folder in the current one.

use std::io;
use std::path::Path;

use warmset_test_models::gguf;

fn main() -> io::Result<()> {
    (gguf::models().iter()).try_for_each(|(name, model)| model.write(Path::new(name)))?;
    (gguf::families().iter()).try_for_each(|(name, model)| model.write(Path::new(name)))
}
