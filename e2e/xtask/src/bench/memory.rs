//! What admission says that a model needs, against what the worker then takes.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use warmset_bench_report::{Report, Table};

use super::peak;
use crate::process::{Run, cmd};
use crate::{paths, progress, release};

const REAL_MODELS: [&str; 2] = ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"];
const MOST_RATIO: f64 = 1.35;
const GPU_BYTES: u64 = 3 << 30;

/// As many as the CPU runs at once. Growing side by side, they fill its KV cache.
const SEQUENCES: u64 = 48;
/// Together the prompts fill a step, and so its buffers.
const PROMPT_TOKENS: usize = 6;

pub(super) fn run(as_json: bool) -> Result<()> {
    let [worker, probe, mocks] =
        release::build(["warmset-worker", "warmset-probe", "warmset-mocks"])?;
    let bench = Bench {
        worker,
        folder: paths::work("bench-memory"),
    };
    paths::empty(&bench.folder)?;
    cmd!(mocks, bench.folder.join("mocks")).run()?;
    let mut models = Vec::new();
    for dtype in ["bf16", "f16", "f32"] {
        let folder = bench.folder.join(dtype);
        cmd!(&probe, "write-model", "tiny", "--dtype", dtype, &folder).run()?;
        models.push((format!("seeded, {dtype}"), folder.into_os_string()));
    }
    models
        .extend(REAL_MODELS.map(|name| (name.into(), format!("hf://HuggingFaceTB/{name}").into())));

    let columns = ["need, MiB", "peak, MiB", "ratio"];
    let mut tables = ["host", "device"].map(|side| Table::new(side, &columns));
    let mut outliers = Vec::new();
    for (name, model) in &models {
        let figures = progress::silent_step(&format!("Measuring {name}"), || {
            // The device goes first, so that the host's peak is not that of a download.
            let device = bench.on_device(model)?;
            Ok([bench.on_host(model)?, device])
        })?;
        for (table, bytes) in tables.iter_mut().zip(figures) {
            let [need, peak] = bytes.map(peak::mib);
            table.row(name, &[need, peak, need / peak]);
            if !(1.0..=MOST_RATIO).contains(&(need / peak)) {
                outliers.push(name.as_str());
            }
        }
    }
    let setting = format!(
        "Each model as stored, with its KV cache full. The host's peak is the whole process's \
         resident memory; the device is the CUDA mock, with {} GiB",
        GPU_BYTES >> 30
    );
    let tables = tables.into();
    Report { setting, tables }.print(as_json);
    ensure!(
        outliers.is_empty(),
        "the need is not 1 to {MOST_RATIO} times the peak for: {}",
        outliers.join("; ")
    );
    Ok(())
}

struct Bench {
    worker: PathBuf,
    folder: PathBuf,
}

impl Bench {
    /// The need and the peak, in bytes.
    fn on_host(&self, model: &OsStr) -> Result<[u64; 2]> {
        let verdict = self.inspect(model, "cpu")?;
        let sequence_tokens = number(&verdict, "/kvCacheTokens")?.div_ceil(SEQUENCES);
        let mut batch = self.batch(model, "cpu", sequence_tokens - PROMPT_TOKENS as u64)?;
        let peak_bytes = peak::run(&mut batch)?;
        let output = fs::read_to_string(self.folder.join("out.jsonl"))?;
        let answered = output.matches(r#""finish_reason":"length""#).count();
        ensure!(
            answered as u64 == SEQUENCES,
            "only {answered} were answered"
        );
        Ok([number(&verdict, "/host/needBytes")?, peak_bytes])
    }

    /// A GPU's KV cache is allocated whole before the first step. Emulated steps of a real model
    /// would take hours, so the requests are too long to be run.
    fn on_device(&self, model: &OsStr) -> Result<[u64; 2]> {
        let need_bytes = number(&self.inspect(model, "cuda:0")?, "/gpu/needBytes")?;
        let peak = self.folder.join("peak");
        let mut batch = self.batch(model, "cuda:0", 1 << 20)?;
        fs::write(&peak, "")?;
        // With no line answered, its exit status says nothing.
        let stderr = batch.env("CUDA_MOCK_PEAK_FILE", &peak).output()?.stderr;
        let peak_bytes = (fs::read_to_string(peak)?.parse())
            .with_context(|| String::from_utf8_lossy(&stderr).into_owned())?;
        Ok([need_bytes, peak_bytes])
    }

    fn inspect(&self, model: &OsStr, device: &str) -> Result<Value> {
        let verdict = self.worker("inspect", model, device).arg("--json").read()?;
        Ok(serde_json::from_str(&verdict)?)
    }

    fn batch(&self, model: &OsStr, device: &str, max_tokens: u64) -> Result<Command> {
        let body = |id| json!({"prompt": vec![id; PROMPT_TOKENS], "max_tokens": max_tokens, "ignore_eos": true});
        let url = "/v1/completions";
        let line = |id: u64| json!({"custom_id": id.to_string(), "method": "POST", "url": url, "body": body(id)});
        let lines: Vec<_> = (0..SEQUENCES).map(|id| line(id).to_string()).collect();
        fs::write(self.folder.join("in.jsonl"), lines.join("\n"))?;
        let mut batch = self.worker("batch", model, device);
        batch.args(["--input=in.jsonl", "--output=out.jsonl"]);
        Ok(batch)
    }

    fn worker(&self, command: &str, model: &OsStr, device: &str) -> Command {
        let mut worker = Command::new(&self.worker);
        worker
            .args([command, "--device", device, "--model"])
            .arg(model)
            .current_dir(&self.folder)
            .env("WARMSET_CACHE_DIR", paths::work("bench-models"))
            .env("LD_LIBRARY_PATH", self.folder.join("mocks"))
            .env("CUDA_MOCK_MEMORY_BYTES", GPU_BYTES.to_string())
            .env_remove("NVIDIA_VISIBLE_DEVICES");
        worker
    }
}

fn number(verdict: &Value, pointer: &str) -> Result<u64> {
    let number = verdict.pointer(pointer).and_then(Value::as_u64);
    number.with_context(|| format!("no {pointer} in {verdict}"))
}
