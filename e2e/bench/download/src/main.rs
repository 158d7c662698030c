//! `cargo xtask bench download`: a model's download beside one stream and `huggingface_hub`, from
//! servers on loopback that limit each connection's speed.

mod client;
mod throttle;

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;
use warmset_bench_report::{Report, Table};
use warmset_core::ModelUri;
use warmset_test_hub::Hub;
use warmset_test_s3::{BUCKET, Keys, Server};

const MIB: u32 = 1 << 20;
/// Low enough that neither the processor nor the disk is the limit.
const MIB_PER_SECOND: u32 = 4;
const MODEL_MIB: u32 = 128;
const LARGER_MODEL_MIB: u32 = 1024;
/// As many as `huggingface_hub` fetches at once, which is its best case.
const SHARDS: u32 = 8;
const LEAST_SPEEDUP: f64 = 6.0;
/// How much more memory the larger model may take. The buffers of each of 16 connections grow to about
/// 1 MiB, and a short download ends before they have.
const MOST_GROWTH_MIB: f64 = 16.0;

#[derive(Parser)]
enum Arguments {
    /// Runs the benchmark, and fails if a target is missed
    Compare {
        /// A Python that has the hub's own client
        #[arg(long)]
        python: PathBuf,
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    Warmset { uri: ModelUri, folder: PathBuf },
    #[command(hide = true)]
    OneStream {
        uri: ModelUri,
        folder: PathBuf,
        names: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Arguments::parse() {
        Arguments::Compare { python, json } => compare(&python, json),
        Arguments::Warmset { uri, folder } => client::measure(|| client::warmset(&uri, folder)),
        Arguments::OneStream { uri, folder, names } => {
            client::measure(|| client::one_stream(&uri, &folder, &names).map(|()| folder))
        }
    }
}

struct Servers {
    /// Holds the hub's repositories.
    folder: TempDir,
    bucket: Server,
    environment: Vec<(&'static str, String)>,
}

/// Files of random bytes, on the hub and in the bucket.
struct Model {
    name: &'static str,
    files: Vec<String>,
}

struct Measured {
    seconds: f64,
    peak_mib: f64,
}

fn compare(python: &Path, as_json: bool) -> Result<()> {
    let servers = Servers::start()?;
    let single = servers.publish("single", 1, MODEL_MIB)?;
    let sharded = servers.publish("sharded", SHARDS, MODEL_MIB)?;
    let larger = servers.publish("larger", 1, LARGER_MODEL_MIB)?;
    let this = env::current_exe()?;
    let peer = Path::new(env!("CARGO_MANIFEST_DIR")).join("peer.py");
    let ours = |source, model| servers.time(Command::new(&this).arg("warmset"), source, model, &[]);

    let mut tables = Vec::new();
    let sizes = [MODEL_MIB, LARGER_MODEL_MIB].map(|mib| format!("one file of {mib} MiB"));
    let mut memory = Table::new("Warmset's peak memory, MiB", &sizes);
    let mut misses = Vec::new();
    let in_bucket = format!("s3://{BUCKET}");
    for (place, source) in [("the hub", "hf://bench"), ("a bucket", &in_bucket)] {
        let is_hub = source.starts_with("hf:");
        let mut columns = vec!["Warmset", "one stream", "ratio"];
        if is_hub {
            columns.extend(["huggingface_hub", "its ratio"]);
        }
        let mut times = Table::new(format!("seconds, from {place}"), &columns);
        let mut peaks = Vec::new();
        for model in [&single, &sharded] {
            eprintln!("Fetching the {} model from {place}", model.name);
            let Measured { seconds, peak_mib } = ours(source, model)?;
            let mut command = Command::new(&this);
            let stream = servers.time(command.arg("one-stream"), source, model, &model.files)?;
            let mut row = vec![seconds, stream.seconds, stream.seconds / seconds];
            if stream.seconds < LEAST_SPEEDUP * seconds {
                misses.push(format!("{LEAST_SPEEDUP} times one stream from {place}"));
            }
            if is_hub {
                let theirs = servers.time(Command::new(python).arg(&peer), source, model, &[])?;
                row.extend([theirs.seconds, theirs.seconds / seconds]);
                if theirs.seconds < seconds {
                    misses.push("the speed of huggingface_hub".to_owned());
                }
            }
            times.row(format!("files: {}", model.files.len()), &row);
            peaks.push(peak_mib);
        }
        let larger_mib = ours(source, &larger)?.peak_mib;
        if larger_mib > peaks[0] + MOST_GROWTH_MIB {
            misses.push(format!("flat memory from {place}"));
        }
        memory.row(format!("from {place}"), &[peaks[0], larger_mib]);
        tables.push(times);
    }
    tables.push(memory);
    let setting = format!("{MODEL_MIB} MiB, at {MIB_PER_SECOND} MiB a second for each connection");
    Report { setting, tables }.print(as_json);
    ensure!(misses.is_empty(), "missed: {}", misses.join("; "));
    Ok(())
}

impl Servers {
    fn start() -> Result<Self> {
        let (folder, bucket) = (TempDir::new()?, Server::start());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let throttled = |server| throttle::spawn(server, MIB_PER_SECOND * MIB);
        let mut environment = vec![
            ("HF_ENDPOINT", throttled(listener.local_addr()?)?),
            ("HF_HOME", folder.path().join("home").display().to_string()),
            ("HF_HUB_DISABLE_TELEMETRY", "1".to_owned()),
        ];
        environment.extend(Keys::READER.environment(&throttled(bucket.address())?));
        let hub = Hub::new(folder.path()).freeze();
        thread::spawn(move || hub.serve(&listener));
        Ok(Self {
            folder,
            bucket,
            environment,
        })
    }

    fn repository(&self, name: &str) -> PathBuf {
        self.folder.path().join("bench").join(name)
    }

    fn publish(&self, name: &'static str, count: u32, total_mib: u32) -> Result<Model> {
        fs::create_dir_all(self.repository(name))?;
        let mut files = Vec::new();
        for number in 1..=count {
            let file = format!("model-{number:05}-of-{count:05}.safetensors");
            let mut bytes = vec![0; (total_mib / count * MIB) as usize];
            ChaCha8Rng::seed_from_u64(number.into()).fill_bytes(&mut bytes);
            fs::write(self.repository(name).join(&file), &bytes)?;
            self.bucket.put(&format!("{name}/{file}"), bytes);
            files.push(file);
        }
        // The hub computes its checksums at the first request, which no client should have to wait for.
        let hub = &self.environment[0].1;
        let client = reqwest::blocking::Client::builder().timeout(None).build()?;
        (client
            .get(format!("{hub}/api/models/bench/{name}/revision/main"))
            .send()?)
        .error_for_status()?;
        Ok(Model { name, files })
    }

    /// Runs a client with an empty cache, and checks every byte that it has fetched.
    fn time(
        &self,
        client: &mut Command,
        source: &str,
        model: &Model,
        more_arguments: &[String],
    ) -> Result<Measured> {
        let cache = TempDir::new()?;
        client.arg(format!("{source}/{}", model.name));
        client.arg(cache.path()).args(more_arguments);
        let output = client.env_clear().envs(self.environment.clone()).output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{client:?} failed:\n{stderr}");
        let mut fields = str::from_utf8(&output.stdout)?.trim().splitn(3, ' ');
        let mut field = || fields.next().context("the client said too little");
        let (seconds, peak_mib) = (field()?.parse()?, field()?.parse::<f64>()? / 1024.0);
        let folder = Path::new(field()?);
        for file in &model.files {
            let original = fs::read(self.repository(model.name).join(file))?;
            let is_same = fs::read(folder.join(file))? == original;
            ensure!(is_same, "{client:?} got {file} wrong");
        }
        Ok(Measured { seconds, peak_mib })
    }
}
