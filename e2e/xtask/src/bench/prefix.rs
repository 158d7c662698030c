//! Short questions behind one long instruction: `warmset-worker batch` against llama-server.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use warmset_bench_report::{Report, Table};

use super::cpu::{Format, Options, Size};
use super::figures::{median, number};
use super::llama_cpp::{self, LlamaCpp, SETTINGS};
use super::llama_server::LlamaServer;
use super::peak;
use super::standalone_worker::{CHAT, PROSE, StandaloneWorker};
use crate::{paths, progress};

const QUESTIONS: usize = 500;
const ANSWER_TOKENS: u32 = 16;
/// Each slot computes the instruction once, so more are not always faster. On two cores 8 were the
/// fastest of 4 to 32.
const SLOTS: usize = 8;
/// The least that holds a request, since llama-server rounds it up to a multiple of 256.
const SLOT_TOKENS: usize = 768;
const START_ROUNDS: usize = 9;
/// Each of llama-server's settings is tried on this many questions, and the fastest runs the batch.
const TRIAL_QUESTIONS: usize = 48;

const THINGS: [&str; 7] = [
    "tent",
    "stove",
    "rucksack",
    "sleeping bag",
    "lantern",
    "rain jacket",
    "water filter",
];
const TROUBLES: [&str; 5] = [
    "arrived broken. What now?",
    "is too small. Can I swap it?",
    "has not come. Where is it?",
    "was billed twice. Who can help?",
    "needs cleaning. How is that done?",
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let peer = LlamaCpp::fetch()?;
    let mut comparison = Comparison {
        worker: StandaloneWorker::new(options, "prefix")?,
        server: peer.program("llama-server")?,
        setting: SETTINGS[0],
        server_flags: &options.server_flags,
    };
    let count = options.count.map_or(QUESTIONS, NonZeroUsize::get);
    let slots = options.slots.map_or(SLOTS, NonZeroUsize::get);
    let rounds = options.rounds.map_or(1, NonZeroUsize::get);
    let batch = (0..count).map(|index| request(PROSE, index, ANSWER_TOKENS));
    let (batch, lone): (Vec<_>, _) = (batch.collect(), [request("Be brief.", 0, 1)]);

    let (mut tables, mut prompt_tokens) = (Vec::new(), 0.0);
    for variant in options.variants(&[Size::Small], &[Format::Q8_0]) {
        let model = peer.model(variant)?.gguf;
        progress::silent_step("Trying llama-server's settings", || {
            comparison.tune(&model, &batch[..TRIAL_QUESTIONS.min(count)], slots)
        })?;
        let starts = progress::silent_step(&format!("Starting {variant}"), || {
            comparison.run(&model, &lone, 1, START_ROUNDS)
        })?;
        let batches = progress::silent_step(&format!("Answering with {variant}"), || {
            comparison.run(&model, &batch, slots, rounds)
        })?;
        prompt_tokens = batches[0][0].tokens[0];
        let columns = ["Warmset", "llama-server", "ratio"];
        let mut flags = comparison.setting.to_vec();
        flags.extend(comparison.server_flags.iter().map(String::as_str));
        let mut table = Table::new(format!("{variant}, `{}`", flags.join(" ")), &columns);
        let mut row = |name, rounds: &[[Outcome; 2]], figure: fn(&Outcome) -> f64| {
            let side = |side: usize| median(rounds.iter().map(|r| figure(&r[side])).collect());
            table.row(name, &[side(0), side(1), side(1) / side(0)]);
        };
        row("the batch, s", &batches, |run| run.seconds);
        row("its peak memory, MiB", &batches, |run| run.peak_mib);
        row("process start to first token, s", &starts, |run| {
            run.seconds
        });
        tables.push(table);
    }
    let setting = format!(
        "{count} requests to SmolLM2 with {prompt_tokens} prompt tokens in all and {ANSWER_TOKENS} \
         in each answer, from the same GGUF file on {} threads. llama-server, from {}, has {slots} \
         slots that each keep their prompt. Times are from the process's start",
        comparison.worker.threads,
        llama_cpp::SOURCE
    );
    Ok(Report { setting, tables })
}

