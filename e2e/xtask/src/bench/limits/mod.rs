//! The memory and time that the most demanding lines take, over those of an ordinary line.

mod case;
mod requests;
mod schemas;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use warmset_bench_report::{Report, Table};

use self::case::chat;
use super::cpu::Options;
use super::peak::{self, Ended};
use super::standalone_worker::{CHAT, StandaloneWorker};
use crate::process::{Run, cmd};
use crate::{interrupt, paths, progress};

const MAX_ADDED_BYTES: u64 = 512 << 20;
const MAX_REFUSAL_TIME: Duration = Duration::from_secs(10);
/// A worker that passes one of these is killed, so that a failure does not take the machine.
const CAP_BYTES: u64 = 2 << 30;
const CAP_TIME: Duration = Duration::from_mins(2);
const CONTEXT_LENGTH: u32 = 131_072;

pub(super) fn run(options: &Options, as_json: bool) -> Result<()> {
    let worker = StandaloneWorker::new(options, "limits")?;
    let model = write_model(options)?;
    let (ordinary, refused) = answer(&worker, &model, Vec::new())?;
    ensure!(
        refused == Some(0),
        "an ordinary line failed\n{}",
        ordinary.stderr
    );

    let mut table = Table::new("case", &["lines", "refused", "added MiB", "added seconds"]);
    let mut faults = Vec::new();
    for (name, bodies) in requests::cases().into_iter().chain(schemas::cases()) {
        interrupt::check()?;
        let lines = u32::try_from(bodies.len())?;
        let (ended, refused) = progress::silent_step(name, || answer(&worker, &model, bodies))?;
        let bytes = ended.peak_bytes.saturating_sub(ordinary.peak_bytes);
        let time = ended.time.saturating_sub(ordinary.time);
        let count = refused.map_or(f64::NAN, f64::from);
        table.row(
            name,
            &[lines.into(), count, peak::mib(bytes), time.as_secs_f64()],
        );
        if bytes > MAX_ADDED_BYTES {
            faults.push(format!(
                "{name}: it adds more than {} MiB",
                MAX_ADDED_BYTES >> 20
            ));
        }
        match refused {
            None => faults.push(format!("{name}: no output, and {}", ended.status)),
            Some(1..) if time > MAX_REFUSAL_TIME * lines => {
                faults.push(format!(
                    "{name}: it takes more than {MAX_REFUSAL_TIME:?} to refuse"
                ));
            }
            Some(_) => {}
        }
    }
    let setting = format!(
        "warmset-worker batch on {} threads, with a small seeded model and a context of \
         {CONTEXT_LENGTH} tokens. Figures are over those of one ordinary line, which takes {:.0} MiB",
        worker.threads,
        peak::mib(ordinary.peak_bytes)
    );
    let tables = vec![table];
    Report { setting, tables }.print(as_json);
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// The model is small, so that what is measured is the line.
fn write_model(options: &Options) -> Result<PathBuf> {
    let folder = paths::work("bench-limits-model");
    paths::empty(&folder)?;
    cmd!(
        options.binary("warmset-probe")?,
        "write-model",
        "tiny",
        &folder
    )
    .quietly()?;
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
    config["max_position_embeddings"] = CONTEXT_LENGTH.into();
    fs::write(path, config.to_string())?;
    Ok(folder)
}

/// Runs `bodies` and then an ordinary line. The count of refused lines is `None` if the worker
/// wrote no output.
fn answer(
    worker: &StandaloneWorker,
    model: &Path,
    mut bodies: Vec<Value>,
) -> Result<(Ended, Option<u32>)> {
    bodies.push(chat("Hello"));
    let mut command = worker.batch(model, CHAT, &bodies)?;
    let ended = peak::run_capped(&mut command, CAP_BYTES, CAP_TIME)?;
    let Ok(output) = fs::read_to_string(worker.folder.join("out.jsonl")) else {
        return Ok((ended, None));
    };
    let is_refused =
        |line| Ok(serde_json::from_str::<Value>(line)?["response"]["status_code"] != 200);
    let refused: Vec<_> = output.lines().map(is_refused).collect::<Result<_>>()?;
    ensure!(refused.len() == bodies.len(), "some lines are missing");
    let last = refused.last().context("the output is empty")?;
    ensure!(!last, "the ordinary line was refused");
    let count = refused.into_iter().map(u32::from).sum();
    Ok((ended, Some(count)))
}
