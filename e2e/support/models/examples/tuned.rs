//! Writes what `tuned/make.py` runs, in a folder for each family within the current one.

use std::path::Path;
use std::{fs, io};

use warmset_test_models::tuned;

fn main() -> io::Result<()> {
    for (family, adapter) in tuned::adapters() {
        let folder = Path::new(family.name());
        family.write(&folder.join("base"))?;
        adapter.write(&folder.join("adapter"))?;
    }
    for family in tuned::BLENDED {
        let folder = Path::new(family.name());
        family.write(&folder.join("base"))?;
        family.seeded(1).write(&folder.join("other"))?;
        fs::write(folder.join("alpha"), tuned::ALPHA.to_string())?;
    }
    Ok(())
}
