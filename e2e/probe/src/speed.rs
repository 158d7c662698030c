//! Times whole requests through the engine's public interface, sampling included.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;
use warmset_engine::{Device, DeviceError, Engine};

use crate::{answer, cases};

#[derive(clap::Args)]
pub struct Options {
    model: PathBuf,
    /// Each is SEQUENCESxPROMPT+ANSWER, in tokens: for example 16x32+64
    #[arg(required = true)]
    workloads: Vec<Workload>,
    /// The median of this many runs is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
}

#[derive(Clone, Copy)]
struct Workload {
    sequences: u32,
    prompt: u32,
    answer: u32,
}

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Result<Vec<u32>, _> = text.split(['x', '+']).map(str::parse).collect();
        let [sequences, prompt, answer] = numbers?[..] else {
            bail!("write a workload as SEQUENCESxPROMPT+ANSWER");
        };
        Ok(Self {
            sequences,
            prompt,
            answer,
        })
    }
}

impl Options {
    pub fn run(self, open: impl FnOnce() -> Result<Device, DeviceError>) -> Result<()> {
        let (device, open_seconds) = timed(|| Ok(open()?))?;
        let (mut engine, load_seconds) = timed(|| Ok(Engine::load(&device, &self.model)?))?;
        answer(&mut engine, &[cases::fixed_length(cases::prompt(0, 16), 2)])?;

        let mut results = Vec::new();
        for &Workload {
            sequences,
            prompt,
            answer,
        } in &self.workloads
        {
            // The first token comes from the prompt's pass; `answer` more take a step each.
            let prefill_seconds = self.median_seconds(&mut engine, sequences, prompt, 1)?;
            let mut result = json!({
                "workload": format!("{sequences}x{prompt}+{answer}"),
                "prefillTokensPerSecond": f64::from(sequences * prompt) / prefill_seconds,
            });
            if answer > 0 {
                let seconds = self.median_seconds(&mut engine, sequences, prompt, 1 + answer)?;
                let rate = f64::from(sequences * answer) / (seconds - prefill_seconds);
                result["decodeTokensPerSecond"] = rate.into();
                result["seconds"] = seconds.into();
            }
            results.push(result);
        }
        let report = json!({
            "device": device.to_string(),
            "openSeconds": open_seconds,
            "loadSeconds": load_seconds,
            "workloads": results,
        });
        println!("{report}");
        Ok(())
    }

    fn median_seconds(
        &self,
        engine: &mut Engine,
        sequences: u32,
        prompt: u32,
        tokens: u32,
    ) -> Result<f64> {
        let request =
            |seed| cases::fixed_length(cases::prompt(seed, prompt as usize), tokens as usize);
        let requests: Vec<_> = (0..sequences).map(request).collect();
        let runs = (0..self.repeats).map(|_| Ok(timed(|| answer(engine, &requests))?.1));
        let mut seconds = runs.collect::<Result<Vec<f64>>>()?;
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[seconds.len() / 2])
    }
}

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let started = Instant::now();
    Ok((work()?, started.elapsed().as_secs_f64()))
}
