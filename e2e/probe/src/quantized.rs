//! A GPU holds each quantised format in as little memory as it says, and answers as the CPU does.

use std::fs;

use anyhow::{Context, Result, ensure};
use warmset_engine::{Device, Engine, Outline, Quantization, Request, Source};
use warmset_test_models::{SeededLlama, Shape};

use crate::agree::{Expected, compare};
use crate::{answer, cases};

/// It has a matrix of each format, also side by side in one product.
const EVERY_TYPE: &[u8] = include_bytes!("../../support/models/gguf/every-type.gguf");

/// The CPU rounds what it multiplies by a quantised matrix to eight bits, and a GPU to F16.
const TOLERANCE: f32 = 0.4;

/// A GPU with one multiprocessor takes its MLP's matrices in several slices.
const WIDE: Shape = Shape {
    layers: 1,
    intermediate: 1408,
    ..Shape::TINY
};

/// Its last matrix is not whole blocks, so it stays in floats.
const ODD: Shape = Shape {
    layers: 1,
    intermediate: 72,
    ..Shape::TINY
};

/// Their prompts' steps have many rows, some and few.
const BATCHES: [&[usize]; 3] = [&[1, 2, 3, 4, 5, 6, 7, 8, 35], &[20, 4], &[3]];

pub fn run(device: &Device, cpu: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [every_type, wide, odd] = ["all.gguf", "wide", "odd"].map(|name| folder.path().join(name));
    fs::write(&every_type, EVERY_TYPE)?;
    SeededLlama::new(WIDE).write(&wide)?;
    SeededLlama::new(ODD).write(&odd)?;
    println!("{device}: the largest gap in log-probability, against the CPU");
    for (path, quantization) in [
        (&every_type, None),
        (&wide, Some(Quantization::Q8_0)),
        (&odd, Some(Quantization::Q4_0)),
    ] {
        let source = Source {
            quantization,
            ..path.into()
        };
        let formats = Outline::read(source)?.format_names().join(" ");
        let gap = check(device, cpu, source).context(formats.clone())?;
        println!("  ok  {gap:.4}  {formats}");
    }
    Ok(())
}

fn check(device: &Device, cpu: &Device, source: Source) -> Result<f32> {
    let footprint = device.footprint(&Outline::read(source)?);
    let mut engine = Engine::load_at_rest(device, source, &|| {})?;
    let resting_bytes = engine.resident_bytes();
    engine.park()?;
    let matrix_bytes = engine.parked_bytes();
    // The footprint counts the driver's rounding too, which at most doubles an allocation.
    ensure!(
        (matrix_bytes..2 * resting_bytes).contains(&footprint.weight_bytes),
        "its matrices take {matrix_bytes} bytes, in a footprint of {}",
        footprint.weight_bytes
    );

    let mut on_cpu = Engine::load(cpu, source)?;
    let (mut answers, mut expected) = (Vec::new(), Vec::new());
    for lengths in BATCHES {
        let request = |(seed, &length)| Request {
            top_logprobs: Some(2),
            ..cases::fixed_length(cases::prompt(seed, length), 2)
        };
        let requests: Vec<_> = (0..).zip(lengths).map(request).collect();
        answers.extend(answer(&mut engine, &requests)?);
        expected.extend(answer(&mut on_cpu, &requests)?.iter().map(Expected::from));
    }
    compare(&answers, &expected, TOLERANCE)
}
