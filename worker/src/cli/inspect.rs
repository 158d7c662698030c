//! `warmset-worker inspect`: a model's footprint, and whether this machine admits it.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use warmset_core::{Revisions, Size, Workload};

use super::model::{PinnedModel, admit, judge};
use super::options::ModelOptions;
use crate::admission::Verdict;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    model: ModelOptions,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

struct Inspection<'a> {
    options: &'a ModelOptions,
    revisions: Revisions,
    workload: Workload,
    weight_types: Vec<&'static str>,
    adapter_bytes: u64,
    device: String,
    verdict: Verdict,
}

/// If the model is refused, that is the command's error once the terms are printed.
pub fn run(
    Options {
        model: options,
        json,
    }: &Options,
) -> Result<()> {
    let (pinned, device) = (PinnedModel::new(options)?, options.open_device()?);
    let cannot_inspect = || format!("cannot inspect {}", options.model);
    let measured = (pinned.measure(&device, &|_, _, _| {})).with_context(cannot_inspect)?;
    let inspection = Inspection {
        options,
        revisions: pinned.revisions(),
        workload: if measured.outline.is_encoder() {
            Workload::Embedding
        } else {
            Workload::LlmInference
        },
        weight_types: measured.outline.format_names(),
        adapter_bytes: (measured.adapter.as_ref()).map_or(0, |it| it.footprint.weight_bytes),
        device: device.to_string(),
        verdict: judge(&device, &measured).with_context(cannot_inspect)?,
    };
    let mut out = io::stdout().lock();
    if *json {
        writeln!(out, "{:#}", inspection.json())?;
    } else {
        for (label, text) in inspection.rows() {
            writeln!(out, "{label:<13}{}", text.replace(char::is_control, " "))?;
        }
    }
    admit(&inspection.verdict).map(drop)
}

impl Inspection<'_> {
    fn rows(&self) -> Vec<(&'static str, String)> {
        let (options, revisions, verdict) = (self.options, &self.revisions, &self.verdict);
        let mut rows = vec![
            ("model", options.model.to_string()),
            ("revision", revisions.model.clone()),
        ];
        if let (Some(other), Some(alpha), Some(revision)) =
            (&options.blend, options.blend_alpha, &revisions.blend)
        {
            rows.push(("blend", format!("{alpha} of {other} at {revision}")));
        }
        if let (Some(adapter), Some(revision)) = (&options.adapter, &revisions.adapter) {
            let size = Size(self.adapter_bytes);
            rows.push(("adapter", format!("{adapter} at {revision}, {size}")));
        }
        let (tokens, most) = (
            verdict.capacity.context_length,
            verdict.footprint.max_context_length,
        );
        rows.extend([
            ("workload", self.workload.to_string()),
            ("weights", self.weight_types.join(", ")),
            ("device", self.device.clone()),
            ("context", format!("{tokens} of the model's {most} tokens")),
        ]);
        if let Some(supply) = verdict.gpu_supply() {
            let terms = verdict.footprint.terms_with(verdict.capacity.kv_tokens);
            rows.extend([("GPU memory", format!("needs {terms}")), ("", supply)]);
        }
        let outcome = match verdict.admit() {
            Ok(_) => "admitted".to_owned(),
            Err(refusal) => format!("refused: {}", refusal.reason),
        };
        rows.extend([
            ("host memory", format!("needs {}", verdict.host_terms())),
            ("", verdict.host_supply()),
            ("verdict", outcome),
        ]);
        rows
    }

    fn json(&self) -> Value {
        let (options, revisions, verdict) = (self.options, &self.revisions, &self.verdict);
        let (supply, refusal) = (&verdict.supply, verdict.admit().err());
        json!({
            "model": options.model.to_string(),
            "revision": revisions.model,
            "blend": options.blend.as_ref().map(|other| json!({
                "model": other.to_string(),
                "revision": revisions.blend,
                "alpha": options.blend_alpha,
            })),
            "adapter": options.adapter.as_ref().map(|adapter| json!({
                "model": adapter.to_string(),
                "revision": revisions.adapter,
                "weightBytes": self.adapter_bytes,
            })),
            "workload": self.workload,
            "weightTypes": self.weight_types,
            "device": self.device,
            "admitted": refusal.is_none(),
            "refusal": refusal,
            "contextLength": verdict.capacity.context_length,
            "kvCacheTokens": verdict.capacity.kv_tokens,
            "footprint": verdict.footprint,
            "gpu": supply.gpu.map(|gpu| json!({
                "needBytes": verdict.gpu_need_bytes(),
                "allowedBytes": supply.gpu_usable_bytes(),
                "totalBytes": gpu.total_bytes,
            })),
            "host": {
                "needBytes": verdict.host_need_bytes(),
                "allowedBytes": supply.host_allowed_bytes(),
                "memoryBytes": supply.host.as_ref().map(|host| host.bytes),
            },
        })
    }
}