/// A question starts with its own number, so that only the instruction is shared.
fn request(instruction: &str, index: usize, answer_tokens: u32) -> Value {
    let (thing, trouble) = (
        THINGS[index % THINGS.len()],
        TROUBLES[index % TROUBLES.len()],
    );
    let question = format!("{}: my {thing} {trouble}", 1000 + index * 7919 % 9000);
    json!({
        "messages": [
            {"role": "system", "content": instruction.trim_end()},
            {"role": "user", "content": question},
        ],
        "max_tokens": answer_tokens,
        "ignore_eos": true,
        "temperature": 0,
    })
}

struct Comparison<'a> {
    worker: StandaloneWorker,
    server: PathBuf,
    setting: [&'static str; 3],
    server_flags: &'a [String],
}

struct Outcome {
    seconds: f64,
    peak_mib: f64,
    /// In all prompts, and in all answers.
    tokens: [f64; 2],
}

impl Outcome {
    fn new(seconds: f64, peak_bytes: u64, replies: &[Value]) -> Result<Self> {
        let total = |field| {
            replies
                .iter()
                .map(|reply| number(reply, field))
                .sum::<Result<f64>>()
        };
        Ok(Self {
            seconds,
            peak_mib: peak::mib(peak_bytes),
            tokens: [
                total("/usage/prompt_tokens")?,
                total("/usage/completion_tokens")?,
            ],
        })
    }
}

impl Comparison<'_> {
    fn tune(&mut self, model: &Path, requests: &[Value], slots: usize) -> Result<()> {
        paths::empty(&self.worker.folder)?;
        let mut fastest = (f64::INFINITY, self.setting);
        for setting in SETTINGS {
            self.setting = setting;
            let seconds = self.theirs(model, requests, slots)?.seconds;
            if seconds < fastest.0 {
                fastest = (seconds, setting);
            }
        }
        self.setting = fastest.1;
        Ok(())
    }

    fn run(
        &self,
        model: &Path,
        requests: &[Value],
        slots: usize,
        rounds: usize,
    ) -> Result<Vec<[Outcome; 2]>> {
        let round = |_| {
            let (ours, theirs) = (
                self.ours(model, requests)?,
                self.theirs(model, requests, slots)?,
            );
            let (our_tokens, their_tokens) = (ours.tokens, theirs.tokens);
            ensure!(
                our_tokens.iter().eq(&their_tokens),
                "the sides read and wrote {our_tokens:?} and {their_tokens:?} tokens"
            );
            Ok([ours, theirs])
        };
        (0..rounds).map(round).collect()
    }

    fn ours(&self, model: &Path, requests: &[Value]) -> Result<Outcome> {
        let answered = self.worker.answer(model, CHAT, requests)?;
        Outcome::new(answered.seconds, answered.peak_bytes, &answered.replies)
    }

    /// Its time runs until the last reply has come.
    fn theirs(&self, model: &Path, requests: &[Value], slots: usize) -> Result<Outcome> {
        let StandaloneWorker {
            threads, folder, ..
        } = &self.worker;
        let mut command = Command::new(&self.server);
        command
            .args(["-t", threads, "-tb", threads, "-m"])
            .arg(model)
            .args([
                "-np",
                &slots.to_string(),
                "-c",
                &(slots * SLOT_TOKENS).to_string(),
            ])
            // Each slot keeps the instruction, so copies of slots in host memory would be pure cost.
            .args(["--cache-prompt", "--cache-ram", "0"])
            .args(["--no-warmup", "--fit", "off"])
            .args(self.setting)
            .args(self.server_flags);
        let started = Instant::now();
        let server = LlamaServer::start(&mut command, &folder.join("server.log"))?;
        // With requests queued, no slot waits for its client.
        let replies = server.answer(requests, slots + 2)?;
        let seconds = started.elapsed().as_secs_f64();
        let peak_bytes = peak::so_far(server.id()).context("llama-server has ended")?;
        Outcome::new(seconds, peak_bytes, &replies)
    }
}
