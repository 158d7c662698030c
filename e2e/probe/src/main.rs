//! Checks and times the engine on a device. It needs no network, and makes its own models.

mod agree;
mod ballast;
mod bandwidth;
mod cases;
mod copies;
mod families;
mod footprint;
mod logits_processors;
mod memory;
mod oom;
mod overflow;
mod paths;
mod perplexity;
mod quantized;
mod speed;
mod steady;
mod weights;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use warmset_engine::{Completion, Device, Engine, Quantization, Request, Source, default_threads};
use warmset_test_models::{Dtype, SeededLlama, Shape};

use crate::cases::Case;

#[derive(Parser)]
#[command(about)]
struct Options {
    /// The GPU's ordinal; without it, the CPU
    #[arg(long, global = true)]
    gpu: Option<usize>,
    #[arg(long, global = true, default_value_t = default_threads())]
    threads: NonZeroUsize,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compares answers with transformers' stored ones, and a GPU's with the CPU's
    Agree {
        /// Adds a model that is too large for emulation
        #[arg(long)]
        large: bool,
        /// Only the models whose names hold this
        #[arg(default_value = "")]
        filter: String,
    },
    /// Measures how fast the threads read host memory, and prints JSON
    Bandwidth {
        /// How much to read at each pass: the size of a model's weights
        bytes: NonZeroU32,
    },
    /// Times the driver's own copies, within the GPU and to it, and prints JSON
    Copies,
    /// Compares each architecture's scores, answers and embeddings with transformers' stored ones
    Families {
        /// Only these, each as FAMILY:FORMAT, such as qwen2:bf16
        names: Vec<String>,
    },
    /// Compares the GPU memory that a model takes with what `warmset-worker inspect --json` said
    Footprint {
        model: PathBuf,
        verdict: PathBuf,
        #[arg(long)]
        quantization: Option<Quantization>,
    },
    /// Makes the GPU run out of memory, and checks each stage of the recovery
    Oom { model: PathBuf },
    /// Checks that activations beyond the range of F16 give the right answer or an error
    Overflow,
    /// Rests and parks a model, and checks that the answer stays the same
    Memory { model: PathBuf },
    /// Scores windows of tokens, and prints JSON
    Perplexity(perplexity::Options),
    /// Runs a model's self-test, and fails if a fast path is broken
    Paths { model: PathBuf },
    /// Compares a GPU's answers from each quantised format with the CPU's
    Quantized,
    /// Checks that steps allocate nothing on the host, with a batch that shrinks
    Steady { model: PathBuf },
    /// Checks penalties, biases, top-k, min-p and JSON masks on the device against the host's
    LogitsProcessors { model: PathBuf },
    /// Times prefill and decode, and prints JSON
    Speed(speed::Options),
    /// Prints each GPU's UUID as CUDA gives it
    Uuids,
    /// Compares a GPU's answers with an adapter, and with a blend put in place, with the CPU's
    Weights,
    /// Writes the models and prompts that reference.py answers
    WriteCases { folder: PathBuf },
    /// Writes seeded weights in a real model's shape
    WriteModel {
        size: Size,
        folder: PathBuf,
        #[arg(long, default_value = "bf16")]
        dtype: Precision,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Size {
    Tiny,
    #[value(name = "1b")]
    Llama1b,
    #[value(name = "8b")]
    Llama8b,
}

fn main() -> Result<()> {
    let Options {
        gpu,
        threads,
        command,
    } = Options::parse();
    (tracing_subscriber::fmt().with_writer(std::io::stderr))
        .without_time()
        .with_ansi(false)
        .init();
    let cpu = Device::cpu(threads);
    let open = || gpu.map_or_else(|| Ok(cpu.clone()), Device::cuda);
    let open_gpu = || Device::cuda(gpu.unwrap_or(0));
    match command {
        Command::Agree { large, filter } => {
            let is_chosen = |case: &Case| (large || !case.large) && case.name.contains(&filter);
            let device = open()?;
            agree::run(&device, gpu.map(|_| &cpu), is_chosen)?;
            paths::check(&device)?;
        }
        Command::Copies => {
            let copies = copies::measure(&open_gpu()?)?;
            println!("{}", serde_json::to_string(&copies)?);
        }
        Command::Families { names } => {
            let device = open()?;
            families::run(&device, &names)?;
            paths::check(&device)?;
        }
        Command::Overflow => {
            let device = open()?;
            overflow::run(&device)?;
            paths::check(&device)?;
        }
        Command::Weights => {
            let device = open_gpu()?;
            weights::run(&device, &cpu)?;
            paths::check(&device)?;
        }
        Command::Paths { model } => paths::run(&open_gpu()?, &model)?,
        Command::Quantized => {
            let device = open_gpu()?;
            quantized::run(&device, &cpu)?;
            paths::check(&device)?;
        }
        Command::Steady { model } => steady::run(&open()?, &model)?,
        Command::LogitsProcessors { model } => logits_processors::run(&open()?, &model)?,
        Command::Memory { model } => memory::run(&open_gpu()?, &model)?,
        Command::Footprint {
            model,
            verdict,
            quantization,
        } => {
            let path = &model;
            footprint::run(
                &open_gpu()?,
                Source {
                    quantization,
                    ..path.into()
                },
                &verdict,
            )?;
        }
        Command::Oom { model } => oom::run(&open_gpu()?, &model)?,
        Command::Bandwidth { bytes } => bandwidth::run(threads, bytes)?,
        Command::Perplexity(options) => options.run(&open()?)?,
        Command::Speed(options) => options.run(open)?,
        Command::Uuids => println!("{}", Device::cuda_uuids()?.join("\n")),
        Command::WriteCases { folder } => cases::write_all(&folder)?,
        Command::WriteModel {
            size,
            folder,
            dtype,
        } => {
            let dtype = match dtype {
                Precision::Bf16 => Dtype::Bf16,
                Precision::F16 => Dtype::F16,
                Precision::F32 => Dtype::F32,
            };
            let shape = match size {
                Size::Tiny => Shape::TINY,
                Size::Llama1b => Shape::LLAMA_1B,
                Size::Llama8b => Shape::LLAMA_8B,
            };
            SeededLlama::new(shape)
                .dtype(dtype)
                .shards(shape.layers / 2)
                .write(&folder)?;
        }
    }
    Ok(())
}

/// Runs the requests as one batch. The answers are in the requests' order.
fn answer(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Completion>> {
    for (id, request) in (0..).zip(requests) {
        engine.submit(id, request.clone())?;
    }
    let mut answers = Vec::new();
    while !engine.is_idle() {
        answers.extend(engine.step()?);
    }
    answers.sort_by_key(|answer| answer.id);
    Ok(answers)
}
