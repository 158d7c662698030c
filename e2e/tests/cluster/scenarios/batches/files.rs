//! A batch's files, wherever they are kept.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::{Value, json};
use warmset_test_s3::{BUCKET, Keys};

use crate::harness::{Job, Pvc, S3, Tenant, eventually, manifest, text};

pub const PVC: &str = "data";
/// The first range of each of two workers.
pub const SHORT_REQUESTS: usize = 64;
const SECRET: &str = "s3-keys";

pub enum Store {
    Bucket(Box<S3>),
    Pvc(Pvc),
}

impl Store {
    pub fn bucket(tenant: &Tenant) -> Self {
        let s3 = S3::start();
        s3.grant(tenant, SECRET, Keys::WRITER);
        Self::Bucket(s3.into())
    }

    pub fn server(&mut self) -> &mut warmset_test_s3::Server {
        match self {
            Self::Bucket(s3) => &mut s3.server,
            Self::Pvc(_) => panic!("a PVC has no server"),
        }
    }

    /// Writes an input, and returns a job for it whose files are all in the folder `name`.
    pub fn job(&self, name: &str, model: &str, requests: usize, tokens: u32) -> Value {
        let (path, input) = (format!("{name}/in.jsonl"), input(requests, tokens));
        let mut job = job_at(&self.root(), name, model);
        match self {
            Self::Bucket(s3) => {
                s3.server.put(&path, input);
                job["spec"]["secretName"] = json!(SECRET);
            }
            Self::Pvc(pvc) => pvc.write(&path, &input),
        }
        job
    }

    /// The output lines in the job's chunks, by `custom_id`. A request that is in two is there twice.
    pub fn committed(&self, name: &str) -> BTreeMap<String, Vec<Value>> {
        let is_chunk = |path: &String| {
            let file = path.rsplit('/').next().unwrap();
            path.contains("/chunks/") && file.split_once('.').is_some_and(|(_, end)| end == "jsonl")
        };
        let mut lines: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for path in self.files(name).into_iter().filter(is_chunk) {
            for line in self.lines(&path).into_iter().skip(1) {
                let id = text(&line["custom_id"]).to_owned();
                lines.entry(id).or_default().push(line);
            }
        }
        lines
    }

    /// The file that the job has published, which must have one line for each request, in order, and
    /// agree with the job's counts. Nothing else may be left in the end.
    #[track_caller]
    pub fn published(&self, name: &str, job: &Job, requests: usize) -> Vec<Value> {
        let uri = text(&job.status["output"]["uri"]);
        let path = uri.strip_prefix(&format!("{}/", self.root())).unwrap();
        let wanted = [format!("{name}/in.jsonl"), path.to_owned()];
        let files = || self.files(name);
        eventually("the chunks are gone", files, |files| *files == wanted);

        let lines = self.lines(path);
        let ids: Vec<_> = lines.iter().map(|line| text(&line["custom_id"])).collect();
        assert!(ids.into_iter().eq((0..requests).map(|n| n.to_string())));
        let completed = lines.iter().filter(|line| is_answer(line)).count();
        let counts =
            json!({"total": requests, "completed": completed, "failed": requests - completed});
        assert_eq!(job.status["requests"], counts);
        lines
    }

    fn root(&self) -> String {
        match self {
            Self::Bucket(_) => format!("s3://{BUCKET}"),
            Self::Pvc(_) => format!("pvc://{PVC}"),
        }
    }

    pub fn files(&self, folder: &str) -> Vec<String> {
        match self {
            Self::Bucket(s3) => s3.server.list(folder),
            Self::Pvc(pvc) => {
                let is_inside = |path: &String| path.starts_with(&format!("{folder}/"));
                pvc.files().into_iter().filter(is_inside).collect()
            }
        }
    }

    fn lines(&self, path: &str) -> Vec<Value> {
        let contents = match self {
            Self::Bucket(s3) => String::from_utf8(s3.server.get(path).unwrap()).unwrap(),
            Self::Pvc(pvc) => pvc.read(path).unwrap(),
        };
        let lines = contents.lines().map(serde_json::from_str);
        lines.collect::<Result<_, _>>().unwrap()
    }
}

pub fn job_at(root: &str, name: &str, model: &str) -> Value {
    let mut job = manifest(name, model, &[]);
    job["spec"] = json!({
        "model": {"uri": model},
        "input": {"uri": format!("{root}/{name}/in.jsonl")},
        "output": {"uri": format!("{root}/{name}/out.jsonl")},
    });
    job
}

/// With no seed, a request that is answered twice gets two different answers. The first are short, so
/// that a job soon has something to show.
fn input(requests: usize, tokens: u32) -> String {
    (0..requests).fold(String::new(), |mut input, n| {
        let tokens = if n < SHORT_REQUESTS { 2 } else { tokens };
        let body = json!({"prompt": "Once", "max_tokens": tokens, "ignore_eos": true});
        let line = json!({"custom_id": n.to_string(), "url": "/v1/completions", "body": body});
        writeln!(input, "{line}").unwrap();
        input
    })
}

pub fn is_answer(line: &Value) -> bool {
    line["response"]["status_code"] == 200
}

/// Each request was committed once, and the output has that very line.
#[track_caller]
pub fn assert_kept(committed: &BTreeMap<String, Vec<Value>>, output: &[Value]) {
    assert!(!committed.is_empty());
    for (id, lines) in committed {
        let published = &output[id.parse::<usize>().unwrap()];
        assert_eq!(lines, std::slice::from_ref(published));
    }
}
