//! Running out of GPU memory is an error that leaves the process whole.

use std::path::Path;

use anyhow::{Result, ensure};
use warmset_engine::{Device, DeviceError, Engine, LoadError};

use crate::{answer, cases};

pub fn run(device: &Device, model: &Path) -> Result<()> {
    let request = [cases::fixed_length(cases::prompt(1, 5), 3)];
    let mut first = Engine::load(device, model)?;
    let before = answer(&mut first, &request)?;

    let mut others = Vec::new();
    let refusal = loop {
        match Engine::load(device, model) {
            Ok(engine) => others.push(engine),
            Err(LoadError::Device(refusal @ DeviceError::OutOfMemory { .. })) => break refusal,
            Err(other) => return Err(other.into()),
        }
    };
    println!(
        "  ok  copy {} of the model was refused: {refusal}",
        others.len() + 2
    );
    ensure!(
        answer(&mut first, &request)? == before,
        "the first copy's answer changed"
    );

    drop((first, others));
    let again = answer(&mut Engine::load(device, model)?, &request)?;
    ensure!(again == before, "a fresh copy's answer differs");
    println!("  ok  the first copy still answered, and so did one loaded after all were freed");
    Ok(())
}
