//! A model answers the same after it rests, is parked, or sees the GPU's memory run out.

use std::path::Path;

use anyhow::{Result, ensure};
use warmset_engine::{Device, DeviceError, Engine, LoadError, Outline};

use crate::speed::timed;
use crate::{answer, cases};

pub fn run(device: &Device, model: &Path) -> Result<()> {
    // Long enough for a graph to be recorded, which must not outlive the buffers that it names.
    let request = [cases::fixed_length(cases::prompt(1, 5), 8)];
    let mut engine = Engine::load(device, model)?;
    let expected = answer(&mut engine, &request)?;
    let check = |engine: &mut Engine, when: &str| -> Result<()> {
        ensure!(
            answer(engine, &request)? == expected,
            "the answer changed {when}"
        );
        println!("  ok  the answer is the same {when}");
        Ok(())
    };

    engine.rest();
    let ((), seconds) = timed(|| Ok(engine.wake()?))?;
    check(
        &mut engine,
        &format!("after a rest (woken in {seconds:.3} s)"),
    )?;

    let ((), seconds) = timed(|| Ok(engine.park()?))?;
    let (parked, weights) = (
        engine.parked_bytes(),
        device.footprint(&Outline::of_folder(model)?).weight_bytes,
    );
    ensure!(
        parked <= weights && parked > weights / 100 * 99,
        "{parked} of {weights} bytes are parked"
    );
    println!("  ok  {} MiB were parked in {seconds:.3} s", parked >> 20);

    let (others, refusal) = fill(device, model)?;
    println!(
        "  ok  after {} more copies, the next was refused: {refusal}",
        others.len()
    );
    ensure!(
        matches!(engine.wake(), Err(DeviceError::OutOfMemory { .. })),
        "it woke on a full GPU"
    );
    ensure!(
        engine.parked_bytes() == parked,
        "a failed wake lost the parked weights"
    );
    for mut other in others.into_iter().take(1) {
        check(&mut other, "on a full GPU")?;
    }

    let ((), seconds) = timed(|| Ok(engine.wake()?))?;
    check(
        &mut engine,
        &format!("after parking (woken in {seconds:.3} s)"),
    )
}

/// Loads copies of the model until one is refused.
fn fill(device: &Device, model: &Path) -> Result<(Vec<Engine>, DeviceError)> {
    let mut copies = Vec::new();
    loop {
        match Engine::load(device, model) {
            Ok(engine) => copies.push(engine),
            Err(LoadError::Device(refusal @ DeviceError::OutOfMemory { .. })) => {
                return Ok((copies, refusal));
            }
            Err(other) => return Err(other.into()),
        }
    }
}
