//! Embeddings: `warmset-worker batch` against sentence-transformers, on the same texts and threads.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use warmset_bench_report::{Report, Table};

use super::cpu::Options;
use super::figures::{median, number};
use super::python::Python;
use super::standalone_worker::{Answered, PROSE, StandaloneWorker};
use crate::progress;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const FILES: [&str; 8] = [
    "1_Pooling/config.json",
    "config.json",
    "model.safetensors",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];
const ROUNDS: usize = 3;
const LEAST_COSINE: f64 = 0.999;

/// The peer tries each in the first round, and keeps its fastest.
const BATCH_SIZES: [u32; 5] = [8, 16, 32, 64, 128];

/// The ways in which `embed_peer.py` runs the peer.
const WAYS: [&str; 2] = ["as installed", "with oneDNN's products"];

const QUERY_WORDS: RangeInclusive<usize> = 3..=14;
const SENTENCE_WORDS: RangeInclusive<usize> = 15..=60;
/// The longest stay within the model's 256 tokens.
const PASSAGE_WORDS: RangeInclusive<usize> = 61..=190;

struct Corpus {
    name: &'static str,
    texts: usize,
    /// Each text takes its length from one of these.
    words: &'static [RangeInclusive<usize>],
}

const CORPORA: [Corpus; 3] = [
    Corpus {
        name: "queries",
        texts: 5000,
        words: &[QUERY_WORDS],
    },
    Corpus {
        name: "mixed lengths",
        texts: 1000,
        words: &[QUERY_WORDS, SENTENCE_WORDS, PASSAGE_WORDS],
    },
    Corpus {
        name: "passages",
        texts: 500,
        words: &[PASSAGE_WORDS],
    },
];

impl Corpus {
    /// Stretches of prose, the same in every run.
    fn texts(&self, count: Option<NonZeroUsize>) -> Vec<String> {
        let prose: Vec<_> = PROSE.split_whitespace().collect();
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let text = |_| {
            let lengths = self.words.choose(&mut rng).expect("none is empty");
            let words = rng.random_range(lengths.clone());
            prose[rng.random_range(0..prose.len() - words)..][..words].join(" ")
        };
        let count = count.map_or(self.texts, NonZeroUsize::get);
        (0..count).map(text).collect()
    }
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let python = Python::fetch()?;
    let comparison = Comparison {
        model: python.model(MODEL, &FILES)?,
        worker: StandaloneWorker::new(options, "embed")?,
        python,
    };
    let columns = [
        "Warmset",
        "sentence-transformers",
        "ratio",
        "its batch size",
        "tokens a text",
    ];
    let mut tables =
        WAYS.map(|way| Table::new(format!("texts a second; the peer {way}"), &columns));
    let (mut peer, mut farthest) = (String::new(), 0.0_f64);
    for corpus in &CORPORA {
        let texts = corpus.texts(options.count);
        let rounds = progress::silent_step(&format!("Embedding {}", corpus.name), || {
            comparison.run(&texts, options.rounds.map_or(ROUNDS, NonZeroUsize::get))
        })?;
        let count = f64::from(u32::try_from(texts.len())?);
        let speed =
            |seconds: &dyn Fn(&Round) -> f64| count / median(rounds.iter().map(seconds).collect());
        let (ours, first) = (speed(&|round| round.our_seconds), &rounds[0]);
        for (way, table) in tables.iter_mut().enumerate() {
            let theirs = speed(&|round| round.their_seconds[way]);
            let (batch_size, tokens) = (first.batch_sizes[way], first.tokens / count);
            table.row(
                corpus.name,
                &[ours, theirs, ours / theirs, batch_size, tokens],
            );
        }
        farthest = farthest.max(1.0 - first.least_cosine);
        peer.clone_from(&first.peer);
    }
    let setting = format!(
        "{MODEL} in F32 on {} threads, against {peer}. Warmset's time is its whole process, from \
         one text a line to the published file. The peer's is `encode` alone, warmed up and at its \
         fastest batch size. No two vectors' cosine is under 1 by more than {farthest:.0e}",
        comparison.worker.threads
    );
    let tables = tables.into();
    Ok(Report { setting, tables })
}

struct Comparison {
    worker: StandaloneWorker,
    python: Python,
    model: PathBuf,
}

struct Round {
    our_seconds: f64,
    their_seconds: Vec<f64>,
    tokens: f64,
    least_cosine: f64,
    batch_sizes: Vec<f64>,
    peer: String,
}

impl Comparison {
    /// The sides take turns, so that a noisy moment falls on both.
    fn run(&self, texts: &[String], rounds: usize) -> Result<Vec<Round>> {
        let bodies: Vec<_> = texts.iter().map(|text| json!({"input": text})).collect();
        let mut question = json!({
            "model": self.model,
            "threads": self.worker.threads,
            "texts": texts,
            "batchSizes": WAYS.map(|_| BATCH_SIZES),
        });
        let round = |_| {
            let ours = self.worker.answer(&self.model, "/v1/embeddings", &bodies)?;
            let theirs = (self.python).ask("embed_peer.py", &question, &self.worker.folder)?;
            let ways = theirs["ways"]
                .as_array()
                .context("the peer gave no times")?;
            question["batchSizes"] = ways.iter().map(|way| json!([way["batchSize"]])).collect();
            let each = |figure: &dyn Fn(&Value) -> Result<f64>| {
                ways.iter().map(figure).collect::<Result<Vec<_>>>()
            };
            let cosines = each(&|way| compare(&ours, way))?;
            Ok(Round {
                our_seconds: ours.seconds,
                their_seconds: each(&|way| number(way, "/seconds"))?,
                tokens: ours.usage("prompt_tokens")?,
                least_cosine: cosines.into_iter().fold(1.0, f64::min),
                batch_sizes: each(&|way| number(way, "/batchSize"))?,
                peer: theirs["peer"].as_str().unwrap_or_default().to_owned(),
            })
        };
        (0..rounds).map(round).collect()
    }
}

/// The least cosine between the sides' vectors for one text. Fails if they disagree.
fn compare(ours: &Answered, theirs: &Value) -> Result<f64> {
    let vector = |value: &Value| {
        serde_json::from_value::<Vec<f64>>(value.clone()).context("a side gave no vector")
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut least = 1.0_f64;
    for (text, reply) in ours.replies.iter().enumerate() {
        let a = vector(&reply["data"][0]["embedding"])?;
        let b = vector(&theirs["vectors"][text])?;
        let cosine = dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt();
        ensure!(
            cosine >= LEAST_COSINE,
            "the sides' vectors for text {text} have a cosine of {cosine}"
        );
        least = least.min(cosine);
    }
    Ok(least)
}
