//! Writes the models that `families/make.py` runs, each to a folder in the current one.

use std::io;
use std::path::Path;

use warmset_test_models::Family;

fn main() -> io::Result<()> {
    Family::all().try_for_each(|family| family.write(Path::new(family.name())))
}
